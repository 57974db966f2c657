"""Refuse steps that would do their work only after the measurement, or never."""

import contextlib
import dis
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any

from ..compat.trace_hook import set_profile
from ..support.errors import MemleakError
from ..support.unpatched import os

_LOOPS = ("FOR_ITER", "SEND", "YIELD_FROM", "YIELD_VALUE")
_MOVES_A_VALUE = ("STORE_FAST", "LOAD_FAST", "UNPACK_SEQUENCE", "BUILD_TUPLE")
_DEPTH = 2
_FEW = 8  # a longer tuple or list is data, and is not searched at every step


def as_step(step: object) -> Callable[[], object]:
    if not callable(step):
        raise MemleakError(
            f"the step must be a function, not {type(step).__name__}: pass `step`, not `step()`"
        )
    return step


def refuse_unrun(returned: object) -> None:
    """For what a step returns."""
    if returned is None or type(returned).__name__ == "Tensor":
        return
    for value in _with_parts(returned, _DEPTH):
        if unrun := _unrun(value):
            if type(value) is types.CoroutineType:
                value.close()  # or Python would warn of it too
            raise MemleakError(
                f"the step returned {unrun[0]} that was never run, so none of its work would be "
                f"measured; run it inside the step, as with {unrun[1]}"
            )


def _with_parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    few = type(value) in (tuple, list, dict) and len(value) <= _FEW
    wraps = type(value) in (enumerate, zip) or type(value).__module__ == "itertools"
    for part in gc.get_referents(value) if depth and (few or wraps) else ():
        yield from _with_parts(part, depth - 1)


def _unrun(value: Any) -> tuple[str, str] | None:
    """What it is, and how to run it."""
    kind = type(value)
    if kind is types.GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
        return "a generator", "list(...)"
    if kind in (map, filter):
        return f"a {kind.__name__} object", "list(...)"
    if issubclass(kind, Coroutine) and (
        kind is not types.CoroutineType or inspect.getcoroutinestate(value) == inspect.CORO_CREATED
    ):
        in_a_test = "PYTEST_CURRENT_TEST" in os.environ
        return (
            "a coroutine",
            "asyncio.run(...)" + ", or loop with `async for _ in memleak.steps()`" * in_a_test,
        )
    if kind is types.AsyncGeneratorType and value.ag_frame is not None:
        return "an async generator", "`async for`"
    if issubclass(kind, contextlib.ContextDecorator) and _unrun(vars(value).get("gen")):
        return "a context manager", "`with`"
    return None


class Steps:
    """The numbers of a run's steps, for `for` and for `async for`."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = _refusing_to_be_drained(numbers)
        self.close = self._numbers.close

    def __iter__(self) -> Iterator[int]:
        return self._numbers

    def __next__(self) -> int:
        __tracebackhide__ = True
        return next(self._numbers)

    def __aiter__(self) -> "Steps":
        return self

    async def __anext__(self) -> int:
        __tracebackhide__ = True
        for number in self._numbers:
            return number
        raise StopAsyncIteration


def _refusing_to_be_drained(steps: Iterator[int]) -> Generator[int, None, None]:
    """The same steps, unless they are merely being collected, as by `list()`."""
    __tracebackhide__ = True
    consumer = sys._getframe(1)
    consumer = consumer.f_back or consumer if consumer.f_globals is globals() else consumer
    ahead = (i.opname for i in dis.get_instructions(consumer.f_code) if i.offset > consumer.f_lasti)
    body = next(itertools.dropwhile(lambda name: name.startswith(_MOVES_A_VALUE), ahead), "")
    *_, at = (
        i.opname for i in dis.get_instructions(consumer.f_code) if i.offset <= consumer.f_lasti
    )
    del consumer, ahead
    if at in _LOOPS:
        drained = at == "FOR_ITER" and body in ("LIST_APPEND", "SET_ADD")
    elif sys.getprofile() is None:
        # A builtin asks for the steps. Whether it does any work shows in the calls between two.
        first = next(steps)
        events: list[str] = []
        set_profile(lambda frame, event, _: _note_call(frame, event, events))
        try:
            yield first
        finally:
            if not events:
                sys.setprofile(None)
        drained = not events
    else:
        drained = False
    if drained:
        raise MemleakError(
            "memleak.steps() was collected before any work was done, as by list(), so nothing "
            "would be measured; loop over it directly: `for i in memleak.steps(): ...`"
        )
    yield from steps


def _note_call(frame: types.FrameType, event: str, events: list[str]) -> None:
    ours = str(frame.f_globals.get("__name__")).startswith("pytest_memleak.")
    if event in ("call", "c_call", "c_return") and not ours:
        events.append(event)
        sys.setprofile(None)
