"""Plain frozen results. Their fields are the JSON schema: see docs/reports.md before a change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from .codec import Count, Figure

if TYPE_CHECKING:
    import pandas

# Worst first.
VERDICTS = (
    *("leak", "over_peak", "regression", "error", "inconclusive", "unhealthy"),
    *("pass", "skipped"),
)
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
    holder: str | None = None
    holds: str = ""
    fix: str = ""
    share: Figure | None = None  # of the measured growth, 0 to 1
    rank: Count = 0


@dataclass(frozen=True)
class Check:
    """A health check that fired."""

    name: str
    message: str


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

    def signal(self, name: str | None) -> Signal | None:
        return next((signal for signal in self.signals if signal.name == name), None)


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
    world_size: Annotated[int, msgspec.Meta(ge=1, le=10**6)] | None = (
        None  # set if `ranks` are only some of a job's
    )

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def to_frame(self) -> pandas.DataFrame:
        """The samples, one a row: nodeid, rank, signal, unit, step, value."""
        return samples_frame([self])

    def __repr__(self) -> str:
        return (
            f"Result(verdict={self.verdict!r}, steps={self.steps}, "
            f"host_mb_per_1k={self.host_mb_per_1k}, cuda_mb_per_1k={self.cuda_mb_per_1k})"
        )


def samples(tests: Iterable[Result]) -> Iterator[tuple[str, int, str, str, int, int]]:
    for test in tests:
        for rank in test.ranks:
            for signal in rank.signals:
                for point in zip(signal.steps, signal.values, strict=True):
                    yield test.nodeid, rank.rank, signal.name, signal.unit, *point


def samples_frame(tests: Iterable[Result]) -> pandas.DataFrame:
    import pandas

    return pandas.DataFrame(list(samples(tests)), columns=list(SAMPLE_COLUMNS))


def severity(rank: RankResult) -> tuple[int, float]:
    """A sort key that puts the worst rank first."""
    return VERDICTS.index(rank.verdict), -max(rank.host_mb_per_1k or 0, rank.cuda_mb_per_1k or 0)
