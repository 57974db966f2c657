"""Finds the lines that leave descriptors, threads, processes or files in RAM behind."""

import collections
import contextlib
import itertools
import math
from dataclasses import dataclass, field
from types import FrameType

from ... import signals as s
from ...compat import torch_private
from ...probes import heap
from ...probes.children import Children
from ...probes.process import Process
from ...probes.ram_files import RamFiles
from ...recording import Exemption
from ...support import text
from ...support.unpatched import os
from ...tracing.ownership import Place
from ..causes import Cause
from ..diagnosis import (
    MIN_COUNTED_SHARE,
    MIN_SHARE,
    SHORT_GAP,
    Diagnosis,
    FurtherSteps,
    Gauge,
    SearchBudget,
)
from .counters import Rates, lasting, rates_by_line

_HANDLE_BYTES = 20_000  # about the most that a thread or an open file keeps by itself
_THREAD_BYTES = 4096  # that a thread allocates on other lines than the one that starts it
_MIN_OPENINGS = 3  # It takes so many to see that a line opens handles at regular steps.
_ADVICE = {
    s.DESCRIPTORS.kind: "Close each one, or open it once outside the step.",
    s.THREADS.kind: "Join them or shut their pool down, or start them once outside the step.",
    s.PROCESSES.kind: "Join them, or start them once outside the step.",
}


@dataclass(frozen=True, kw_only=True)
class Handles(Cause):
    """A line that leaves descriptors, threads or processes behind."""

    kind = "handles"

    handles: dict[str, float] = field(hash=False)  # how many a step, of each kind
    bytes_with_them: float  # a step, which `allow` subtracts too

    def description(self) -> str:
        return f"This line leaves {self._counts()} behind per 1,000 steps"

    def advice(self) -> str:
        return _ADVICE[next(iter(self.handles))]

    def kept_by_a_library(self) -> str:
        return " and ".join(self.handles)

    def first_remedy(self) -> str:
        return super().first_remedy() or "If your code keeps what the call returns, let go of that."

    def exemption(self, leak_rate: float) -> Exemption:
        return Exemption(self.name, self.bytes_with_them, handles=self.handles)

    def _counts(self) -> str:
        return " and ".join(f"{text.number(1000 * n)} {kind}" for kind, n in self.handles.items())


@dataclass(frozen=True, kw_only=True)
class ProcessGroups(Handles):
    """A line that makes process groups, each with its own sockets and threads."""

    kind = "process-group"

    def description(self) -> str:
        return f"This line makes process groups and destroys none: {self._counts()} per 1,000 steps"

    def advice(self) -> str:
        return "Make the group once and reuse it, or call dist.destroy_process_group(group)."

    def kept_by_a_library(self) -> str:
        return ""


@dataclass(frozen=True, kw_only=True)
class RamFile(Cause):
    """A line that leaves segments of shared memory or files in /dev/shm."""

    kind = "ram-file"

    def description(self) -> str:
        return f"This line leaves {self.per_step} in shared memory or /dev/shm, which is RAM"

    def advice(self) -> str:
        return "Unlink each segment or file once it has been read, as closing it frees nothing."


