"""Attaches results to pytest's reports, as plain data that can cross to another process."""

import sys
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from ..result import Result
from ..support import text
from ..support.codec import decode, encode
from ..support.unpatched import json

_ATTRIBUTE = "memleak"
_MAX_SUMMARY_CHARACTERS = 2000


def fail(message: str) -> NoReturn:
    """Fails the test with this text and no traceback.

    This frame is not hidden, since pytest adds a remark if all frames are.
    """
    encoding = getattr(sys.__stdout__, "encoding", None)
    raise pytest.fail.Exception(text.encodable(message, encoding), pytrace=False) from None


def fail_afterwards(call: pytest.CallInfo[None], message: str) -> None:
    """Makes a phase that has returned count as failed. One that has raised keeps its error."""
    if call.excinfo is None:
        call.excinfo = pytest.CallInfo.from_call(lambda: fail(message), "call").excinfo


def attach(report: pytest.TestReport, result: Result | None, nodeid: str) -> None:
    """Attaches the test's result to a report, if that decides the test's outcome.

    The verdict is made to fit: a test that skips is "skipped", and one that fails for a reason of
    its own is an "error", even if its measurement passed.
    """
    if report.passed and report.when != "call":
        return
    is_expected_failure = hasattr(report, "wasxfail") and report.skipped
    outcome = "xfailed" if is_expected_failure else report.outcome
    result = result or Result(nodeid, "error")
    if outcome == "skipped":
        result = replace(result, verdict="skipped", message=summary_line(report))
    elif not report.passed and (result.passed or not result.message):
        result = replace(result, verdict="error", message=summary_line(report))
    setattr(report, _ATTRIBUTE, json.dumps(encode(replace(result, outcome=outcome))))


def attached(report: pytest.TestReport) -> Result | None:
    entry = getattr(report, _ATTRIBUTE, None)
    return None if entry is None else decode(Result, json.loads(entry))


def is_subtest(report: pytest.TestReport) -> bool:
    return hasattr(report, "context")


def asks_for_a_rerun(report: pytest.TestReport) -> bool:
    """Returns True if pytest-rerunfailures has marked a failure to be tried again."""
    return str(report.outcome) == "rerun"


def summary_line(report: pytest.TestReport) -> str:
    """Returns the reason for a skip, or the message of the exception that failed the test."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr or "")[:_MAX_SUMMARY_CHARACTERS]


def pack(config: pytest.Config, report: pytest.TestReport) -> Any:
    """Returns a report as JSON values, without its captured output, which can be very large."""
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return json.loads(json.dumps(data | {"sections": []}, default=str, skipkeys=True))


def unpack(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    """Rebuilds a report from `pack`. JSON has turned tuples into lists, and pytest needs some."""
    data["location"] = tuple(data["location"])
    if isinstance(data["longrepr"], list):
        data["longrepr"] = tuple(data["longrepr"])
    data["user_properties"] = [tuple(pair) for pair in data["user_properties"]]
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    return report
