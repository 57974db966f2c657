"""With the collector off, find the line that closes a reference cycle."""

from __future__ import annotations

import collections
import gc
from types import FrameType
from typing import Any

from .. import text
from . import objects, tracing
from .case import LEAST_SHARE, Case, Place, Search
from .tensors import Scales


def find(case: Case) -> Search:
    steps = case.fitting(4, 3)
    closed_at: dict[int, Place] = {}
    # Nothing is collected meanwhile, so the youngest generation holds all that is new.
    gc.collect()

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        for member in _in_cycles(gc.get_objects(0)) if place else ():
            closed_at.setdefault(member, place)  # type: ignore[arg-type]

    with tracing.lines(observe):
        yield from case.advance(steps)
    garbage = _collect()
    dead = {id(item) for item in garbage}
    scales = Scales(case.device, {}, 10_000)
    weights: collections.Counter[Place] = collections.Counter()
    kinds: dict[Place, str] = {}
    for item in garbage:
        if id(item) in dead and (place := closed_at.get(id(item))):
            kinds.setdefault(place, type(item).__name__)
            weights[place] += _weigh(item, dead, scales)
    for place, weight in weights.most_common(3):
        if weight / steps >= LEAST_SHARE * case.rate:
            case.add(
                "garbage",
                place,
                f"This line closes a reference cycle through a {kinds[place]}, and the collector "
                f"is off, so {text.size(weight / steps)} of garbage a step is never freed",
                "Break the cycle or use weakref, or call gc.collect() every so many steps.",
                rate=weight / steps,
            )


def _collect() -> list[Any]:
    flags, before = gc.get_debug(), len(gc.garbage)
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return gc.garbage[before:]
    finally:
        gc.set_debug(flags)
        del gc.garbage[before:]


def _in_cycles(young: list[Any]) -> set[int]:
    """What is left after taking away, again and again, objects that refer to none of the rest."""
    ids = set(map(id, young))
    outgoing = {id(item): ids.intersection(map(id, gc.get_referents(item))) for item in young}
    incoming = collections.defaultdict(list)
    for start, ends in outgoing.items():
        for end in ends:
            incoming[end].append(start)
    leaves = [item for item, ends in outgoing.items() if not ends]
    while leaves:
        leaf = leaves.pop()
        del outgoing[leaf]
        for start in incoming[leaf]:
            outgoing[start].discard(leaf)
            if not outgoing[start]:
                leaves.append(start)
    return set(outgoing)


def _weigh(item: Any, dead: set[int], scales: Scales) -> int:
    """The garbage that hangs from `item`, which is taken out of `dead`."""
    weight, pending = 0, [item]
    dead.discard(id(item))
    while pending:
        item = pending.pop()
        if objects.is_tensor(item):
            weight += scales.tensor(item) + scales.graph(item)[0]
        else:
            weight += max(objects.size_of(item), getattr(type(item), "nbytes", 0) and item.nbytes)
        parts = [p for p in gc.get_referents(item) if id(p) in dead or not gc.is_tracked(p)]
        dead.difference_update(map(id, parts))
        pending += parts
    return weight
