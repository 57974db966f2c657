"""Name the largest holders that grew when there are no steps left to take.

The run froze the collector after its first steps, so whatever is not frozen was made since.
"""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from . import objects, source
from .diagnosis import Diagnosis
from .holder import Holder, report
from .naming import Names
from .objects import Edge
from .snapshot import SAMPLE, WIDE, Pick, Snapshot, user_instances, user_roots
from .tally import tally
from .tensors import Weigher


def frozen(thaw: Callable[[], None]) -> Any:
    """The ids of the old objects, for a `find` after something else has thawed them."""
    young = _ids()
    thaw()
    return np.setdiff1d(_ids(), young, assume_unique=True)


def _ids() -> Any:
    return np.fromiter(map(id, gc.get_objects()), np.uint64)


def find(case: Diagnosis, steps: int, old_ids: Any) -> None:
    old_ids = frozen(case.thaw) if old_ids is None else old_ids
    case.thaw()
    young = set(np.setdiff1d(_ids(), old_ids, assume_unique=True).tolist())

    def sampler(container: Any, parent: Any, edge: Edge) -> Pick:
        count = objects.length(container)
        if count <= WIDE:
            return Pick(count)
        values = dict.values(container) if isinstance(container, dict) else container
        new = len(young.intersection(map(id, values)))
        return Pick(0, min(SAMPLE, new or count), max((new or count) / SAMPLE, 1.0))

    roots = [*user_roots(case), *user_instances()]
    snapshot = Snapshot(case, roots, sampler, Weigher(case.leak.device, {}, 300_000), 200_000)
    where = {identity: index for index, identity in enumerate(snapshot.ids)}
    old, names = where.keys() - young - {0}, Names()
    new, whole = tally(snapshot, old, only=young), tally(snapshot, old)
    holders = []
    for key, everything in whole.items():
        # Plain values such as floats and arrays carry no sign of their age. They are named only
        # if they weigh about as much as the growth.
        entry = new.get(key) or everything
        if key[0] not in old or not case.leak.grown / 5 <= entry.bytes <= 3 * case.leak.grown:
            continue
        example = entry.heaviest and snapshot.values[entry.heaviest.identity]
        name, _ = names.path(snapshot.way_back(where[key[0]], key[1]))
        holder = Holder.at(snapshot, where[key[0]], key[1], name)
        holder.rate = case.leak.rate * entry.bytes / case.leak.grown
        holder.nodes = entry.nodes / steps
        holder.describe_growth(example, ())
        matches = 0.7 <= entry.bytes / case.leak.grown <= 1.3
        if key in new:
            grew = (holder.contents.items or 0) > 1 or entry.nodes > steps or matches
        else:
            grew = matches and key[1] is None and not objects.is_tensor(example)
        holders += [holder] * grew
    for holder in sorted(holders, key=lambda holder: -holder.rate)[:3]:
        report(case, holder, source.line_that_feeds(holder.variable, holder.module))
