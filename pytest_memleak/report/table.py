"""Renders a report as a table for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from ..result import distinct_notes
from ..support import text
from ..verdict.baseline import is_compared
from ..verdict.coverage import plain_pass_notes
from .model import Report, changes
from .rows import PHASE_HEADER, Row, legend, phase_rows, rows

_MIN_WIDTH = 80
_MAX_LISTED_CHANGES, _MAX_LISTED_PHASES = 20, 12
_RANKS_WITH_NOTES = 2  # Further ranks would mostly repeat these.


def render(report: Report, earlier: Report | None, width: int, encoding: str | None) -> list[str]:
    layout, found = _Layout(max(width, _MIN_WIDTH) - 1, encoding), rows(report, earlier)
    titles = ("host", "CUDA", "budget", "peak", *(["change"] if earlier else []), "steps")
    cells = (
        (row.test.nodeid, row.verdict, *row.figures(bool(earlier)), row.trend) for row in found
    )
    header, *body = layout.aligned([("test", "verdict", *titles, "trend"), *cells])
    lines = header if found else []
    for row, its_lines in zip(found, body, strict=True):
        lines += its_lines
        for remark in _remarks(row):
            lines += layout.wrapped(remark, "  ")
        if len(phases := phase_rows(row.test)) > 1:
            lines += layout.indented([PHASE_HEADER, *phases[:_MAX_LISTED_PHASES]])
        if len(phases) > _MAX_LISTED_PHASES:
            lines.append(f"  The report has {len(phases) - _MAX_LISTED_PHASES:,} more phases.")
    lines += layout.wrapped(f"{report.tally()}. {legend(found)}" if found else f"{report.tally()}.")
    steps = {row.test.step_is for row in found} - {""}
    # Each failure says what its step is, and so does the report.
    if len(steps) == 1 and any(row.test.passed for row in found):
        lines += layout.wrapped(text.step_sentence(*steps))
    for label, names in changes(report, earlier).items():
        lines += layout.listed(label, names)
    return lines


def _remarks(row: Row) -> Iterator[str]:
    """Yields the sentences under a row, without what the row itself shows."""
    test = row.test
    if test.simulated:
        yield f"This ran on a simulated {test.simulated}."
    if row.baseline and not (test.passed and is_compared(test)):
        yield f"baseline: {row.baseline}"
    if test.passed:
        ranks = test.ranks[:_RANKS_WITH_NOTES]
        shown = {note for rank in ranks for note in plain_pass_notes(rank.steps)}
        yield from (note for note in distinct_notes(ranks) if note not in shown)


class _Layout:
    """Fits text to a terminal's width and encoding."""

    def __init__(self, width: int, encoding: str | None) -> None:
        self._width, self._encoding = width, encoding

    def aligned(self, table: Sequence[Sequence[str]]) -> list[list[str]]:
        """Returns the lines of each row. A name that does not fit gets a line of its own."""
        table = [[*map(self._printable, row)] for row in table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        gaps = len(widths) - 1
        gap = "  " if sum(widths) + 2 * gaps <= self._width else " "
        widths[0] = min(widths[0], self._width - sum(widths[1:]) - gaps * len(gap))
        rows = []
        for nodeid, verdict, *figures, trend in table:
            name = nodeid if len(nodeid) <= widths[0] else _without_its_path(nodeid)
            above = [] if len(name) <= widths[0] else [_shortened(nodeid, self._width)]
            left = ("" if above else name).ljust(widths[0]), verdict.ljust(widths[1])
            line = gap.join([*left, *map(str.rjust, figures, widths[2:]), trend])
            rows.append([*above, line.rstrip()])
        return rows

    def indented(self, table: Sequence[Sequence[str]]) -> list[str]:
        """Returns a table for under a row. Its second column gets the room that is left."""
        table = [[*map(self._printable, row)] for row in table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        widths[1] = min(widths[1], self._width - sum(widths) + widths[1] - 2 * len(widths))
        lines = []
        for kind, place, *figures in table:
            left = kind.ljust(widths[0]), _shortened(place, widths[1]).ljust(widths[1])
            lines.append("  ".join(["", *left, *map(str.rjust, figures, widths[2:])]))
        return lines

    def wrapped(self, sentence: str, indent: str = "") -> list[str]:
        return textwrap.wrap(
            self._printable(sentence), self._width, initial_indent=indent, subsequent_indent="  "
        )

    def listed(self, label: str, nodeids: Sequence[str]) -> Iterator[str]:
        for nodeid in nodeids[:_MAX_LISTED_CHANGES]:
            yield f"{label}: {_shortened(self._printable(nodeid), self._width - len(label) - 2)}"
        if len(nodeids) > _MAX_LISTED_CHANGES:
            yield f"{label}: {len(nodeids) - _MAX_LISTED_CHANGES:,} more"

    def _printable(self, words: str) -> str:
        return text.encodable(text.printable(words), self._encoding)


def _without_its_path(nodeid: str) -> str:
    return nodeid.partition("::")[2] or nodeid


def _shortened(nodeid: str, width: int) -> str:
    """Drops the path first, and then the middle of the test's own name."""
    if len(nodeid) <= width:
        return nodeid
    name = _without_its_path(nodeid)
    if len(name) <= width:
        return name
    head = (width - 2) // 2
    return f"{name[:head]}..{name[head - width + 2 :]}"
