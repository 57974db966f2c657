"""The terminal table."""

import collections
import re
import textwrap

from ..support import text
from ..verdict.baseline import is_compared
from .model import Report, changes
from .rows import rows

_HEADER = ("test", "verdict", "host", "CUDA", "budget", "peak", "steps", "trend")
_LISTED = 20
_SAID_BY_THE_TABLE = re.compile(r"This pass saw [\d,]+ steps(, and found nothing .*)?\.")


def render(report: Report, earlier: Report | None, width: int, encoding: str | None) -> list[str]:
    width = max(width, 80) - 1

    def printable(name: str) -> str:
        return text.encodable(text.printable(name), encoding)

    found = rows(report, earlier)
    table = [_HEADER, *((*map(printable, (row.test.nodeid, *row[2:])),) for row in found)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    gap = "  " if sum(widths) + 2 * 7 <= width else " "
    widths[0] = min(widths[0], width - sum(widths[1:]) - 7 * len(gap))

    def line(cells: tuple[str, ...]) -> str:
        name, verdict, *figures, trend = cells
        aligned = (figure.rjust(w) for figure, w in zip(figures, widths[2:], strict=False))
        left = _shortened(name, widths[0]).ljust(widths[0]), verdict.ljust(widths[1])
        return gap.join([*left, *aligned, trend]).rstrip()

    def wrapped(sentence: str, indent: str = "") -> list[str]:
        return textwrap.wrap(
            printable(sentence), width, initial_indent=indent, subsequent_indent="  "
        )

    kinds = collections.Counter(row.test.step_is for row in found if row.test.step_is)
    usual = max(kinds, key=kinds.__getitem__, default="")
    lines = [line(_HEADER)] if found else []
    for row, cells in zip(found, table[1:], strict=True):
        lines.append(line(cells))
        if row.test.step_is not in ("", usual):
            lines += wrapped(text.step_sentence(row.test.step_is), "  ")
        if row.was and not (row.test.passed and is_compared(row.test)):
            lines += wrapped(f"baseline: {row.was}", "  ")
        if row.test.passed:
            for note in dict.fromkeys(n for rank in row.test.ranks[:2] for n in rank.notes):
                lines += wrapped(note, "  ") * (not _SAID_BY_THE_TABLE.fullmatch(note))
    lines += wrapped(
        f"{report.tally()}." + " Rates in MB per 1,000 steps, peaks in MB." * bool(found)
    )
    if usual:
        lines += wrapped(text.step_sentence(usual + ", unless said otherwise" * (len(kinds) > 1)))
    for label, names in changes(report, earlier).items():
        for name in names[:_LISTED]:
            lines.append(f"{label}: {_shortened(printable(name), width - len(label) - 2)}")
        if len(names) > _LISTED:
            lines.append(f"{label}: {len(names) - _LISTED:,} more")
    return lines


def _shortened(nodeid: str, width: int) -> str:
    """The test's own name tells most, so the path goes first."""
    if len(nodeid) <= width:
        return nodeid
    name = nodeid.partition("::")[2] or nodeid
    if len(name) <= width:
        return name
    head = (width - 2) // 2
    return f"{name[:head]}..{name[head - width + 2 :]}"
