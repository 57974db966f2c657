"""Refuses a step that returns its work undone, such as a generator or a coroutine."""

import contextlib
import gc
import inspect
import types
from collections.abc import Coroutine, Iterator
from typing import Any, NamedTuple

from ..support.errors import MemleakError
from ..support.unpatched import os

_DEPTH = 2  # of the containers and wrappers that are searched
_MOST_ITEMS = 8  # A longer tuple or list is data, and is not searched at every step.


class _Unrun(NamedTuple):
    what: str
    how_to_run: str


def refuse_unrun(returned: object) -> None:
    """Raises MemleakError if what a step has returned is, or holds, work that has not begun."""
    if returned is None or type(returned).__name__ == "Tensor":
        return
    for value in _with_parts(returned, _DEPTH):
        if unrun := _as_unrun(value):
            if type(value) is types.CoroutineType:
                value.close()  # Otherwise Python would warn of it too.
            raise MemleakError(
                f"the step returned {unrun.what} that was never run, so none of its work would be "
                f"measured; run it inside the step, as with {unrun.how_to_run}"
            )


def _with_parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    is_short = type(value) in (tuple, list, dict) and len(value) <= _MOST_ITEMS
    is_a_wrapper = type(value) in (enumerate, zip) or type(value).__module__ == "itertools"
    if depth and (is_short or is_a_wrapper):
        for part in gc.get_referents(value):
            yield from _with_parts(part, depth - 1)


def _as_unrun(value: Any) -> _Unrun | None:
    kind = type(value)
    if kind is types.GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
        return _Unrun("a generator", "list(...)")
    if kind in (map, filter):
        return _Unrun(f"a {kind.__name__} object", "list(...)")
    if issubclass(kind, Coroutine) and (
        kind is not types.CoroutineType or inspect.getcoroutinestate(value) == inspect.CORO_CREATED
    ):
        how_to_run = "asyncio.run(...)"
        if "PYTEST_CURRENT_TEST" in os.environ:
            how_to_run += ", or loop with `async for _ in memleak.steps()`"
        return _Unrun("a coroutine", how_to_run)
    if kind is types.AsyncGeneratorType and value.ag_frame is not None:
        return _Unrun("an async generator", "`async for`")
    if issubclass(kind, contextlib.ContextDecorator) and _as_unrun(vars(value).get("gen")):
        return _Unrun("a context manager", "`with`")
    return None
