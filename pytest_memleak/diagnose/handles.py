"""Find the lines that leave descriptors, threads or processes behind, and how many each does."""

import collections
import itertools
import math
from types import FrameType

from .. import signals as s
from ..compat import torch_private
from ..probes import heap
from ..probes.children import Children
from ..probes.process import Process
from ..support.unpatched import os
from ..tracing.ownership import Place
from . import native
from .diagnosis import LEAST_SHARE, Diagnosis, Search

_HANDLE_BYTES = 20_000  # about the most that a thread or an open file keeps by itself
_THREAD_BYTES = 4096  # that a thread allocates on other lines than the one that starts it


class _Births:
    """Knows for each handle that is open now the line and the step at which it was opened."""

    def __init__(self, case: Diagnosis, specs: list[s.SignalSpec]) -> None:
        self._case, self._process, self._children = case, Process(os.getpid()), Children()
        self._open: dict[s.SignalSpec, dict[int, tuple[Place | None, int]]] = {
            spec: dict.fromkeys(self._identities(spec), (None, 0)) for spec in specs
        }

    def note(self, place: Place | None, frame: FrameType, returned: object) -> list[float]:
        for spec, known in self._open.items():
            now = self._identities(spec)
            for closed in known.keys() - now:
                del known[closed]
            known.update(dict.fromkeys(now - known.keys(), (place, self._case.steps_taken)))
        return [heap.live_bytes()]

    def by_line(self, spec: s.SignalSpec) -> dict[Place, list[int]]:
        """Returns the steps. The last step's handles are left out, as the next may close them."""
        steps = collections.defaultdict(list)
        for place, step in self._open[spec].values():
            if place and step < self._case.steps_taken:
                steps[place].append(step)
        return steps

    def _identities(self, spec: s.SignalSpec) -> set[int]:
        if spec == s.PROCESSES:
            self._children.read(0)
            return self._children.family()
        return self._process.thread_ids() if spec == s.THREADS else self._process.open_descriptors()


def find(case: Diagnosis) -> Search:
    leak = case.leak
    growing = {spec: rate for spec in s.HANDLES if (rate := leak.rate_of(spec)) > 0}
    steps = case.fitting(math.ceil(max(3 / min(growing.values()), leak.cycle + 1, 16)), 2)
    groups, births = len(torch_private.process_groups()), _Births(case, [*growing])
    moved = yield from native.by_line(case, steps, births.note)
    exempted = {growth.place for growth in case.exempted if "handles" in growth.facts}
    blamed: dict[Place, dict[str, float]] = collections.defaultdict(dict)
    for spec, total in growing.items():
        lines = {
            place: born for place, born in births.by_line(spec).items() if place not in exempted
        }
        for place, rate in _rates(lines, total).items():
            blamed[place][spec.kind] = rate
    grouped = len(torch_private.process_groups()) > groups
    explains_all = grouped or leak.rate < _HANDLE_BYTES * sum(growing.values())
    for place, rates in sorted(blamed.items(), key=lambda pair: -sum(pair[1].values())):
        # What `allow` takes out of the bytes with them.
        weight = max(moved.get(place, [0])[0], 0) + _THREAD_BYTES * rates.get(s.THREADS.kind, 0)
        weight = leak.rate if grouped else weight
        cause = "process-group" if grouped else "handles"
        case.found(cause, place, None, handles=rates, whole=explains_all, weight=weight)


def _rates(births: dict[Place, list[int]], total: float) -> dict[Place, float]:
    """Returns each line's handles a step. Lines without a rhythm share what the others leave."""
    exact = {place: rate for place, steps in births.items() if (rate := _regular_rate(steps))}
    rest = total - sum(exact.values())
    others = {place: len(steps) for place, steps in births.items() if place not in exact}
    if rest < LEAST_SHARE * total:
        return exact
    return exact | {place: rest * count / sum(others.values()) for place, count in others.items()}


def _regular_rate(steps: list[int]) -> float | None:
    counts = collections.Counter(steps)
    gaps = {later - step for step, later in itertools.pairwise(sorted(counts))}
    regular = len(counts) > 2 and len(gaps) == len({*counts.values()}) == 1
    return counts[steps[0]] / gaps.pop() if regular else None
