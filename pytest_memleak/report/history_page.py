"""Renders a history as one page that works offline, with two charts for each test."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..result import RankResult, Result
from ..verdict import peaks
from . import html
from .history import History, Mark, Point
from .rows import cell, peak_cell


class Summary(NamedTuple):
    """What the page says of one test."""

    name: str
    last: Result
    points: int
    gone: bool
    marks: list[Mark]

    @property
    def rises(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.kind != "change"]


def summaries(history: History) -> list[Summary]:
    """Returns one for each test. Those that got worse most recently come first."""
    found = [
        Summary(
            name,
            points[-1].test,
            len(points),
            points[-1].at < len(history.commits) - 1,
            history.marks(name),
        )
        for name, points in history.points.items()
    ]
    return sorted(
        found, key=lambda row: (row.gone, -max((m.at for m in row.rises), default=-1), row.name)
    )


def render(history: History, found: Sequence[Summary], problems: Sequence[str]) -> str:
    data = {
        "commits": [history.label(at) for at in range(len(history.commits))],
        "dates": [f"{c.created:%Y-%m-%d %H:%M}" if c.created else "" for c in history.commits],
        "tests": [_chart(history.points[row.name], row.marks) for row in found],
    }
    words = {
        "history": history,
        "rows": found,
        "problems": problems,
        "cell": cell,
        "peak": peak_cell,
    }
    return html.page("history", data, bool(found), words)


def _chart(points: Sequence[Point], marks: Sequence[Mark]) -> dict[str, Any]:
    tests = [point.test for point in points]
    rates = {
        name: [_rate(test.ranks, side) for test in tests]
        for name, side in (("host", "host"), ("CUDA", "cuda"))
    }
    kinds = {test.peak_of for test in tests}  # Only what was gated at some commit is drawn.
    gated = {
        label: [peaks.of_test(test, kind) for test in tests]
        for kind, (label, _) in peaks.LABELS.items()
        if kind in kinds
    }
    return {
        "at": [point.at for point in points],
        "rate": {name: values for name, values in rates.items() if any(values)},
        "peak": gated,
        "marks": [mark[:3] for mark in marks],
    }


def _rate(ranks: Sequence[RankResult], side: str) -> list[float | None] | None:
    """Returns the worst rank's rate, with its interval."""
    signals = (rank.signal_on(side) for rank in ranks)
    fitted = [signal for signal in signals if signal and signal.rate is not None]
    worst = max(fitted, key=lambda signal: signal.rate or 0, default=None)
    return [worst.rate, worst.low, worst.high] if worst else None
