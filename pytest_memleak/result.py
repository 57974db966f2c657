"""The result of a measurement, as plain frozen values.

Their fields are the schema of a JSON report, which docs/reference/reports.md describes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from .support import text
from .support.codec import Count, Figure

if TYPE_CHECKING:
    import pandas

# Matches a rate, a size or a forecast in a note, but not the number of a rank or of a line.
_FIGURE = re.compile(r"(?:(?<=about )|(?<=grows )|(?<=grew )|(?<=counts the ))\d[\d,.]* \w+")

# Worst first.
VERDICTS = (
    *("leak", "over_peak", "regression", "error", "inconclusive", "unhealthy"),
    *("pass", "skipped"),
)
SIDES = ("host", "cuda")
SAMPLE_COLUMNS = ("nodeid", "rank", "signal", "unit", "step", "value")


@dataclass(frozen=True)
class Signal:
    """One kind of memory on one rank: its samples and the line fitted to them."""

    name: str
    unit: str = "bytes"  # or "count"
    rate: Figure | None = None  # MB, or a count, per 1,000 steps
    low: Figure | None = None  # the rate's 99% interval
    high: Figure | None = None
    level: Figure | None = None  # the line's value at the last sample, in `unit`
    steps: tuple[Count, ...] = ()
    values: tuple[Count, ...] = ()


@dataclass(frozen=True)
class Finding:
    """A cause of growth."""

    kind: str = ""
    file: str | None = None
    line: Count | None = None
    source: str = ""
    holder: str | None = None  # the object that keeps the memory, as the code would name it
    holds: str = ""  # what it keeps, in words
    fix: str = ""
    share: Figure | None = None  # of the measured growth, 0 to 1
    rank: Count = 0
    package: str | None = None  # the installed distribution whose call keeps the memory
    version: str | None = None
    call: str | None = None
    evidence: tuple[str, ...] = ()  # further sentences on what keeps it
    bug_report: tuple[str, ...] = ()  # lines to paste into that package's tracker


@dataclass(frozen=True)
class Check:
    """A health check that fired."""

    name: str
    message: str

    def __str__(self) -> str:
        return f"[{self.name}] {self.message}"


@dataclass(frozen=True)
class PeakPart:
    """What a line had added, inside a module, when a step reached its peak."""

    mb: Figure
    file: str | None = None
    line: Count | None = None
    source: str = ""
    module: str = ""


@dataclass(frozen=True)
class StepCurve:
    """Memory through one step, in the order of its lines. The three series have equal lengths."""

    start_mb: Figure = 0.0  # what stays throughout, such as the parameters
    gradients_mb: tuple[Figure, ...] = ()
    activations_mb: tuple[Figure, ...] = ()  # and whatever else outlasts its line
    temporaries_mb: tuple[Figure, ...] = ()
    peaks_in_the_optimizer: bool = False

    def points(self) -> list[tuple[float, float, float]]:
        return list(zip(self.gradients_mb, self.activations_mb, self.temporaries_mb, strict=False))


@dataclass(frozen=True)
class StepPeak:
    """How far a step rises above its start, from a few steps after the measured ones."""

    side: str = "host"  # or "cuda"
    low_mb: Figure = 0.0  # the least and the most of those steps
    high_mb: Figure = 0.0
    parts: tuple[PeakPart, ...] = ()
    live_mb: Figure | None = None  # of the host, between steps and without the growth
    kept_mb: Figure | None = None  # the part of that which came with the test
    idle_mb: Figure | None = None  # the most that malloc kept of freed blocks between steps
    curve: StepCurve | None = None


@dataclass(frozen=True)
class Phase:
    """One loop of a watched job, such as its training, its validation or one of its folds."""

    kind: str = "other"  # or "train" or "eval"
    file: str | None = None  # where it steps its optimizer or calls its model
    line: Count | None = None
    steps: Count = 0  # of all its runs
    runs: Count = 0
    host_mb_per_1k: Figure | None = None  # within its last few runs, by its own steps
    cuda_mb_per_1k: Figure | None = None
    kept_host_mb: Figure = 0.0  # from each of its entries to that of the next phase
    kept_cuda_mb: Figure | None = None
    peak_host_mb: Figure | None = None
    peak_cuda_mb: Figure | None = None
    spans: tuple[tuple[Figure, Figure], ...] = ()  # when it ran, in seconds since the job began
    rank: Count = 0


@dataclass(frozen=True)
class ProcessTimeline:
    """The memory of one process of a job by the clock."""

    name: str = ""
    pid: Count = 0
    seconds: tuple[Figure, ...] = ()  # since the job began
    resident_mb: tuple[Figure, ...] = ()  # Pages that processes share count for only one.
    gpu_mb: tuple[Figure, ...] = ()  # empty if it had none


@dataclass(frozen=True)
class Forecast:
    """When growing memory will reach its limit, counted from the end of the measurement."""

    side: str = "host"  # or "cuda"
    limit_mb: Figure = 0.0
    steps_left: Count | None = None
    seconds_left: Figure | None = None


@dataclass(frozen=True)
class MemoryFailure:
    """Why and where memory ran out."""

    side: str = "host"  # or "cuda"
    cause: str = "does-not-fit"  # or "growth", "neighbour" or "fragmentation"
    requested_mb: Figure | None = None
    allocated_mb: Figure | None = None
    rank: Count | None = None
    step: Count | None = None
    phase: str | None = None  # its kind
    file: str | None = None
    line: Count | None = None


@dataclass(frozen=True)
class Unfinished:
    """Identifies the watcher that is still writing a report, so that its death can be told."""

    machine: str = ""  # a digest, which changes when the machine starts anew
    pid: Count = 0
    began: Figure = 0.0  # the watcher's start, in seconds since 1970
    kills_file: str | None = None  # where the kernel counts its kills for memory
    kills: Count | None = None  # that count
    last_seen: str = ""  # what the job was doing, and how its memory had moved


@dataclass(frozen=True)
class RankResult:
    """What one process measured."""

    rank: Count
    verdict: str = "error"
    confirmed: bool = False
    steps: Count = 0
    warmup: Count = 0  # the steps before the fitted window
    host_mb_per_1k: Figure | None = None
    cuda_mb_per_1k: Figure | None = None
    host_signal: str | None = None  # the signals that those two rates come from
    cuda_signal: str | None = None
    start_host_mb: Figure | None = None
    peak_host_mb: Figure | None = None
    peak_cuda_mb: Figure | None = None
    breakdown_mb: dict[str, Figure] = field(default_factory=dict)
    limit_mb: Figure | None = None
    steps_to_limit: Count | None = None
    message: str = ""
    notes: tuple[str, ...] = ()
    signals: tuple[Signal, ...] = ()
    placement: dict[str, Any] = field(default_factory=dict)  # for checks across a job's nodes
    step_peak: StepPeak | None = None
    forecast: Forecast | None = None

    def signal(self, name: str | None) -> Signal | None:
        return next((signal for signal in self.signals if signal.name == name), None)

    def rate_on(self, side: str) -> float | None:
        """Returns the MB per 1,000 steps on one of `SIDES`."""
        return self.host_mb_per_1k if side == "host" else self.cuda_mb_per_1k

    def signal_on(self, side: str) -> Signal | None:
        """Returns the signal that the rate on one of `SIDES` comes from."""
        return self.signal(self.host_signal if side == "host" else self.cuda_signal)

    def without_samples(self) -> RankResult:
        """Returns a small copy, whose only signals are the fits behind its two rates."""
        judged = (one for one in self.signals if one.name in (self.host_signal, self.cuda_signal))
        return replace(self, signals=tuple(replace(one, steps=(), values=()) for one in judged))


@dataclass(frozen=True)
class Result:
    """The outcome of one measurement. Rates are the worst rank's; `None` means not measured."""

    nodeid: str
    verdict: str
    confirmed: bool = False
    steps: Count = 0
    host_mb_per_1k: Figure | None = None
    cuda_mb_per_1k: Figure | None = None
    peak_host_mb: Figure | None = None
    peak_cuda_mb: Figure | None = None
    message: str = ""
    outcome: str | None = None  # pytest's: passed, failed, skipped or xfailed
    isolated: bool = False
    seconds: Figure = 0.0
    ranks: tuple[RankResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    checks: tuple[Check, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    step_is: str = ""  # completes "A step is ..."
    root: str | None = None  # the folder that findings are relative to, within the repository
    commit: str | None = None
    # This is set only if `ranks` are some of a job's, and the others are in other reports.
    world_size: Annotated[int, msgspec.Meta(ge=1, le=10**6)] | None = None
    phases: tuple[Phase, ...] = ()
    timeline: tuple[ProcessTimeline, ...] = ()
    forecast: Forecast | None = None  # None if nothing grows
    out_of_memory: MemoryFailure | None = None
    unfinished: Unfinished | None = None  # The job was still running.
    simulated: str | None = None  # the model of the simulated GPU that it ran on
    peak_mb: Figure | None = None  # the one that is gated
    peak_of: str | None = None  # "cuda", "step", "kept" or "process"
    peak_change_mb: Figure | None = None  # against the baseline

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def failed_as(self, verdict: str, message: str) -> Result:
        """Returns a copy that fails with this verdict, also in pytest's outcome if it has one."""
        outcome = "failed" if self.outcome else None
        return replace(self, verdict=verdict, message=message, outcome=outcome)

    def to_frame(self) -> pandas.DataFrame:
        """Returns the samples, one a row: nodeid, rank, signal, unit, step, value."""
        return samples_frame([self])

    def __str__(self) -> str:
        """Returns the failure's message, or a pass in words, and the health checks."""
        lines = [self.message] if self.message else self._summary()
        checks = (f"  {check}" for check in self.checks)
        return "\n".join([*lines, *(check for check in checks if check not in self.message)])

    def _summary(self) -> list[str]:
        sides = {"host": self.host_mb_per_1k, "CUDA": self.cuda_mb_per_1k}
        rates = ", ".join(
            f"{side} memory {text.number(rate)}" for side, rate in sides.items() if rate is not None
        )
        lines = [f"{self.verdict}: {rates} MB per 1,000 steps." if rates else self.verdict]
        lines[0] += text.simulated(self.simulated)
        if self.step_is:
            lines.append(f"  {text.step_sentence(self.step_is)}")
        return [*lines, *(f"  {note}" for note in distinct_notes(self.ranks))]

    def _repr_html_(self) -> str:
        """Returns what Jupyter shows."""
        from .support import notebook

        signal = main_signal(self)
        trace = notebook.Trace(signal.name, signal.steps, signal.values) if signal else None
        return notebook.render(self.nodeid, self.verdict, self.passed, str(self), trace)

    def __repr__(self) -> str:
        return (
            f"Result(verdict={self.verdict!r}, steps={self.steps}, "
            f"host_mb_per_1k={self.host_mb_per_1k}, cuda_mb_per_1k={self.cuda_mb_per_1k})"
        )


def samples(tests: Iterable[Result]) -> Iterator[tuple[str, int, str, str, int, int]]:
    """Yields a row of `SAMPLE_COLUMNS` for each sample."""
    for test in tests:
        for rank in test.ranks:
            for signal in rank.signals:
                for point in zip(signal.steps, signal.values, strict=True):
                    yield test.nodeid, rank.rank, signal.name, signal.unit, *point


def samples_frame(tests: Iterable[Result]) -> pandas.DataFrame:
    import pandas

    return pandas.DataFrame(list(samples(tests)), columns=list(SAMPLE_COLUMNS))


def severity(rank: RankResult) -> tuple[int, float]:
    """Returns a sort key that puts the worst rank first."""
    return VERDICTS.index(rank.verdict), -max(rank.host_mb_per_1k or 0, rank.cuda_mb_per_1k or 0)


def distinct_notes(ranks: Iterable[RankResult]) -> list[str]:
    """Returns the ranks' notes. Of those that differ only in figures, the worst rank's stands."""
    first: dict[str, tuple[int, str]] = {}
    for rank in sorted(ranks, key=severity):
        for note in rank.notes:
            first.setdefault(_FIGURE.sub("", note), (rank.rank, note))
    return [note for _, note in sorted(first.values(), key=lambda pair: pair[0])]


def worst_rank(test: Result) -> RankResult | None:
    return min(test.ranks, key=severity, default=None)


def main_signal(test: Result) -> Signal | None:
    """Returns the signal to show for a test: that of the worst rank's faster side."""
    rank = worst_rank(test)
    if rank is None:
        return None
    on_cuda = rank.cuda_signal and (rank.cuda_mb_per_1k or 0) > (rank.host_mb_per_1k or 0)
    return rank.signal_on("cuda" if on_cuda else "host")
