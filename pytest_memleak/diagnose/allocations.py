"""Turn tracemalloc on only while that is safe, and unseen by the job.

Stopping tracemalloc while another thread allocates without the interpreter lock crashes many
releases of Python (python/cpython#128679). And a job that uses tracemalloc itself must find it off.
"""

import contextlib
import functools
import threading
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

from ..tracing.threads import has_other_threads

_is_tracing, _start, _stop = tracemalloc.is_tracing, tracemalloc.start, tracemalloc.stop
_ENDS_OURS = (
    (threading.Thread, "start"),
    *((tracemalloc, name) for name in ("start", "stop", "is_tracing")),
)


def snapshot() -> tracemalloc.Snapshot:
    """`take_snapshot` asks `is_tracing`, which would be taken for a question of the job's."""
    patched, tracemalloc.is_tracing = tracemalloc.is_tracing, _is_tracing
    try:
        return tracemalloc.take_snapshot()
    finally:
        tracemalloc.is_tracing = patched


@contextlib.contextmanager
def traced(frames: int) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether allocations have been traced since the block began."""
    if _is_tracing():  # by the job
        yield _is_tracing
        return
    if has_other_threads():
        yield lambda: False
        return
    ours = [True]

    with contextlib.ExitStack() as ending:

        def after_ours(function: Any) -> Any:
            @functools.wraps(function)
            def call(*arguments: Any, **keywords: Any) -> Any:
                ending.close()
                return function(*arguments, **keywords)

            return call

        for owner, name in _ENDS_OURS:
            ending.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, after_ours(original))
        ending.callback(ours.clear)
        ending.callback(_stop)
        _start(frames)
        yield lambda: bool(ours) and _is_tracing()
