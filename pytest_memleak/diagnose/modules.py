"""Name the submodule that leaks natively, by replaying each alone on its inputs.

A replay draws random numbers and updates statistics, so it runs only in a sealed copy of the
process. The copy is made as the step calls a model, and so has that call's inputs.
"""

import collections
import gc
import itertools
import sys
from collections.abc import Generator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compat import frames
from ..compat.torch_private import MODULE_CALL
from ..probes import heap
from ..probes.collector import collector_on
from ..tracing import ownership, tracer
from ..tracing.ownership import Place
from . import sandbox
from .diagnosis import Diagnosis
from .naming import Names

_CALLS = 6
_MOST_MODELS = 8  # each takes a fork
_SHARDED = ("FSDPModule", "FullyShardedDataParallel")


class Leaker(NamedTuple):
    name: str
    bytes_per_call: float
    calls: int  # a step
    place: Place | None  # the user's line that leads to it


class _Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    place: Place | None


def find(case: Diagnosis) -> Generator[None, None, list[Leaker]]:
    counts: collections.Counter[int] = collections.Counter()  # of each model's calls in a step
    tried: dict[int, list[Leaker]] = {}

    def count(place: Place | None, frame: FrameType, returned: object) -> None:
        if (model := _model_entered(frame)) is not None:
            counts[id(model)] += 1

    def replay(place: Place | None, frame: FrameType, returned: object) -> None:
        model = _model_entered(frame)
        if model is None or id(model) in tried or len(tried) == _MOST_MODELS:
            return
        given, calls = frames.variables(frame), max(counts[id(model)], 1)
        call = _Call(given["args"], given["kwargs"], ownership.user_place(frame))
        found = sandbox.result_in_a_copy(
            case, list[Leaker], lambda: _leakers(case, model, call, calls)
        )
        tried[id(model)] = [one._replace(name=_shown(model, one.name)) for one in found or ()]

    for observe in (count, replay):
        with tracer.lines(observe, also=MODULE_CALL, overrides=True):
            yield from case.advance(1)
    return [leaker for leakers in tried.values() for leaker in leakers]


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
    kinds = nn.parallel.DistributedDataParallel | nn.SyncBatchNorm
    return any(isinstance(part, kinds) for part in module.modules())


def _leakers(case: Diagnosis, model: nn.Module, call: _Call, calls_a_step: int) -> list[Leaker]:
    """Runs in the copy. It returns the deepest modules that leak, by their paths in `model`."""
    calls, counts = {model: call}, collections.Counter({model: calls_a_step})

    def record(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        calls[module] = _Call(arguments, dict(keywords), ownership.user_place(sys._getframe()))
        counts[module] += calls_a_step

    parts = (m for m in [*model.modules()][1:] if not isinstance(m, torch.jit.ScriptModule))
    hooks = [part.register_forward_pre_hook(record, with_kwargs=True) for part in parts]
    with torch.no_grad():
        model(*call.arguments, **call.keywords)
    for hook in hooks:
        hook.remove()

    def descend(module: nn.Module, name: str) -> list[Leaker]:
        """A clean module's children need no replay."""
        call = calls.get(module)
        weight = _replay(module, call) if call else None
        if weight is not None and weight * counts[module] < case.leak.rate / 5:
            return []
        below = [
            leaker
            for key, child in module.named_children()
            for leaker in descend(child, f"{name}.{key}".lstrip("."))
        ]
        if below or not call or weight is None:
            return below
        return [Leaker(name, weight, counts[module], call.place)]

    return descend(model, "")


def _replay(module: nn.Module, call: _Call) -> float | None:
    """Returns the bytes left behind by each call, or None if the module cannot run alone."""
    readings = []
    for _ in range(_CALLS):
        try:
            with torch.no_grad():
                module(*call.arguments, **call.keywords)
        except Exception:
            return None
        if collector_on():
            gc.collect(0)
        readings.append(heap.live_bytes())
    gains = sorted(after - before for before, after in itertools.pairwise(readings))
    return float(gains[len(gains) // 2])


def _shown(model: nn.Module, path: str) -> str:
    return Names().submodule(model, path) if path else type(model).__name__
