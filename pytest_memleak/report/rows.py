"""The cells of a test's row, the same in the terminal, in Markdown and on the page."""

import math
from typing import NamedTuple

from ..result import Result, main_signal
from ..support import text
from ..verdict.baseline import is_compared
from .model import Report, budget


class Row(NamedTuple):
    test: Result
    before: Result | None
    verdict: str
    host: str
    cuda: str
    budget: str
    peak: str
    steps: str
    trend: str

    @property
    def was(self) -> str:
        """The baseline's figures in words."""
        if self.before is None:
            return ""
        if not is_compared(self.test):
            return "not compared"
        figures = {"host": self.before.host_mb_per_1k, "CUDA": self.before.cuda_mb_per_1k}
        figures["peak"] = _peak(self.before)
        return ", ".join(f"{name} {cell(v)}" for name, v in figures.items() if v is not None)


def rows(report: Report, earlier: Report | None) -> list[Row]:
    before = {test.nodeid: test for test in earlier.tests} if earlier else {}
    return [_row(test, before.get(test.nodeid)) for test in report.worst_first()]


def cell(value: float | None) -> str:
    if value is None:
        return "-"
    return "none" if value == math.inf else text.number(round(value, 2))


def _peak(test: Result) -> float | None:
    return test.peak_host_mb if test.peak_cuda_mb is None else test.peak_cuda_mb


def _row(test: Result, before: Result | None) -> Row:
    budgets = [budget(test, "host")] + [budget(test, "cuda")] * (test.cuda_mb_per_1k is not None)
    trend = ""
    if (signal := main_signal(test)) and len(signal.steps) > 1:
        # Drawn against the budget, so that a clean test's jitter does not look like growth.
        allowed = min(budgets[-1] or 0, 100) * 1000 * test.steps
        trend = text.sparkline(signal.steps, signal.values, allowed)
    return Row(
        test,
        before,
        test.verdict + "?" * (test.verdict == "leak" and not test.confirmed),
        cell(test.host_mb_per_1k),
        cell(test.cuda_mb_per_1k),
        "/".join(dict.fromkeys(map(cell, budgets))),
        cell(_peak(test)),
        f"{test.steps:,}",
        trend,
    )
