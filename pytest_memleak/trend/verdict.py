"""Combine the signals of one rank into a verdict."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .fit import Array
from .judge import (
    Call,
    Ending,
    Trend,
    judge_exact,
    judge_handles,
    judge_noisy,
    reaches_new_high,
)
from .trace import HANDLES, cuda_devices

# Live growth, in bytes a step, from which something is being kept that could pin holes in the heap.
_KEEPS = 4


@dataclass(frozen=True)
class Rules:
    host_budget: float  # bytes a step
    cuda_budget: float
    fresh: bool  # no earlier test has used this process's heap
    blind: bool  # no allocator statistics see tensors


class Trends:
    """The signals of one trace, each fitted when it is first asked for."""

    def __init__(self, x: Array, series: dict[str, Array], start: float, period: int | None):
        self.x, self.series, self.start, self.period = x, series, start, period
        self._fitted: dict[str, Trend] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.series

    def __getitem__(self, name: str) -> Trend:
        if name not in self._fitted:
            self._fitted[name] = Trend.of(self.x, self.series[name], self.start, self.period)
        return self._fitted[name]


@dataclass(frozen=True)
class Verdict:
    call: Call
    signal: str | None = None  # the one that decided it, unless all are under

    @property
    def leaks(self) -> bool:
        return self.call in (Call.OVER, Call.LIKELY)


def judge(trends: Trends, rules: Rules, ending: Ending) -> Verdict:
    """The worst call of any signal. Of equals the first wins, so live bytes come first."""
    calls = list(_calls(trends, rules, ending))
    for call in (Call.OVER, Call.LIKELY, Call.OPEN):
        for name, made in calls:
            if made is call:
                return Verdict(call, name)
    return Verdict(Call.UNDER)


@functools.cache
def rehearse() -> None:
    """numpy imports modules and fills caches on first use, which must not fall inside a run."""
    x = np.arange(0.0, 512, 8)
    for y, period in ((x * x, None), (x % 100, None), (x // 64, 64)):
        trends = Trends(x, dict.fromkeys(("live", "resident", "threads"), y), 200, period)
        for ending in (Ending.NONE, Ending.LENGTH):
            judge_exact(trends["live"], 0, ending)
            judge_noisy(trends["resident"], 0, ending)
            judge_handles(trends["threads"], ending)


def _calls(trends: Trends, rules: Rules, ending: Ending) -> Iterator[tuple[str, Call]]:
    host, cuda = rules.host_budget, rules.cuda_budget
    devices = cuda_devices(trends.series) if cuda < math.inf else []
    for device in devices:
        yield f"{device} live", judge_exact(trends[f"{device} live"], cuda, ending)
    if host < math.inf:
        yield "live", judge_exact(trends["live"], host, ending)
        for name in HANDLES:
            if name in trends:
                yield name, judge_handles(trends[name], ending)
        yield "resident", _judge_resident(trends, rules, ending)
        if "children_resident" in trends:
            yield "children_resident", judge_noisy(trends["children_resident"], host, ending)
        # New mappings fail nothing until they are resident, but they are exact where resident
        # memory is noisy, so they keep the run going until that can tell.
        undecided = ending in (Ending.NONE, Ending.CLOCK)
        if undecided and "mapped" in trends and reaches_new_high(trends["mapped"], host):
            yield "mapped", Call.OPEN
    for device in devices:
        if f"{device} reserved" in trends:
            yield f"{device} reserved", judge_noisy(trends[f"{device} reserved"], cuda, ending)


def _judge_resident(trends: Trends, rules: Rules, ending: Ending) -> Call:
    resident = trends["resident"]
    call = judge_noisy(resident, rules.host_budget, ending)
    if call is not Call.UNDER:
        return Call.UNDER if not rules.blind and _explained(trends, rules, ending) else call
    if rules.blind and ending in (Ending.NONE, Ending.CLOCK):
        # It stands in for the exact signal, so it has to be shown to be under.
        floor = max(rules.host_budget, 500_000 / resident.span)
        return judge_exact(resident, floor, Ending.NONE)
    return Call.UNDER


def _explained(trends: Trends, rules: Rules, ending: Ending) -> bool:
    """Whether growing resident memory is only old memory being touched, which has to end."""
    resident, live = trends["resident"], trends["live"]
    if trends["address"].growth < resident.growth / 4:
        allocated = trends.series["heap"][-1] + trends.series["objects"][-1]
        # Fragmentation, too, begins in heap that is already there. More steps tell them apart.
        free = trends.series["free_heap"][-1] if "free_heap" in trends else 0
        early = ending is Ending.NONE and resident.y[-1] - resident.y[0] < free
        if not rules.fresh or (resident.y[-1] < allocated and not early):
            return True  # heap that earlier tests freed, or the first pass over a fixed buffer
    if "mapped" not in trends or reaches_new_high(trends["mapped"], rules.host_budget):
        return False
    # With nothing new kept, no hole is pinned: malloc is finding its size for varying requests.
    # Doubt about that prolongs a run, and fails none.
    kept = live.fit.rate if ending is Ending.NONE else live.fit.low
    return kept < _KEEPS and resident.growth <= trends.series["free_heap"].max()
