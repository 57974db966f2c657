"""Names the submodule that leaks natively, by replaying each alone on its inputs.

A replay draws random numbers and updates statistics, so it runs only in a sealed copy of the
process. The copy is made as the step calls a model, and so has that call's inputs.
"""

from __future__ import annotations

import collections
import gc
import itertools
import statistics
import sys
from collections.abc import Generator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from ...compat import frames
from ...compat.torch_private import MODULE_CALL, is_torch, loaded
from ...probes import heap
from ...probes.collector import collector_on
from ...support.debug import suppressed
from ...tracing import ownership, tracer
from ...tracing.ownership import Place
from .. import sandbox
from ..diagnosis import MIN_COUNTED_SHARE, Diagnosis, OutOfBudget
from ..naming import Names

if TYPE_CHECKING:
    from torch import nn

_REPLAYS = 6  # of each submodule
_MAX_MODELS = 8  # Each takes a fork.
_SHARDED = ("FSDPModule", "FullyShardedDataParallel")


class Leaker(NamedTuple):
    """A module that leaks, while none of its children does."""

    name: str
    bytes_per_call: float
    calls: int  # a step
    place: Place | None  # the user's line that leads to it


class _Call(NamedTuple):
    """One call of a module."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    place: Place | None


def find(diagnosis: Diagnosis) -> Generator[None, None, list[Leaker]]:
    """Counts each model's calls in one step, and replays its submodules during the next."""
    if not (loaded() and diagnosis.may_experiment):
        return []
    counts: collections.Counter[int] = collections.Counter()  # These two are by a model's id.
    tried: dict[int, list[Leaker]] = {}
    min_rate = MIN_COUNTED_SHARE * diagnosis.leak.rate

    def count(place: Place | None, frame: FrameType, returned: object) -> None:
        if (model := _model_entered(frame)) is not None:
            counts[id(model)] += 1

    def replay(place: Place | None, frame: FrameType, returned: object) -> None:
        model = _model_entered(frame)
        if model is None or id(model) in tried or len(tried) == _MAX_MODELS:
            return
        given, calls = frames.variables(frame), max(counts[id(model)], 1)
        call = _Call(given["args"], given["kwargs"], ownership.user_place(frame))
        found = sandbox.result_in_a_copy(
            diagnosis, list[Leaker], lambda: _leakers(model, call, calls, min_rate)
        )
        tried[id(model)] = [one._replace(name=_shown(model, one.name)) for one in found or ()]

    for observe in (count, replay):
        with tracer.lines(observe, also=[MODULE_CALL], overrides=True):
            yield from diagnosis.budget.advance(1)
    return [leaker for leakers in tried.values() for leaker in leakers]


def running(diagnosis: Diagnosis, line: Place) -> Generator[None, None, str | None]:
    """Returns the name of the submodule in which a line runs, if one step shows only one.

    It replays nothing, and so also works where no copy can, as in a process that uses CUDA.
    """
    if not (loaded() and diagnosis.may_experiment):
        return None
    names: set[str | None] = set()

    def note(place: Place | None, frame: FrameType, returned: object) -> None:
        if (frame.f_code.co_filename, frame.f_lineno) == line:
            names.add(_innermost_submodule(frame))

    with suppressed(OutOfBudget), tracer.lines(note):  # The line is reported without it.
        yield from diagnosis.budget.advance(1)
    return names.pop() if len(names) == 1 else None


def _innermost_submodule(frame: FrameType) -> str | None:
    calls = (outer for outer in frames.stack(frame) if outer.f_code.co_name == MODULE_CALL)
    modules = [frames.variables(call).get("self") for call in calls]
    if not modules or not is_torch(type(modules[-1]), "nn.Module"):
        return None
    model: Any = modules[-1]
    path = next((path for path, part in model.named_modules() if part is modules[0]), "")
    return _shown(model, path) if path else None


def _model_entered(frame: FrameType) -> nn.Module | None:
    """Returns the module whose call begins here, if it is the outermost that can run alone."""
    if frame.f_code.co_name != MODULE_CALL or not tracer.is_entering(frame):
        return None
    calls = (outer for outer in frames.stack(frame) if outer.f_code is frame.f_code)
    module, *around = (frames.variables(call)["self"] for call in calls)
    # A replay of these would start collectives that the other ranks know nothing of.
    sharded = any(base.__name__ in _SHARDED for m in (module, *around) for base in type(m).__mro__)
    outermost = all(map(_communicates, around)) and not _communicates(module)
    return module if outermost and not sharded else None


def _communicates(module: nn.Module) -> bool:
    kinds = loaded().nn.parallel.DistributedDataParallel, loaded().nn.SyncBatchNorm
    return any(issubclass(type(part), kinds) for part in module.modules())


def _leakers(model: nn.Module, call: _Call, calls_per_step: int, min_rate: float) -> list[Leaker]:
    """Returns the deepest modules that leak, by their paths in `model`. It runs only in a copy."""
    torch = loaded()
    calls, counts = {model: call}, collections.Counter({model: calls_per_step})

    def record(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        calls[module] = _Call(arguments, dict(keywords), ownership.user_place(sys._getframe()))
        counts[module] += calls_per_step

    parts = (m for m in [*model.modules()][1:] if not isinstance(m, torch.jit.ScriptModule))
    hooks = [part.register_forward_pre_hook(record, with_kwargs=True) for part in parts]
    with torch.no_grad():
        model(*call.arguments, **call.keywords)
    for hook in hooks:
        hook.remove()

    def descend(module: nn.Module, name: str) -> list[Leaker]:
        call = calls.get(module)
        size = _bytes_per_call(module, call) if call else None
        if size is not None and size * counts[module] < min_rate:
            return []  # The children of a clean module need no replay.
        below = [
            leaker
            for key, child in module.named_children()
            for leaker in descend(child, f"{name}.{key}".lstrip("."))
        ]
        if below or not call or size is None:
            return below
        return [Leaker(name, size, counts[module], call.place)]

    return descend(model, "")


def _bytes_per_call(module: nn.Module, call: _Call) -> float | None:
    """Returns the bytes left behind by each call, or None if the module cannot run alone."""
    readings = []
    for _ in range(_REPLAYS):
        try:
            with loaded().no_grad():
                module(*call.arguments, **call.keywords)
        except Exception:  # A sealed copy cannot write to the debug log.
            return None
        if collector_on():
            gc.collect(0)
        readings.append(heap.live_bytes())
    gains = [after - before for before, after in itertools.pairwise(readings)]
    return float(statistics.median(gains))


def _shown(model: nn.Module, path: str) -> str:
    return Names().submodule(model, path) if path else type(model).__name__
