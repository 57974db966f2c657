"""Name the submodule that leaks natively, by replaying each alone on its recorded inputs."""

import contextlib
import gc
import itertools
import sys
from collections.abc import Generator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..probes import heap
from ..probes.collector import collector_on
from .case import Case, Place
from .tracing import user_place

_CALLS = 6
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


def find(case: Case) -> Generator[None, None, list[Leaker]]:
    counts: dict[nn.Module, int] = {}
    calls: dict[nn.Module, _Call] = {}

    def count(module: nn.Module, arguments: object) -> None:
        if not torch.compiler.is_compiling():
            counts[module] = counts.get(module, 0) + 1

    def record(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            calls[module] = _Call(arguments, dict(keywords), user_place(sys._getframe()))

    with register_module_forward_pre_hook(count):
        yield from case.advance(1)
    if any(base.__name__ in _SHARDED for module in counts for base in type(module).__mro__):
        return []  # a replay would start collectives that the other ranks know nothing of
    with contextlib.ExitStack() as hooks:
        for module in counts:
            if not isinstance(module, torch.jit.ScriptModule) and not _communicates(module):
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield from case.advance(1)

    def descend(module: nn.Module, name: str) -> list[Leaker]:
        """The deepest modules that leak. A clean module's children need no replay."""
        call = calls.get(module)
        weight = _replay(case, module, call) if call else None
        if weight is not None and weight * counts[module] < case.leak.rate / 5:
            return []
        below = [
            leaker
            for key, child in module.named_children()
            for leaker in descend(child, f"{name}.{key}".lstrip("."))
        ]
        if below or not call or weight is None:
            return below
        return [Leaker(name or type(module).__name__, weight, counts[module], call.place)]

    inner = {id(child) for module in counts for child in list(module.modules())[1:]}
    tops = [module for module in counts if id(module) not in inner]
    gc.collect()
    return [
        leaker
        for top in tops
        for leaker in descend(getattr(top, "module", top) if _is_ddp(top) else top, "")
    ]


def _is_ddp(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel)


def _communicates(module: nn.Module) -> bool:
    return any(_is_ddp(m) or isinstance(m, nn.SyncBatchNorm) for m in module.modules())


def _replay(case: Case, module: nn.Module, call: _Call) -> float | None:
    """Bytes left behind by each call, or None if the module cannot run alone."""
    readings = []
    for _ in range(_CALLS):
        case.check_time()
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
