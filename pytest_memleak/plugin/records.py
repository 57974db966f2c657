"""Carry results on pytest's reports, as plain data that crosses any process boundary."""

import sys
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from ..result import Result
from ..support import text
from ..support.codec import decode, encode
from ..support.unpatched import json

_ATTRIBUTE = "memleak"


def fail(message: str) -> NoReturn:
    """Fail with just this text. This frame is not hidden, or pytest would add that all are."""
    encoding = getattr(sys.__stdout__, "encoding", None)
    raise pytest.fail.Exception(text.encodable(message, encoding), pytrace=False) from None


def attach(report: pytest.TestReport, result: Result | None, nodeid: str) -> None:
    """Put the test's entry on each report that decides it."""
    if report.passed and report.when != "call":
        return
    expected = hasattr(report, "wasxfail") and report.skipped
    outcome = "xfailed" if expected else report.outcome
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


def summary_line(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr or "")[:2000]


def pack(config: pytest.Config, report: pytest.TestReport) -> Any:
    """Without its captured output, which can be far too large to copy about."""
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return json.loads(json.dumps(data | {"sections": []}, default=str, skipkeys=True))


def unpack(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    """JSON has no tuples, and pytest insists on some."""
    data["location"] = tuple(data["location"])
    if isinstance(data["longrepr"], list):
        data["longrepr"] = tuple(data["longrepr"])
    data["user_properties"] = [tuple(pair) for pair in data["user_properties"]]
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    return report
