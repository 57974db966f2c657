"""Renders a report as Markdown, for a comment on a pull request or for a CI job's page."""

import re
from collections.abc import Iterator, Sequence

from .model import Report, changes, fails
from .rows import Row, legend, rows

_MAX_CHARACTERS = 60_000  # GitHub refuses a comment of over 65,536.
_MAX_DETAILED = 10  # failures, health checks, and changes of each kind


def render(report: Report, earlier: Report | None) -> str:
    found = rows(report, earlier)
    failed = sum(fails(row.test) for row in found)
    title = f"{failed:,} of {len(found):,} tests failed" if failed else "no failures"
    head = [f"## Memory: {title}", "", f"{report.tally().capitalize()}.", ""]
    details = [*_failures(found), *_health_checks(found), *_changes(report, earlier)]
    room = _MAX_CHARACTERS - sum(len(line) + 1 for line in (*head, *details))
    table = _table(found, earlier is not None, room) if found else []
    return "\n".join([*head, *table, *details]) + "\n"


def _table(found: Sequence[Row], has_a_baseline: bool, room: int) -> list[str]:
    """Returns as many rows as fit into `room` characters."""
    figures = ["Host", "CUDA", "Budget", "Peak", *(["Change"] if has_a_baseline else []), "Steps"]
    words = ["Trend", "A step is", *(["Baseline"] if has_a_baseline else [])]
    lines = [
        f"| {' | '.join(['Test', 'Verdict', *figures, *words])} |",
        f"|---|---|{'--:|' * len(figures)}{'---|' * len(words)}",
    ]
    room -= sum(len(line) + 1 for line in lines)
    for shown, row in enumerate(found):
        line = f"| {' | '.join(_cells(row, has_a_baseline))} |"
        room -= len(line) + 1
        if room < 0:
            lines += ["", f"{len(found) - shown:,} more tests are in the full report."]
            break
        lines.append(line)
    return [*lines, "", legend(found)]


def _cells(row: Row, has_a_baseline: bool) -> list[str]:
    verdict = f"**{row.verdict}**" if fails(row.test) else row.verdict
    if row.test.outcome == "xfailed":
        verdict += " (expected)"
    if row.test.simulated:
        verdict += f" (simulated {_cell(row.test.simulated)})"
    cells = [
        _cell(row.test.nodeid),
        verdict,
        *row.figures(has_a_baseline),
        row.trend,
        _cell(row.test.step_is),
    ]
    if has_a_baseline:
        cells.append(row.baseline if row.before else "new")
    return cells


def _failures(found: Sequence[Row]) -> Iterator[str]:
    for test in [row.test for row in found if fails(row.test)][:_MAX_DETAILED]:
        yield from ("", f"### {code(test.nodeid)}", "", _block(test.message[:3000]))


def _health_checks(found: Sequence[Row]) -> Iterator[str]:
    fired = [(row.test, check) for row in found for check in row.test.checks]
    if fired:
        yield from ("", "### Health checks", "")
    for test, check in fired[:_MAX_DETAILED]:
        yield f"- {code(test.nodeid)}: {code(f'{check.name}: {check.message}'[:600])}"


def _changes(report: Report, earlier: Report | None) -> Iterator[str]:
    for label, names in changes(report, earlier).items():
        if names:
            listed = ", ".join(map(code, names[:_MAX_DETAILED]))
            if len(names) > _MAX_DETAILED:
                listed += f" and {len(names) - _MAX_DETAILED:,} more"
            yield from ("", f"{label}: {listed}")


def _fence(content: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", content))])


def code(content: str) -> str:
    """Returns a code span, inside which nothing is markup, a link or a mention."""
    content = re.sub(r"[\r\n]+", " ", content)[:1000]
    fence = _fence(content, 1)
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{content}{padding}{fence}"


def _cell(content: str) -> str:
    return code(content).replace("|", "\\|") if content else "-"


def _block(content: str) -> str:
    fence = _fence(content, 3)
    return f"{fence}text\n{content}\n{fence}"
