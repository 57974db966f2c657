"""Makes the cells of a test's row, which are the same in the terminal, Markdown and the page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..result import Phase, Result, main_signal, worst_rank
from ..support import text
from ..verdict import peaks
from ..verdict.baseline import is_comparable, is_compared
from .model import Report, budget

PHASE_HEADER = ("phase", "line", "runs", "steps", "rate", "kept MB", "peak")
_MAX_DRAWN_BUDGET = 100  # MB per 1,000 steps. Against a higher one, any trend would look flat.


class Row(NamedTuple):
    """A test's result, its result in the baseline, and its cells as text."""

    test: Result
    before: Result | None
    verdict: str
    host: str
    cuda: str
    budget: str
    peak: str
    change: str  # of the peak, against the baseline
    steps: str
    trend: str

    def figures(self, with_change: bool) -> tuple[str, ...]:
        change = (self.change,) if with_change else ()
        return self.host, self.cuda, self.budget, self.peak, *change, self.steps

    @property
    def baseline(self) -> str:
        """The baseline's figures in words."""
        if self.before is None:
            return ""
        if not (is_compared(self.test) and is_comparable(self.before, self.test.simulated)):
            return "not compared"
        figures = {"host": self.before.host_mb_per_1k, "CUDA": self.before.cuda_mb_per_1k}
        figures["peak"] = peaks.of_test(self.before, self.test.peak_of or peaks.PROCESS)
        return ", ".join(f"{name} {cell(v)}" for name, v in figures.items() if v is not None)


def rows(report: Report, earlier: Report | None) -> list[Row]:
    before = {test.nodeid: test for test in earlier.tests} if earlier else {}
    return [_row(peaks.completed(test), before.get(test.nodeid)) for test in report.worst_first()]


def phase_rows(test: Result) -> list[tuple[str, ...]]:
    """Returns the cells of the worst rank's phases. A figure is of host memory, or of host/CUDA."""
    rank = worst_rank(test)
    return [_phase_row(phase) for phase in test.phases if rank and phase.rank == rank.rank]


def _phase_row(phase: Phase) -> tuple[str, ...]:
    def both(host: float | None, cuda: float | None) -> str:
        return cell(host) if cuda is None else f"{cell(host)}/{cell(cuda)}"

    return (
        phase.kind,
        f"{phase.file}:{phase.line}" if phase.file else "-",
        f"{phase.runs:,}",
        f"{phase.steps:,}",
        both(phase.host_mb_per_1k, phase.cuda_mb_per_1k),
        both(phase.kept_host_mb, phase.kept_cuda_mb),
        both(phase.peak_host_mb, phase.peak_cuda_mb),
    )


def cell(value: float | None) -> str:
    if value is None:
        return "-"
    return "none" if value == math.inf else text.number(round(value, 2))


def legend(found: Sequence[Row]) -> str:
    """Says what the figures of these rows are."""
    kinds = {row.test.peak_of for row in found}
    named = [
        f'"{label}" is {meaning}'
        for kind, (label, meaning) in peaks.LABELS.items()
        if kind in kinds
    ]
    units = "Rates are in MB per 1,000 steps, and peaks in MB."
    shown = (row.test.phases for row in found if len(phase_rows(row.test)) > 1)
    if any(phase.cuda_mb_per_1k is not None for phases in shown for phase in phases):
        units += " A phase's figures are host/CUDA."
    return f"{units} The peak {'; '.join(named)}." if named else units


def peak_cell(test: Result) -> str:
    return f"{cell(test.peak_mb)} {peaks.LABELS[test.peak_of][0]}" if test.peak_of else "-"


def _change(test: Result) -> str:
    if test.peak_mb is None or test.peak_change_mb is None:
        return "-"
    change, before = test.peak_change_mb, test.peak_mb - test.peak_change_mb
    signed = f"{'+' * (change >= 0)}{cell(change)}"
    return f"{signed} ({change / before:+.1%})" if before >= 1 else signed


def _row(test: Result, before: Result | None) -> Row:
    budgets = [budget(test, "host")]
    if test.cuda_mb_per_1k is not None:
        budgets.append(budget(test, "cuda"))
    trend = ""
    if (signal := main_signal(test)) and len(signal.steps) > 1:
        # It is drawn against the budget, so that a clean test's jitter does not look like growth.
        allowed_bytes = min(budgets[-1] or 0, _MAX_DRAWN_BUDGET) * 1000 * test.steps
        trend = text.sparkline(signal.steps, signal.values, allowed_bytes)
    is_unconfirmed = test.verdict == "leak" and not test.confirmed
    return Row(
        test,
        before,
        "leak?" if is_unconfirmed else test.verdict,
        cell(test.host_mb_per_1k),
        cell(test.cuda_mb_per_1k),
        "/".join(dict.fromkeys(map(cell, budgets))),
        peak_cell(test),
        _change(test),
        f"{test.steps:,}",
        trend,
    )
