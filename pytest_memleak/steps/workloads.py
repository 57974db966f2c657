"""Turns a model and its data into a step, for `memleak.forward` and `memleak.train`."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..measurement.inputs import Workload
from ..probes.model_state import ModelState, tensors_in
from ..support.errors import MemleakError
from .unrun import refuse_unrun


@contextlib.contextmanager
def forward(model: nn.Module, batch: Any, data: Any, device: torch.device) -> Iterator[Workload]:
    """Yields a workload whose step is a forward pass, with the model prepared for that."""
    batches = Batches(batch, data, device)
    with _prepared(model, device, training=False), contextlib.closing(batches):

        def step() -> None:
            __tracebackhide__ = True
            with torch.no_grad():
                refuse_unrun(_call(model, batches.next()))

        roots = {"model": model, "data": data, "batch": batch}
        state = ModelState(model)
        yield Workload("a forward pass", roots, batches.epoch, state, communicates=False, step=step)


@contextlib.contextmanager
def train(
    model: nn.Module,
    batch: Any,
    data: Any,
    device: torch.device,
    loss_fn: Callable[..., torch.Tensor] | None,
    optimizer: torch.optim.Optimizer | None,
    distribute: bool,
) -> Iterator[Workload]:
    """Yields a workload whose step trains on one batch, with the model prepared for that."""
    batches = Batches(batch, data, device)
    with _prepared(model, device, training=True), contextlib.closing(batches):
        trained = [p for p in model.parameters() if p.requires_grad]
        if not trained:
            raise MemleakError("the model has no parameters to train; use memleak.forward")
        wrapped = model
        if distribute and not _is_distributed(model):
            ids = [device] if device.type == "cuda" else None
            wrapped = DistributedDataParallel(model, device_ids=ids)
        stepper = torch.optim.AdamW(trained) if optimizer is None else optimizer

        closure = inspect.signature(stepper.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty  # as LBFGS does

        def backward(inputs: Any) -> Any:
            __tracebackhide__ = True
            stepper.zero_grad()
            loss = _loss(wrapped, inputs, loss_fn)
            loss.backward()
            return loss

        def step() -> None:
            __tracebackhide__ = True
            if needs_closure:
                stepper.step(functools.partial(backward, batches.next()))
            else:
                backward(batches.next())
                stepper.step()

        roots = {"model": model, "optimizer": stepper, "loss_fn": loss_fn, "data": data}
        step_is = "one batch, from forward to the optimizer"
        state = ModelState(wrapped, stepper)
        yield Workload(step_is, roots | {"batch": batch}, batches.epoch, state, step=step)


class Batches:
    """Gives the next batch, on the device. It caches nothing, as that would be a leak of ours."""

    def __init__(self, batch: Any, data: Any, device: torch.device) -> None:
        if (batch is None) == (data is None):
            raise MemleakError("give either batch=, used at every step, or data=, but not both")
        iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if data is not None and not iterable and not callable(data):
            raise MemleakError(f"data must be an iterable or a function, not {type(data).__name__}")
        self.epoch = _length(data) if iterable else None
        self._device = device
        self._source: Iterator[Any]
        if data is None:
            self._source = itertools.repeat(_moved(batch, device))
        else:
            self._source = _epochs(data) if iterable else (data() for _ in itertools.count())
        self._moves = data is not None

    def next(self) -> Any:
        __tracebackhide__ = True
        batch = next(self._source)
        return _moved(batch, self._device) if self._moves else batch

    def close(self) -> None:
        self._source = iter(())  # This ends a loader's workers.


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _epochs(data: Iterable[Any]) -> Iterator[Any]:
    __tracebackhide__ = True
    given = 0
    for epoch in itertools.count():
        before = given
        sampler = getattr(data, "sampler", None)
        if epoch and isinstance(sampler, torch.utils.data.DistributedSampler):
            sampler.set_epoch(sampler.epoch + 1)
        for batch in data:
            given += 1
            yield batch
        if given == before:
            raise MemleakError(
                f"data is spent after {given:,} batches and cannot be started again, as with a "
                "generator; pass a DataLoader, a list, or a function that returns a batch"
                if given
                else "data has no batches: it is empty, or a spent generator"
            )


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if all(tensor.device == device for tensor in tensors_in(batch)):
        custom = device.type != "cpu" and hasattr(batch, "to")
        return batch.to(device) if custom else batch
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = _moved(value, device)
        return moved
    items = [_moved(item, device) for item in batch]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)


def _call(model: nn.Module, batch: Any) -> Any:
    __tracebackhide__ = True
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _loss(model: nn.Module, batch: Any, loss_fn: Callable[..., torch.Tensor] | None) -> Any:
    __tracebackhide__ = True
    if loss_fn is not None:
        if not isinstance(batch, tuple | list):
            return loss_fn(_call(model, batch))
        if not (inputs := batch[:-1]):
            raise MemleakError("with loss_fn, a tuple or list batch needs an input and a target")
        return loss_fn(model(*inputs), batch[-1])
    output = _call(model, batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    if isinstance(output, torch.Tensor) and output.dim() == 0:
        return output
    fields = vars(output) if hasattr(output, "__dataclass_fields__") else output
    floats = [tensor for tensor in tensors_in(fields) if tensor.is_floating_point()]
    if not floats:
        raise MemleakError("the output has no loss and no floating-point tensor; pass loss_fn")
    return sum(t.float().square().sum() for t in floats) / sum(t.numel() for t in floats)


@contextlib.contextmanager
def _prepared(model: nn.Module, device: torch.device, training: bool) -> Iterator[None]:
    if not isinstance(model, nn.Module):
        raise MemleakError(
            f"the model must be a torch.nn.Module, not {type(model).__name__}; "
            "use memleak(step) for anything else"
        )
    modes = [(module, module.training) for module in model.modules()]
    if not _is_distributed(model):
        model.to(device)
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _is_distributed(model: nn.Module) -> bool:
    wrappers = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DDP"}
    kinds = {type(module) for module in model.modules()}
    return any(base.__name__ in wrappers for kind in kinds for base in kind.__mro__) or any(
        hasattr(parameter, "device_mesh") for parameter in model.parameters()
    )
