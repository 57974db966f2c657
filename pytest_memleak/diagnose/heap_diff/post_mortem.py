"""Names the largest holders that grew, when there are no steps left to take.

The run froze the collector after its first steps, so whatever is not frozen was made since.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from ...probes.collector import objects_but_tuples
from ...tracing.ownership import is_user_module_name
from .. import objects, syntax_search
from ..diagnosis import MAX_SHARE, MIN_COUNTED_SHARE, Diagnosis, matches
from ..naming import Names
from ..objects import Edge, Part
from ..tensors import Weigher
from . import snapshot
from .holder import Gain, Holder, NewObjects
from .snapshot import LONG, SAMPLE, Pick, Rules

Ids = npt.NDArray[np.uint64]

_MAX_CAUSES = 3
_MAX_NODES = 300_000  # of a graph, which has had the whole run to grow
_MAX_INSTANCES = 1000


def ids_of_frozen_objects(thaw: Callable[[], None]) -> Ids:
    """Thaws the collector, and returns the ids of the objects that were frozen."""
    young = _tracked_ids()
    thaw()
    return np.setdiff1d(_tracked_ids(), young, assume_unique=True)


def find(diagnosis: Diagnosis, steps: int, old_ids: Ids | None) -> None:
    """Adds the holders whose young objects weigh about as much as has grown in `steps` steps.

    `old_ids` are given if the collector has been thawed already.
    """
    leak = diagnosis.leak
    if old_ids is None:
        old_ids = ids_of_frozen_objects(diagnosis.thaw)
    diagnosis.thaw()
    if leak.grown <= 0:
        return
    young = set(np.setdiff1d(_tracked_ids(), old_ids, assume_unique=True).tolist())
    rules = Rules(functools.partial(_pick, young), Weigher(leak.device, _MAX_NODES))
    taken = snapshot.take(diagnosis, [*snapshot.user_roots(diagnosis), *user_instances()], rules)
    old, names = set(taken.ids[1:]) - young, Names()
    young_tallies, holders = taken.tally(old, only=young), []
    for account, whole in taken.tally(old).items():
        tally = young_tallies.get(account) or whole
        share = tally.bytes / leak.grown
        if account.owner not in old or not MIN_COUNTED_SHARE <= share <= MAX_SHARE:
            continue
        branch = taken.branch_by_id[account.owner]
        path, _ = names.path(taken.way_back(branch, account.variable))
        holder = Holder.at(taken, branch, account.variable, path)
        example = taken.values[tally.heaviest.identity] if tally.heaviest else None
        new = NewObjects.of(example, holder.find())
        holder.gain = Gain(share * leak.rate, tally.nodes / steps, new)
        grew = matches(tally.bytes, leak.grown)
        if account in young_tallies:
            grew = grew or (holder.contents.items or 0) > 1 or tally.nodes > steps
        else:  # Plain values, such as floats and arrays, show no age. Only their weight can tell.
            grew = grew and account.variable is None and not objects.is_tensor(example)
        if grew:
            holders.append(holder)
    for holder in sorted(holders, key=lambda holder: -holder.gain.rate)[:_MAX_CAUSES]:
        holder.place = syntax_search.line_that_feeds(holder.location.path, holder.location.module)
        diagnosis.add(holder.cause())


def _tracked_ids() -> Ids:
    return np.fromiter(map(id, gc.get_objects()), np.uint64)


def _pick(young: set[int], container: Any, parent: Any, edge: Edge) -> Pick:
    """Picks all of a short container. Of a long one, the last items stand for all young ones."""
    length = objects.length(container)
    if length <= LONG:
        return Pick(length)
    new = len(young.intersection(map(id, objects.values(container)))) or length
    return Pick(last=min(SAMPLE, new), stands_for=max(new / SAMPLE, 1.0))


def user_instances() -> list[Part]:
    """Returns objects of the user's classes, such as a callback that only a framework refers to."""
    is_users: dict[type, bool] = {}
    found = []
    for value in objects_but_tuples():
        kind = type(value)
        if kind not in is_users:
            is_users[kind] = is_user_module_name(getattr(kind, "__module__", None))
        if is_users[kind]:
            found.append((Edge("name", kind.__name__), value))
    return found[:_MAX_INSTANCES]
