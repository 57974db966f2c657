"""Charge the weight of each object in a snapshot to the owner that keeps it."""

import collections
from dataclasses import dataclass, field
from typing import Any

from . import objects
from .objects import Edge
from .snapshot import Load, Snapshot

# The id of an object that lived through all snapshots, and the variable or attribute of it that
# the weight hangs from. No edge means its own size and its items.
Key = tuple[int, Edge | None]


@dataclass
class Tally:
    bytes: float = 0
    count: int = 0
    nodes: int = 0
    # These are about its new objects, and are known only while the snapshot has those.
    heaviest: Load | None = None
    opaque: Any = None  # one that is of a compiled type
    kinds: set[type] = field(default_factory=set)


def tally(snapshot: Snapshot, old: set[int], only: set[int] | None = None) -> dict[Key, Tally]:
    """Charges each object to the nearest of its owners that is `old`.

    With `only`, an object counts if it, or one between it and that owner, is in that set.
    """
    anchors: list[Key] = [(0, None)]
    counted = [False]

    def key_of(parent: int, edge: Edge) -> Key:
        if snapshot.ids[parent] not in old:
            return anchors[parent]
        return snapshot.ids[parent], edge if edge.kind in ("name", "attribute") else None

    for identity, link in zip(snapshot.ids[1:], snapshot.links[1:], strict=True):
        anchors.append((identity, None) if identity in old else key_of(*link))
        counted.append(identity not in old)
    tallies: dict[Key, Tally] = collections.defaultdict(Tally)
    for load in snapshot.loads:
        if only is not None and load.identity not in only and not counted[load.parent]:
            continue
        entry = tallies[anchors[load.branch] if load.branch >= 0 else key_of(*load[:2])]
        entry.bytes += load.bytes
        entry.count += 1
        entry.nodes += load.nodes
        if load.identity in old or not snapshot.values:
            continue
        if not entry.heaviest or load.bytes >= entry.heaviest.bytes:
            entry.heaviest = load
        if type(value := snapshot.values[load.identity]) not in entry.kinds:
            entry.kinds.add(type(value))
            entry.opaque = value if objects.is_opaque(type(value)) else entry.opaque
    return tallies
