"""Fails a result for the health checks that `fail_on` names."""

from ..result import Result
from ..support import text


def gated(result: Result) -> Result:
    """Makes a pass `unhealthy` if a check fired that `fail_on` names.

    Call it last, since a comparison with a baseline adds checks too.
    """
    named = result.settings.get("fail_on")
    if not result.passed or not isinstance(named, list):
        return result
    failing = [check for check in result.checks if check.name in named or "all" in named]
    if not failing:
        return result
    headline = f"A health check fired that `fail_on` names.{text.simulated(result.simulated)}"
    lines = [headline, *(f"  {check}" for check in failing)]
    return result.failed_as("unhealthy", "\n".join(lines))
