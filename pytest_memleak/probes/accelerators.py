"""Devices other than CUDA's, such as XPU and MPS. A build of torch has one kind at most."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from ..compat import torch_private
from ..support.debug import suppressed
from .collector import objects_but_tuples

_BACKENDS = {"torch_xla", torch_private.LAZY_BACKEND, "torch_directml"}
_LACKING = (AttributeError, RuntimeError)  # NotImplementedError is one


def in_use(torch: Any) -> Iterator[tuple[str, int, bool]]:
    """The family and index of each, and whether torch counts its bytes."""
    if family := _family(torch):
        module = getattr(torch, family)
        started = getattr(module, "is_initialized", None) or getattr(
            module, "current_allocated_memory", lambda: True
        )
        for index in range(module.device_count() if started() else 0):
            if not (counted := stats(torch, index)) and not index:
                yield family, index, False
            elif counted.get("allocated_bytes", {}).get("all", {}).get("peak"):
                yield family, index, True


def stats(torch: Any, index: int) -> dict[str, Any]:
    """Nested, as CUDA's are."""
    nested: dict[str, Any] = {}
    with suppressed(*_LACKING):
        for key, value in torch.accelerator.memory_stats(index).items():
            name, _, which = key.partition(".all.")
            nested.setdefault(name, {"all": {}})["all"][which] = value
    return nested


def total(torch: Any, index: int) -> int | None:
    with suppressed(*_LACKING):
        return int(torch.accelerator.get_memory_info(index)[1])
    return None


@functools.cache
def _family(torch: Any) -> str | None:
    if torch.version.cuda or torch.version.hip:
        return None
    with suppressed(*_LACKING):  # torch.accelerator is from 2.6
        if torch.accelerator.is_available():
            return str(torch.accelerator.current_accelerator().type)
    return next((name for name in ("xpu", "mps") if getattr(torch, name).is_available()), None)


def unknown_devices(torch: Any) -> set[tuple[str, int]]:
    """Returns the devices of young tensors that are not of torch's own accelerator, such as XLA's.

    Looking takes a while, so it is done only if a backend that has such devices is loaded.
    """
    if not (_BACKENDS & sys.modules.keys() or torch_private.has_a_private_backend()):
        return set()
    with torch_private.without_overrides():
        tensors = (o for o in objects_but_tuples() if issubclass(type(o), torch.Tensor))
        devices = {tensor.device for tensor in tensors}
    known = ("cpu", "cuda", "meta", _family(torch))
    return {(device.type, device.index or 0) for device in devices if device.type not in known}
