"""Reference cycles that stay, because the collector is off or because we have frozen it."""

import collections
import gc
import graphlib
from types import FrameType
from typing import Any

from ..probes import heap
from ..probes.collector import collector_on
from ..support.debug import suppressed
from ..tracing import tracer
from ..tracing.ownership import Place
from . import objects
from .diagnosis import LEAST_SHARE, Diagnosis, Search
from .tensors import Weigher


def find(case: Diagnosis) -> Search:
    steps = case.fitting(4, 3)
    closed_at: dict[int, Place] = {}
    # Nothing is collected meanwhile, so the youngest generation holds all that is new.
    gc.collect()

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        for member in _in_cycles(gc.get_objects(0)) if place else ():
            closed_at.setdefault(member, place)  # type: ignore[arg-type]

    with tracer.lines(observe):
        yield from case.advance(steps)
    garbage = _collect()
    dead = {id(item) for item in garbage}
    weigher = Weigher(case.leak.device, {}, 10_000)
    weights: collections.Counter[Place] = collections.Counter()
    kinds: dict[Place, str] = {}
    for item in garbage:
        if id(item) in dead and (place := closed_at.get(id(item))):
            kinds.setdefault(place, type(item).__name__)
            weights[place] += _weigh(item, dead, weigher)
    for place, weight in weights.most_common(3):
        if weight / steps >= LEAST_SHARE * case.leak.rate:
            case.found("garbage", place, weight / steps, type=kinds[place])


def was_frozen(case: Diagnosis, live_before: int) -> bool:
    """Whether the growth was old objects that died, which a diagnosis has thawed since."""
    if case.gentle or case.leak.device != "cpu" or not collector_on():
        return False
    gc.collect()
    freed = live_before - heap.live_bytes()
    return 0 < case.leak.grown / 2 < freed < 2 * case.leak.grown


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
    graph = {id(item): ids.intersection(map(id, gc.get_referents(item))) for item in young}
    order = graphlib.TopologicalSorter(graph)
    with suppressed(graphlib.CycleError):
        order.prepare()
    while leaves := order.get_ready():
        order.done(*leaves)
        ids.difference_update(leaves)
    return ids


def _weigh(item: Any, dead: set[int], weigher: Weigher) -> int:
    """The garbage that hangs from `item`, which is taken out of `dead`."""
    weight, pending = 0, [item]
    dead.discard(id(item))
    while pending:
        item = pending.pop()
        if objects.is_tensor(item):
            weight += weigher.tensor(item) + weigher.graph(item)[0]
        else:
            weight += max(objects.size_of(item), getattr(type(item), "nbytes", 0) and item.nbytes)
        parts = [p for p in gc.get_referents(item) if id(p) in dead or not gc.is_tracked(p)]
        dead.difference_update(map(id, parts))
        pending += parts
    return weight