def find_ram_files(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines after which the job's files in RAM are larger."""
    budget, process = diagnosis.budget, Process(os.getpid())
    steps = budget.fitting(max(diagnosis.short_gap, SHORT_GAP), 2)
    with contextlib.closing(RamFiles(lambda: {process.pid})) as files:
        rates = yield from rates_by_line(
            budget, steps, lambda *_: files.read(process.descriptors(), ())
        )
    min_rate = MIN_COUNTED_SHARE * diagnosis.leak.rate_of(s.RAM_FILES)
    for place, rate in lasting(rates, min_rate).items():
        diagnosis.add(RamFile(place=place, rate=rate))


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines that open handles which are still open some steps later."""
    leak, budget = diagnosis.leak, diagnosis.budget
    growing = {spec: rate for spec in s.HANDLES if (rate := leak.rate_of(spec)) > 0}
    wanted = max(_MIN_OPENINGS / min(growing.values()), leak.cycle + 1, SHORT_GAP)
    groups_before = len(torch_private.process_groups())
    open_handles = _OpenHandles(budget, list(growing))
    byte_rates = yield from rates_by_line(
        budget, budget.fitting(math.ceil(wanted), 2), open_handles.after_line
    )
    exempted = {cause.place for cause in diagnosis.terms.exempted if isinstance(cause, Handles)}
    by_line: dict[Place, dict[str, float]] = collections.defaultdict(dict)
    for spec, total in growing.items():
        for place, rate in _rates(open_handles.openings(spec, exempted), total).items():
            by_line[place][spec.kind] = rate
    makes_groups = len(torch_private.process_groups()) > groups_before
    explains_all = makes_groups or leak.rate < _HANDLE_BYTES * sum(growing.values())
    for place, handles in sorted(by_line.items(), key=lambda line: -sum(line[1].values())):
        size = max(byte_rates.get(place, 0), 0) + _THREAD_BYTES * handles.get(s.THREADS.kind, 0)
        kind, size = (ProcessGroups, leak.rate) if makes_groups else (Handles, size)
        cause = kind(place=place, explains_all=explains_all, handles=handles, bytes_with_them=size)
        diagnosis.add(cause, Gauge(open_handles.count))


class _OpenHandles:
    """Knows for each handle that is open the line and the step at which it was opened."""

    def __init__(self, budget: SearchBudget, specs: list[s.SignalSpec]) -> None:
        self._budget, self._process, self._children = budget, Process(os.getpid()), Children()
        self._open: dict[s.SignalSpec, dict[int, tuple[Place | None, int]]] = {
            spec: dict.fromkeys(self._identities(spec), (None, 0)) for spec in specs
        }

    def after_line(self, place: Place | None, frame: FrameType, returned: object) -> float:
        """Notes what a line has opened and closed, and returns the live bytes."""
        for spec, known in self._open.items():
            now = self._identities(spec)
            for closed in known.keys() - now:
                del known[closed]
            known.update(dict.fromkeys(now - known.keys(), (place, self._budget.steps_taken)))
        return heap.live_bytes()

    def count(self) -> int:
        return sum(len(self._identities(spec)) for spec in self._open)

    def openings(self, spec: s.SignalSpec, left_out: set[Place | None]) -> dict[Place, list[int]]:
        """Returns the steps for each line, without the last, whose handles the next may close."""
        steps = collections.defaultdict(list)
        for place, step in self._open[spec].values():
            if place and place not in left_out and step < self._budget.steps_taken:
                steps[place].append(step)
        return steps

    def _identities(self, spec: s.SignalSpec) -> set[int]:
        if spec == s.PROCESSES:
            self._children.read(0)
            return self._children.family()
        return self._process.thread_ids() if spec == s.THREADS else self._process.open_descriptors()


def _rates(openings: dict[Place, list[int]], total: float) -> Rates:
    """Returns each line's handles a step. Irregular lines share what the regular ones leave."""
    exact = {place: rate for place, steps in openings.items() if (rate := _regular_rate(steps))}
    rest = total - sum(exact.values())
    others = {place: len(steps) for place, steps in openings.items() if place not in exact}
    if rest < MIN_SHARE * total:
        return exact
    return exact | {place: rest * count / sum(others.values()) for place, count in others.items()}


def _regular_rate(steps: list[int]) -> float | None:
    """Returns the handles a step, if equally many were opened at equal intervals."""
    counts = collections.Counter(steps)
    gaps = {later - step for step, later in itertools.pairwise(sorted(counts))}
    is_regular = len(counts) >= _MIN_OPENINGS and len(gaps) == len({*counts.values()}) == 1
    return counts[steps[0]] / gaps.pop() if is_regular else None
