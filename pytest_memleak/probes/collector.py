"""Python's collector. Freezing what exists cuts a collection from 0.1 s to microseconds."""

import gc
import itertools
import operator
from typing import Any

from ..compat.torch_private import never_compile
from ..support.debug import suppressed

# Python 3.12 starts with a few hundred objects frozen; a user's freeze takes in far more.
_FROZEN_BY_PYTHON = 2000
_OLDEST = 2  # generation
_state: set[str] = set()  # "collecting" for us, or "thawed" for a collection of the job


def collector_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


def may_freeze() -> bool:
    """A freeze can only be undone as a whole, so the user's own is left alone."""
    return gc.get_freeze_count() < _FROZEN_BY_PYTHON


def collect() -> None:
    """Collects the garbage that is not frozen."""
    _state.add("collecting")
    try:
        gc.collect()
    finally:
        _state.discard("collecting")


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
    """For when no more code of the job will run, since a process ends sooner frozen."""
    with suppressed(ValueError):
        gc.callbacks.remove(_on_collection)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop":
        if "thawed" in _state:
            _state.discard("thawed")
            gc.freeze()
    elif info["generation"] == _OLDEST and "collecting" not in _state:
        automatic = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0] > 0
        if not automatic:
            _state.add("thawed")
            gc.unfreeze()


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
    with suppressed(ValueError):
        del found[operator.indexOf(map(operator.is_, found, itertools.repeat(found)), True)]
    return found
