"""Weighs the garbage in reference cycles, without collecting it.

A watched job must run its finalizers when it would have alone. So this repeats the collector's own
reasoning: an object that has more references than the other objects account for is in use, and so
is all that it leads to.
"""

import gc
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compat.torch_private import owners_of_storage
from ...probes.collector import objects_but_tuples
from .. import objects
from ..tensors import WeigherWithGradients, storage_of

_OUR_REFERENCES = 2  # that of our list, and the argument of getrefcount
_SLICE = 20_000  # objects whose references are listed at a time, to keep our own memory small


class Garbage(NamedTuple):
    """What a full collection would free."""

    bytes: float = 0
    share: float = 0  # of the objects that the collector tracks


def weigh(device: str) -> Garbage:
    """Call it inside `objects.undisturbed`. It takes about a second for a million objects."""
    tracked = _tracked_objects()
    try:
        return _weigh(tracked, device)
    finally:
        tracked.clear()  # It may lead back to itself, and would keep all that it lists alive.


def _weigh(tracked: list[Any], device: str) -> Garbage:
    ids = _ids(tracked)
    order = np.argsort(ids)
    index = _Index(ids[order], order)
    outside = np.fromiter(map(sys.getrefcount, tracked), np.int64) - _OUR_REFERENCES
    for start in range(0, len(tracked), _SLICE):
        referred = index.of(gc.get_referents(*tracked[start : start + _SLICE]))
        outside -= np.bincount(referred, minlength=len(tracked))
    in_use = outside > 0
    pending = np.flatnonzero(in_use)
    while len(pending):
        reached = index.of(gc.get_referents(*map(tracked.__getitem__, pending[:_SLICE].tolist())))
        reached = np.unique(reached[~in_use[reached]])
        in_use[reached] = True
        pending = np.concatenate([pending[_SLICE:], reached])
    garbage = [tracked[at] for at in np.flatnonzero(~in_use).tolist()]
    return Garbage(_bytes(garbage, index, device), len(garbage) / max(len(tracked), 1))


class _Index(NamedTuple):
    """Finds objects in the list of the tracked ones."""

    sorted_ids: NDArray[np.uint64]
    places: NDArray[np.intp]

    def contains(self, ids: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        at = np.minimum(np.searchsorted(self.sorted_ids, ids), len(self.sorted_ids) - 1)
        return self.sorted_ids[at] == ids, at

    def of(self, values: Sequence[Any]) -> NDArray[np.intp]:
        """Returns the places of those values that are in the list."""
        is_there, at = self.contains(_ids(values))
        return self.places[at[is_there]]


def _ids(values: Sequence[Any]) -> NDArray[np.uint64]:
    return np.fromiter(map(id, values), np.uint64, len(values))


def _tracked_objects() -> list[Any]:
    """Takes only the tuples that other objects refer to, since a thread may be building others."""
    tracked, tuples = objects_but_tuples(), dict[int, Any]()
    latest = tracked
    while latest:
        found = {}
        for start in range(0, len(latest), _SLICE):
            parts = gc.get_referents(*latest[start : start + _SLICE])
            for part in itertools.compress(parts, (type(part) is tuple for part in parts)):
                if gc.is_tracked(part) and id(part) not in tuples:
                    found[id(part)] = tuples[id(part)] = part
        latest = list(found.values())
    return [*tracked, *tuples.values()]


def _bytes(garbage: list[Any], index: _Index, device: str) -> float:
    weigher = WeigherWithGradients(device, max_nodes=0)
    everything = [*garbage, *_untracked_parts(garbage, index)]
    tensors = list(filter(objects.is_tensor, everything))
    storages = [storage.data_ptr() if (storage := storage_of(t)) else 0 for t in tensors]
    addresses, counts = np.unique(np.array(storages, np.uint64), return_counts=True)
    owners_here = dict(zip(addresses.tolist(), counts.tolist(), strict=True))
    total = weigher.on_host(sum(map(objects.size_of, everything)))
    for tensor, address in zip(tensors, storages, strict=True):
        if address and owners_of_storage(tensor) <= owners_here[address]:
            total += weigher.tensor(tensor)
    return total


def _untracked_parts(garbage: list[Any], index: _Index) -> list[Any]:
    """Returns the bytes, arrays and the like that only the garbage refers to."""
    found, latest = [], garbage
    while latest:
        parts = gc.get_referents(*latest)
        ids, first, counts = np.unique(_ids(parts), return_index=True, return_counts=True)
        # Each reference from the garbage stands in `parts` a second time.
        references = np.fromiter(map(sys.getrefcount, parts), np.int64, len(parts))[first] - 1
        is_only_theirs = ~index.contains(ids)[0] & (references <= 2 * counts)
        latest = [parts[at] for at in first[is_only_theirs].tolist()]
        found += latest
        del parts
    return found
