"""Writes the step summary of GitHub Actions, and an annotation on the line of each leak."""

import os
from collections.abc import Iterator
from pathlib import Path

from . import markdown
from .model import Report, fails

_MAX_ANNOTATIONS = 10  # GitHub drops the rest.


def write_summary(report: Report, earlier: Report | None) -> list[str]:
    """Returns a warning if it cannot, as in a container that has the variable without the file."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if path and report.tests:
        try:
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write("\n" + markdown.render(report, earlier))
        except OSError as error:
            return [f"Warning: cannot write the step summary {path}: {error.strerror}"]
    return []


def commands(report: Report, root: Path) -> Iterator[str]:
    """Yields the workflow commands that annotate the failures, if this is GitHub Actions."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root)
    for test in [test for test in report.worst_first() if fails(test)][:_MAX_ANNOTATIONS]:
        finding = next((finding for finding in test.findings if finding.file), None)
        name = finding.file if finding and finding.file else test.nodeid.partition("::")[0]
        file = (root if test.root is None else workspace / test.root) / name
        shown = file.relative_to(workspace) if file.is_relative_to(workspace) else file
        properties = {
            "file": shown.as_posix(),
            "line": finding and finding.line,
            "title": f"{test.verdict}: {test.nodeid}",
        }
        listed = ",".join(f"{k}={_property(str(v))}" for k, v in properties.items() if v)
        yield f"::error {listed}::{_data(test.message[:3000])}"


def _data(value: str) -> str:
    return value.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(value: str) -> str:
    return _data(value).replace(":", "%3A").replace(",", "%2C")
