"""Look at the user's objects without making any of them live longer.

A search may refer to them only between two steps, inside `undisturbed`. From one step to the next
it keeps ids, plain facts and routes.
"""

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..compat.torch_private import without_overrides
from ..support.unpatched import time

T = TypeVar("T")

# Longer than most walks take. A thread that waits for the interpreter gets it after this long.
_PAUSE_SECONDS = 1.0
_caches: list[Any] = []


def per_type(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Caches a function of a class until `forget_types`, since a job may drop its classes."""
    _caches.append(cached := functools.cache(function))
    return cached


def forget_types() -> None:
    for cache in _caches:
        cache.cache_clear()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Holds off the collector and the other threads, for a walk over the user's objects.

    What another thread dropped meanwhile would live on through the walk. And the walk's own
    allocations would set off collections, which move the job's young objects to a generation
    that is seldom collected.
    """
    with contextlib.ExitStack() as stack:
        if threading.active_count() > 1:
            usual = sys.getswitchinterval()
            stack.callback(time.sleep, 0)  # so that no thread waits out the long interval
            stack.callback(sys.setswitchinterval, usual + 1e-9)  # Python rounds it down
            sys.setswitchinterval(max(usual, _PAUSE_SECONDS))
            time.sleep(min(2 * usual, _PAUSE_SECONDS))  # a thread that waits already has its turn
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(forget_types)
        stack.enter_context(without_overrides())
        yield
