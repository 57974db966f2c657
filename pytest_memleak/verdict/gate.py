"""Fail a result for the health checks that `fail_on` names."""

from dataclasses import replace

from ..result import Result


def gated(result: Result) -> Result:
    """Last of all, as a comparison with a baseline adds checks too."""
    named = result.settings.get("fail_on")
    named = named if isinstance(named, list) else []
    failing = [check for check in result.checks if check.name in named or "all" in named]
    if not (failing and result.passed):
        return result
    lines = [f"  [{check.name}] {check.message}" for check in failing]
    head = "A health check fired that `fail_on` names."
    message, outcome = "\n".join([head, *lines]), result.outcome and "failed"
    return replace(result, verdict="unhealthy", message=message, outcome=outcome)
