"""Python's collector. Freezing what exists cuts a collection from 0.1 s to microseconds."""

import contextlib
import gc
import itertools
import operator
from typing import Any

# Python 3.12 starts with a few hundred objects frozen; a user's freeze takes in far more.
_FROZEN_BY_PYTHON = 2000


def collector_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


def may_freeze() -> bool:
    """A freeze can only be undone as a whole, so the user's own is left alone."""
    return gc.get_freeze_count() < _FROZEN_BY_PYTHON


def objects_but_tuples(*generation: int) -> list[Any]:
    """Another thread may be building a tuple, and fails if that has gained a reference.

    So they are dropped in one compiled call, within which no other thread runs.
    """
    everything: list[Any] = []
    fill = map(everything.extend, itertools.starmap(gc.get_objects, [generation]))
    wanted = map(operator.is_not, map(type, everything), itertools.repeat(tuple))
    drop = itertools.starmap(everything.clear, [()])
    kept = itertools.compress(everything, wanted)
    found = list(itertools.chain(filter(None, fill), kept, filter(None, drop)))
    # It may hold itself, and would then keep everything until the next collection.
    with contextlib.suppress(ValueError):
        del found[operator.indexOf(map(operator.is_, found, itertools.repeat(found)), True)]
    return found
