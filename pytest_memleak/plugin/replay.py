"""Make pytest's reports from what a test's ranks have posted."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..result import Result
from ..support.unpatched import time
from . import records
from .job import events, stored_output
from .supervisor import Ending, tail


def reports(
    item: pytest.Item, ending: Ending, folders: Sequence[Path], began: float
) -> list[pytest.TestReport]:
    failure, posted = ending.failure, []
    if not failure:
        posted = list(_posted(item, folders, ending.reporter))
        if not any(map(_decides, posted)):
            failure = (
                f"Rank {ending.reporter} ended without an outcome for the test, so nothing was "
                "measured. A plugin or a patch may have kept it from running or from reporting."
            )
    return list(_failure(item, failure, ending.steps, folders, began)) if failure else posted


def _decides(report: pytest.TestReport) -> bool:
    """Whether it says what became of the test. A pass must bring its measurement."""
    if records.is_subtest(report) or report.when == "teardown":
        return False
    return not report.passed or bool((result := records.attached(report)) and result.passed)


def _posted(item: pytest.Item, folders: Sequence[Path], first: int) -> Iterator[pytest.TestReport]:
    """One rank's reports, with the output of all."""
    read = functools.cache(stored_output)
    by_rank = [events(folder, "report") for folder in folders]
    for data, own in by_rank[first]:
        report = records.unpack(item.config, data | {"nodeid": item.nodeid})
        outputs = {first: own}
        if not records.is_subtest(report):
            outputs = {
                rank: output
                for rank, posts in enumerate(by_rank)
                for other, output in posts  # of which a phase's own comes last
                if other["when"] == report.when
            }
        report.sections = [
            (_titled(title, rank, folders), read(folders[rank], *extent))
            for rank, output in outputs.items()
            for title, *extent in output
        ]
        yield report


def _titled(title: str, rank: int, folders: Sequence[Path]) -> str:
    return title + f" (rank {rank})" * (len(folders) > 1)


def _failure(
    item: pytest.Item, message: str, steps: int, folders: Sequence[Path], began: float
) -> Iterator[pytest.TestReport]:
    """Reports for a test whose ranks could give none."""
    sections = [
        (_titled(f"Captured {name} call", rank, folders), output)
        for rank, folder in enumerate(folders)
        for name in ("stdout", "stderr")
        if (output := tail(folder / f"captured-{name}", 100_000))
    ]
    keywords: Any = dict.fromkeys(item.keywords, 1)
    for when in ("setup", "call", "teardown"):
        report = pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, when)
        if when == "call":
            report.outcome, report.longrepr, report.sections = "failed", message, sections
            report.start, report.stop = began, time.time()
            report.duration = report.stop - began
            result = Result(item.nodeid, "error", steps=steps, message=message)
            records.attach(report, result, item.nodeid)
        yield report
