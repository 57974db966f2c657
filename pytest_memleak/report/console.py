"""Renders a report as a command prints it: the table, then each failure and warning."""

import shutil
from pathlib import Path

from . import github, table
from .model import Report, fails


def render(report: Report, earlier: Report | None, encoding: str | None) -> list[str]:
    lines = table.render(report, earlier, shutil.get_terminal_size().columns, encoding)
    for test in report.worst_first():
        remarks = [test.message] if fails(test) else []
        remarks += map(str, test.checks)
        if remarks:
            lines += ["", *quoted("\n".join([test.nodeid, *remarks]))]
    return [*lines, *github.commands(report, Path.cwd())]


def quoted(message: str) -> list[str]:
    """Puts a bar before each line, which keeps a CI runner from reading it as a command."""
    return [f"| {line}" for line in message.splitlines()]
