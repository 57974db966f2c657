"""Under --memleak-all, runs a test as usual first, and measures it only if it has passed.

Whatever goes wrong while the test is repeated is then known to come from the repetition.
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
    """Runs and reports a test. It returns None to leave one that is to be rerun to its plugin."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = pytest_private.run_unreported(item, nextitem)
    may_be_rerun = "flaky" in item.keywords or vars(item.config.option).get("reruns")
    if may_be_rerun and any(report.failed for report in reports):
        return None
    if all(report.passed and not hasattr(report, "wasxfail") for report in reports):
        _, call, teardown = reports
        item.stash[options.UNMARKED] = True
        try:
            _take_the_verdict(call, measure())
        finally:
            del item.stash[options.UNMARKED]
        teardown.user_properties = call.user_properties  # JUnit's plugin reads them there.
    else:
        for report in reports:
            records.attach(report, not_measured(item.nodeid, "it did not pass"), item.nodeid)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def not_measured(nodeid: str, why: str) -> Result:
    return Result(nodeid, "skipped", message=f"Not measured, as {why}")


def _take_the_verdict(call: pytest.TestReport, measured: list[pytest.TestReport]) -> None:
    """Puts the result of the `measured` run on the report of the usual one.

    An error in any phase counts, as when a fixture checks afterwards how often it was used.
    """
    results = [(report, result) for report in measured if (result := records.attached(report))]
    report, result = next((pair for pair in results if not pair[1].passed), results[0])
    if result.verdict == "error" or report.skipped:
        why = text.printable(result.message.partition("\n")[0])
        result = not_measured(call.nodeid, f"it cannot be repeated: {why}")
    elif result.verdict != "skipped":
        call.user_properties += (p for p in report.user_properties if p[0].startswith("memleak_"))
        if not result.passed:
            call.outcome, call.longrepr = "failed", report.longrepr
    records.attach(call, replace(result, nodeid=call.nodeid), call.nodeid)
