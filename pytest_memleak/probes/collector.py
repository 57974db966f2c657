"""Controls Python's garbage collector, so that garbage is not measured as growth.

Freezing the objects that exist cuts a collection from 0.1 s to microseconds.
"""

import enum
import gc
import itertools
import operator
from typing import Any

from ..compat.torch_private import never_compile
from ..support.debug import suppressed

# Python 3.12 starts with a few hundred objects frozen; a user's freeze takes in far more.
_FROZEN_BY_PYTHON = 2000
_OLDEST_GENERATION = 2


class _Collection(enum.Enum):
    """Which collection is running, as far as that matters to the freeze."""

    NONE = enum.auto()
    OURS = enum.auto()
    THE_JOBS = enum.auto()  # its own call of `gc.collect()`, for which everything is thawed


_running = _Collection.NONE


def collector_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


def may_freeze() -> bool:
    """Whether the user has frozen nothing. We could undo our freeze only together with theirs."""
    return gc.get_freeze_count() < _FROZEN_BY_PYTHON


def collect() -> None:
    """Collects the garbage that is not frozen."""
    global _running
    _running = _Collection.OURS
    try:
        gc.collect()
    finally:
        _running = _Collection.NONE


def freeze() -> None:
    """Freezes all that exists, until `thaw`.

    A frozen cycle that has died would stay. So when the job itself calls `gc.collect()`, everything
    is thawed for that call, which then frees what it would have freed without us.
    """
    gc.freeze()
    if _on_collection not in gc.callbacks:
        never_compile(_on_collection)
        gc.callbacks.append(_on_collection)


def thaw() -> None:
    stay_frozen()
    gc.unfreeze()


def stay_frozen() -> None:
    """Stops thawing for the job, once none of its code will run. A frozen process ends sooner."""
    if _on_collection in gc.callbacks:
        gc.callbacks.remove(_on_collection)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    """Thaws everything for a full collection that the job has asked for, and freezes it after."""
    global _running
    if phase == "stop":
        if _running is _Collection.THE_JOBS:
            _running = _Collection.NONE
            gc.freeze()
    elif info["generation"] == _OLDEST_GENERATION and _running is not _Collection.OURS:
        is_automatic = collector_on() and gc.get_count()[0] > gc.get_threshold()[0]
        if not is_automatic:
            _running = _Collection.THE_JOBS
            gc.unfreeze()


def objects_but_tuples(*generation: int) -> list[Any]:
    """Returns what `gc.get_objects` does, without the tuples.

    Another thread may be building a tuple, and fails if that has gained a reference. So the list
    is fetched, filtered and emptied by lazy iterators, which one call of `list` then drives. That
    runs no bytecode, so no other thread runs meanwhile.
    """
    everything: list[Any] = []
    fill = map(everything.extend, itertools.starmap(gc.get_objects, [generation]))
    is_wanted = map(operator.is_not, map(type, everything), itertools.repeat(tuple))
    wanted = itertools.compress(everything, is_wanted)
    empty = itertools.starmap(everything.clear, [()])
    found = list(itertools.chain(filter(None, fill), wanted, filter(None, empty)))
    # It may hold itself, and would then keep everything until the next collection.
    with suppressed(ValueError):
        del found[operator.indexOf(map(operator.is_, found, itertools.repeat(found)), True)]
    return found
