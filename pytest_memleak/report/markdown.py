"""A summary for a pull request comment or a CI job's page."""

import re

from .model import Report, changes, fails
from .rows import rows

# GitHub refuses a comment of over 65,536 characters.
_MAX_CHARACTERS = 60_000
_DETAILED = 10


def render(report: Report, earlier: Report | None) -> str:
    found = rows(report, earlier)
    failed = [row.test for row in found if fails(row.test)]
    title = f"{len(failed):,} of {len(found):,} tests failed" if failed else "no failures"
    head = [f"## Memory: {title}", "", f"{report.tally().capitalize()}.", ""]
    tail = []
    for test in failed[:_DETAILED]:
        tail += ["", f"### {_code(test.nodeid)}", "", _block(test.message[:3000])]
    warned = [(row.test, check) for row in found for check in row.test.checks]
    if warned:
        tail += ["", "### Health checks", ""]
        tail += (
            f"- {_code(test.nodeid)}: {_code(f'{check.name}: {check.message}'[:600])}"
            for test, check in warned[:_DETAILED]
        )
    for label, names in changes(report, earlier).items():
        if names:
            more = f" and {len(names) - _DETAILED:,} more" * (len(names) > _DETAILED)
            tail += ["", f"{label}: {', '.join(map(_code, names[:_DETAILED]))}{more}"]

    table = []
    if found:
        table += [
            "| Test | Verdict | Host | CUDA | Budget | Peak | Steps | Trend | A step is |"
            + " Baseline |" * bool(earlier),
            "|---|---|--:|--:|--:|--:|--:|---|---|" + "---|" * bool(earlier),
        ]
    room = _MAX_CHARACTERS - sum(len(line) + 1 for line in (*head, *table, *tail))
    for shown, row in enumerate(found):
        verdict = f"**{row.verdict}**" if fails(row.test) else row.verdict
        verdict += " (expected)" * (row.test.outcome == "xfailed")
        cells = [_cell(row.test.nodeid), verdict, *row[3:], _cell(row.test.step_is)]
        cells += [row.was if row.before else "new"] * bool(earlier)
        line = f"| {' | '.join(cells)} |"
        room -= len(line) + 1
        if room < 0:
            table += ["", f"{len(found) - shown:,} more tests are in the full report."]
            break
        table.append(line)
    table += ["", "Rates in MB per 1,000 steps, peaks in MB."] * bool(found)
    return "\n".join([*head, *table, *tail]) + "\n"


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: str) -> str:
    """Inside a code span nothing is markup, a link or a mention."""
    content = re.sub(r"[\r\n]+", " ", content)[:1000]
    fence = _fence(content, 1)
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{content}{pad}{fence}"


def _cell(content: str) -> str:
    return _code(content).replace("|", "\\|") if content else "-"


def _block(content: str) -> str:
    fence = _fence(content, 3)
    return f"{fence}text\n{content}\n{fence}"
