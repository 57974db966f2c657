"""--memleak-all: a test first runs as it always did. If it passes, it is then measured.

So whatever goes wrong while it is repeated is known to be the repetition's doing.
"""

from collections.abc import Callable
from dataclasses import replace

import pytest

from ..compat import pytest_private
from ..result import Result
from ..support import text
from . import options, records


def run(
    item: pytest.Item,
    nextitem: pytest.Item | None,
    measure: Callable[[], list[pytest.TestReport]],
) -> bool | None:
    """None leaves the test to other plugins."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = pytest_private.run_unreported(item, nextitem)
    flaky = "flaky" in item.keywords or vars(item.config.option).get("reruns")
    if flaky and any(report.failed for report in reports):
        return None
    if all(report.passed and not hasattr(report, "wasxfail") for report in reports):
        item.stash[options.UNMARKED] = True
        try:
            _take_verdict(reports[1], measure())
        finally:
            del item.stash[options.UNMARKED]
        reports[2].user_properties = reports[1].user_properties  # where JUnit reads them
    else:
        for report in reports:
            records.attach(report, _not_measured(item.nodeid, "it did not pass"), item.nodeid)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _take_verdict(call: pytest.TestReport, measured: list[pytest.TestReport]) -> None:
    """An error in any phase counts, as when a fixture checks afterwards how often it was used."""
    entries = [(report, result) for report in measured if (result := records.attached(report))]
    report, result = next((entry for entry in entries if not entry[1].passed), entries[0])
    if result.verdict in ("error", "skipped"):
        why = text.printable(result.message.partition("\n")[0])
        _, slow, pace = why.partition("it is too slow")
        result = _not_measured(call.nodeid, slow + pace or f"it cannot be repeated: {why}")
    else:
        call.user_properties += (p for p in report.user_properties if p[0].startswith("memleak_"))
        if not result.passed:
            call.outcome, call.longrepr = "failed", report.longrepr
    records.attach(call, replace(result, nodeid=call.nodeid), call.nodeid)


def _not_measured(nodeid: str, why: str) -> Result:
    return Result(nodeid, "skipped", message=f"Not measured, as {why}")
