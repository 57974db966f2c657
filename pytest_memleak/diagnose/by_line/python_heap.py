"""Finds the lines whose Python objects stay alive, with tracemalloc.

tracemalloc is turned on only while that is safe, and unseen by the job. Stopping it while another
thread allocates without the interpreter lock crashes many releases of Python
(python/cpython#128679). And a job that uses tracemalloc itself must find it off.
"""

import collections
import contextlib
import functools
import threading
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...tracing import ownership
from ...tracing.ownership import Place
from ...tracing.threads import other_threads_run_python
from ..causes import Cause
from ..diagnosis import MIN_COUNTED_SHARE, CannotTell, Diagnosis, FurtherSteps
from . import allocation_hooks

_FRAMES = 32  # of each allocation's stack, which is enough to get from a library to the user's line
_SETTLING_STEPS = 4  # In these, objects that each step replaces become known to tracemalloc.
_MIN_STEPS = 32
_MAX_CAUSES = 3

_is_tracing, _start, _stop = tracemalloc.is_tracing, tracemalloc.start, tracemalloc.stop
# Our trace ends before the job calls any of these.
_ENDS_OUR_TRACE = (
    (threading.Thread, "start"),
    *((tracemalloc, name) for name in ("start", "stop", "is_tracing")),
)


@dataclass(frozen=True, kw_only=True)
class PythonAllocation(Cause):
    """Python objects that stay alive, though no owner of them was found."""

    kind = "python-allocation"

    may_be_garbage: bool = False  # The collector is off, and we were not allowed to run it.

    def description(self) -> str:
        return (
            f"Python objects allocated here stay alive, {self.per_step}, though nothing was found "
            "to keep them"
        )

    def advice(self) -> str:
        if self.may_be_garbage:
            return (
                "The garbage collector is off, so they may be in a reference cycle. See whether "
                "calling gc.collect() every so many steps frees them."
            )
        return "Look at what they are passed to: an extension may be missing a Py_DECREF."

    def kept_by_a_library(self) -> str:
        return "Python objects that the call makes"


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines at which Python's and numpy's allocators hand out what they never get back."""
    budget, gap = diagnosis.budget, diagnosis.gap
    with traced(_FRAMES) as is_traced:
        if is_traced():
            yield from budget.advance(budget.fitting(_SETTLING_STEPS, 8))
        before = _bytes_by_line(is_traced)
        steps = budget.fitting(max(gap, _MIN_STEPS), 3)
        yield from budget.advance(steps)
        grown = _bytes_by_line(is_traced) - before
    may_be_garbage = diagnosis.garbage_piles_up
    for place, size in grown.most_common(_MAX_CAUSES):
        if diagnosis.leak.may_include(size / steps, MIN_COUNTED_SHARE):
            cause = PythonAllocation(place=place, rate=size / steps, may_be_garbage=may_be_garbage)
            diagnosis.add(cause, diagnosis.gauge_if_its_maker_keeps_it(place, size / steps))


@contextlib.contextmanager
def traced(frames: int) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether allocations have been traced since the block began."""
    if _is_tracing():  # by the job
        yield _is_tracing
        return
    if other_threads_run_python():
        yield lambda: False
        return
    ended = threading.Event()

    with contextlib.ExitStack() as ending:

        def after_our_trace(function: Any) -> Any:
            @functools.wraps(function)
            def call(*arguments: Any, **keywords: Any) -> Any:
                ending.close()
                return function(*arguments, **keywords)

            return call

        for owner, name in _ENDS_OUR_TRACE:
            ending.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, after_our_trace(original))
        ending.callback(ended.set)
        ending.enter_context(allocation_hooks.in_place())
        ending.callback(_stop)
        _start(frames)
        yield lambda: not ended.is_set() and _is_tracing()


def _bytes_by_line(is_traced: Callable[[], bool]) -> collections.Counter[Place]:
    """Returns the live bytes that each of the user's lines has allocated, without our own."""
    if not is_traced():
        raise CannotTell("the job has other threads, or uses tracemalloc itself")
    sizes: collections.Counter[Place] = collections.Counter()
    for statistic in _snapshot().statistics("traceback"):
        for frame in reversed(statistic.traceback):
            if ownership.is_our_file(frame.filename):
                break
            if ownership.is_user_file(frame.filename):
                sizes[frame.filename, frame.lineno] += statistic.size
                break
    return sizes


def _snapshot() -> tracemalloc.Snapshot:
    """Takes a snapshot. That calls `is_tracing`, which must not count as a call of the job's."""
    patched, tracemalloc.is_tracing = tracemalloc.is_tracing, _is_tracing
    try:
        return tracemalloc.take_snapshot()
    finally:
        tracemalloc.is_tracing = patched
