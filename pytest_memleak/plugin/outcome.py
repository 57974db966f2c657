"""Decide a test's outcome from its verdict.

The fixture fails a test as soon as it can, but an `except`, a thread or a subtest may swallow that.
"""

from __future__ import annotations

from dataclasses import replace

import pytest

from ..result import Result
from ..support import text
from . import records

UNUSED = (
    "the memleak fixture was never used, so nothing was measured; call memleak(step), "
    "memleak.forward, .train, .steps or .watch"
)
_EARLIER: pytest.StashKey[Result] = pytest.StashKey()


def enforce(
    call: pytest.CallInfo[None], result: Result | None, refusal: str | None, subtests: list[str]
) -> None:
    """Give a body that returned the failure that it is due, before xfail and others look."""
    why = refusal
    if result is None or not result.passed:
        why = (result and result.message) or UNUSED
    elif subtests:
        why = f"contains {text.plural(len(subtests), 'failed subtest')}: {subtests[0]}"
    if why and call.excinfo is None:
        call.excinfo = pytest.CallInfo.from_call(lambda: records.fail(why), "call").excinfo


def remember(item: pytest.Item, result: Result | None) -> None:
    if result and result.verdict not in ("pass", "error"):
        item.stash.setdefault(_EARLIER, result)


def standing(item: pytest.Item) -> Result | None:
    """An earlier attempt's failure in this process, which another attempt here cannot clear."""
    earlier = item.stash.get(_EARLIER, None)
    why = "Not measured again: in the same process, the first attempt has filled every cache."
    return earlier and replace(earlier, message=f"{earlier.message}\n\n  {why}")
