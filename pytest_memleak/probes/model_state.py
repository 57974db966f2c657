"""Weighs the state of a job's models and optimizers, which are the known parts of a peak.

No method of the user's own classes is called, and none of the user's objects is kept alive.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..compat import torch_private
from ..compat.torch_private import is_torch, loaded
from ..recording import ModelSizes

# How many tensors of a parameter's size each of torch's optimizers keeps, and the options that add
# one. The state is made in the first step, which a job may not survive.
_STATE_TENSORS = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD"), 1),
    **dict.fromkeys(("SGD", "Muon"), 0),
}
_ADD_A_TENSOR = ("amsgrad", "momentum", "centered")
_SHARDING = ("FullyShardedDataParallel", "FSDPModule")


class ModelState:
    """The modules and optimizers that have been noted."""

    def __init__(self, *known: object) -> None:
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last = ModelSizes()
        for value in known:
            self.note(value)

    @property
    def is_empty(self) -> bool:
        return not (self._modules or self._optimizers)

    def note(self, value: object) -> None:
        """Takes any object, and ignores what is neither a module nor an optimizer."""
        if id(value) in self._modules or id(value) in self._optimizers:
            return
        if is_torch(type(value), "nn.Module"):
            self._modules[id(value)] = value
        elif is_torch(type(value), "optim.Optimizer"):
            self._optimizers[id(value)] = value

    def sizes(self) -> ModelSizes:
        """Returns them as they last were while the model was alive.

        If the model is on an accelerator, what is kept on the host is left out.
        """
        modules, optimizers = self._all_modules(), list(self._optimizers.values())
        with torch_private.without_overrides():
            if own := _parameters(modules, optimizers):
                self._last = _sizes(own, modules, optimizers)
        return self._last

    def gradient_bytes(self) -> int:
        """Returns those of the gradients that exist at this moment."""
        modules = self._all_modules()
        with torch_private.without_overrides():
            own = _parameters(modules, self._optimizers.values())
            return _bytes(_with_gradients(own, modules), _is_on_the_host(own))

    def _all_modules(self) -> list[Any]:
        waiting, found = list(self._modules.values()), dict[int, Any]()
        while waiting:
            if id(module := waiting.pop()) not in found:
                found[id(module)] = module
                waiting += _table([module], "modules")
        return list(found.values())


def tensors_in(value: Any) -> Iterator[Any]:
    """Yields the tensors in nested mappings, lists and tuples."""
    if isinstance(value, loaded().Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _sizes(own: list[Any], modules: list[Any], optimizers: list[Any]) -> ModelSizes:
    on_host, float32 = _is_on_the_host(own), loaded().float32
    trained = [tensor for tensor in own if tensor.requires_grad and optimizers]
    gradients = _bytes(trained, on_host)
    states = [list(vars(optimizer).get("state", {}).values()) for optimizer in optimizers]
    has_buckets = any(_is_ddp(module) and not _has_bucket_views(module) for module in modules)
    classes = {base.__name__ for module in modules for base in type(module).__mro__}
    return ModelSizes(
        parameters=_bytes([*own, *_table(modules, "buffers")], on_host),
        gradients=gradients,
        optimizer_state=_bytes(tensors_in(states), on_host),
        buckets=gradients if has_buckets else 0,
        state_to_come=sum(_state_to_come(optimizer, on_host) for optimizer in optimizers),
        present_gradients=_bytes(_with_gradients(own, modules), on_host),
        in_float32=_bytes((tensor for tensor in own if tensor.dtype is float32), on_host),
        is_sharded=not classes.isdisjoint(_SHARDING),
        is_on_the_host=on_host,
    )


def _parameters(modules: Sequence[Any], optimizers: Iterable[Any]) -> list[Any]:
    stepped = [tensor for one in optimizers for group in _groups(one) for tensor in group["params"]]
    return [*_table(modules, "parameters"), *stepped]


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    return list(vars(optimizer).get("param_groups", ()))


def _with_gradients(own: list[Any], modules: list[Any]) -> Iterator[Any]:
    """A gradient that is a view of a bucket takes its memory even while it is set to None."""
    are_views = any(_is_ddp(module) and _has_bucket_views(module) for module in modules)
    leaves = (tensor for tensor in own if tensor.requires_grad and tensor.is_leaf)
    return (tensor for tensor in leaves if are_views or tensor.grad is not None)


def _state_to_come(optimizer: Any, on_host: bool) -> int:
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim.") or kind.__name__ not in _STATE_TENSORS:
        return 0
    state, total = vars(optimizer).get("state", {}), 0

    def lacks_it(tensor: Any) -> bool:
        # The first step may have been cut short. A parameter without a gradient gets no state.
        is_due = not state or (tensor.is_leaf and tensor.grad is not None)
        return bool(tensor.requires_grad and is_due and not state.get(tensor))

    for group in _groups(optimizer):
        count = _STATE_TENSORS[kind.__name__] + sum(bool(group.get(n)) for n in _ADD_A_TENSOR)
        total += count * _bytes(filter(lacks_it, group["params"]), on_host)
    return total


def _table(modules: Iterable[Any], name: str) -> list[Any]:
    """Returns the "parameters", "buffers" or "modules" that these modules hold directly."""
    tables = (vars(module).get(f"_{name}", {}) for module in modules)
    return [value for table in tables for _, value in list(table.items()) if value is not None]


def _is_ddp(module: Any) -> bool:
    return is_torch(type(module), "nn.parallel.DistributedDataParallel")


def _has_bucket_views(module: Any) -> bool:
    return bool(vars(module).get("gradient_as_bucket_view"))


def _is_on_the_host(parameters: Iterable[Any]) -> bool:
    return all(tensor.is_cpu or tensor.is_meta for tensor in parameters)


def _bytes(tensors: Iterable[Any], on_host: bool) -> int:
    total = 0
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        has_memory = not (loaded().nn.parameter.is_lazy(tensor) or tensor.is_meta)
        if has_memory and tensor.is_cpu == on_host:
            local = torch_private.local_part(tensor)
            total += local.numel() * local.element_size()
    return total
