"""The private names of torch that the simulated GPU uses. Each has a contract test."""

import functools
from collections.abc import Iterator
from operator import or_
from typing import Any, NamedTuple

import torch

TENSOR_PRINTER = "torch._tensor_str"

without_python_overrides = torch._C.DisableTorchFunction
_KEYS = ("Python", "PythonTLSSnapshot", "AutogradFunctionality", "ADInplaceOrView", "AutocastCPU")
_OBSERVERS = functools.reduce(
    or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in _KEYS)
)


class Parameter(NamedTuple):
    """A parameter of an operator."""

    name: str
    default: Any
    is_a_tensor: bool
    is_written: bool
    is_out: bool


def cuda_operators() -> Iterator[Any]:
    """Yields each of ATen's operators that has a CUDA kernel, and `copy_`, which does without."""
    for full_name in {
        *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"),
        "aten::copy_",
    }:
        namespace, _, rest = full_name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def name(operator: Any) -> str:
    """Returns a name such as "add_", without its namespace and its overload."""
    return str(operator._schema.name.partition("::")[2])


def parameters(operator: Any) -> Iterator[Parameter]:
    for one in operator._schema.arguments:
        is_a_tensor = str(one.type) in ("Tensor", "Optional[Tensor]")
        is_written = bool(one.alias_info and one.alias_info.is_write)
        yield Parameter(one.name, one.default_value, is_a_tensor, is_written, one.is_out)


class Unobserved:
    """Keeps the operators in a block from autograd, autocast and the job's dispatch modes."""

    def __enter__(self) -> None:
        self._guard = torch._C._ExcludeDispatchKeyGuard(_OBSERVERS)
        self._guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._guard.__exit__(*error)
