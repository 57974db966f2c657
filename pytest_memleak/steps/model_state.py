"""Weighs the state of a model and its optimizers, which are the known parts of a peak."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..compat import torch_private
from ..compat.torch_private import is_torch, loaded


def parts(modules: Sequence[Any], optimizers: Sequence[Any]) -> dict[str, int]:
    """Returns the bytes of each part. No method of the user's own classes is called.

    If the model is on an accelerator, what is kept on the host is left out. Gradients are counted
    if it has an optimizer, even if they are freed between steps.
    """
    everything = list(_with_submodules(modules))
    groups = [
        group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())
    ]
    stepped = [tensor for group in groups for tensor in group["params"]]
    with torch_private.without_overrides():
        own = [*_table(everything, "parameters"), *stepped]
        on_host = all(tensor.device.type in ("cpu", "meta") for tensor in own)
        found = {"parameters": _bytes([*own, *_table(everything, "buffers")], on_host)}
        if not optimizers:
            return found
        gradients = _bytes((tensor for tensor in own if tensor.requires_grad), on_host)
        states = [list(vars(optimizer).get("state", {}).values()) for optimizer in optimizers]
        has_buckets = any(map(_copies_gradients, everything))
        return found | {
            "gradients": gradients,
            "optimizer state": _bytes(tensors_in(states), on_host),
            "DDP buckets": gradients if has_buckets else 0,
        }


def tensors_in(value: Any) -> Iterator[Any]:
    """Yields the tensors in nested mappings, lists and tuples."""
    if isinstance(value, loaded().Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _with_submodules(modules: Sequence[Any]) -> Iterator[Any]:
    waiting, seen = list(modules), set[int]()
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen.add(id(module))
            waiting += _table([module], "modules")
            yield module


def _table(modules: Iterable[Any], name: str) -> list[Any]:
    """Returns the "parameters", "buffers" or "modules" that these modules hold directly."""
    tables = (vars(module).get(f"_{name}", {}) for module in modules)
    return [value for table in tables for _, value in list(table.items()) if value is not None]


def _copies_gradients(module: Any) -> bool:
    is_ddp = is_torch(type(module), "nn.parallel.DistributedDataParallel")
    return is_ddp and not vars(module).get("gradient_as_bucket_view")


def _bytes(tensors: Iterable[Any], on_host: bool) -> int:
    total, is_lazy = 0, loaded().nn.parameter.is_lazy
    for tensor in {id(tensor): tensor for tensor in tensors if not is_lazy(tensor)}.values():
        if tensor.device.type != "meta" and (tensor.device.type == "cpu") == on_host:
            local = torch_private.local_part(tensor)
            total += local.numel() * local.element_size()
    return total
