"""Finds reference cycles that stay, because the collector is off or because we have frozen it."""

import collections
import gc
import graphlib
import types
from dataclasses import dataclass
from typing import Any

from ...probes import heap
from ...probes.collector import collector_on
from ...support import debug, text
from ...tracing import tracer
from ...tracing.ownership import Place
from .. import objects
from ..causes import Cause
from ..diagnosis import MIN_SHARE, Diagnosis, FurtherSteps
from ..tensors import Weigher

_STEPS = 4  # Each line of them takes a search for cycles.
_MAX_NODES = 10_000  # of one step's autograd graph
_MAX_CAUSES = 3


@dataclass(frozen=True, kw_only=True)
class Garbage(Cause):
    """A line that closes a reference cycle, while the collector is off."""

    kind = "garbage"

    type_name: str  # of an object in the cycle

    def description(self) -> str:
        return (
            f"This line closes a reference cycle through a {self.type_name}, and the collector is "
            f"off, so {text.size(self.rate or 0)} of garbage a step is never freed"
        )

    def advice(self) -> str:
        return "Break the cycle or use weakref, or call gc.collect() every so many steps."


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Notes the line after which each new object is in a cycle, and weighs those that have died."""
    steps = diagnosis.budget.fitting(_STEPS, 3)
    closed_at: dict[int, Place] = {}  # by id
    # Nothing is collected after this, so the youngest generation holds all that is new.
    gc.collect()

    def after_line(place: Place | None, frame: types.FrameType, returned: object) -> None:
        if place:
            for identity in _in_cycles(gc.get_objects(0)):
                closed_at.setdefault(identity, place)

    with tracer.lines(after_line):
        yield from diagnosis.budget.advance(steps)
    garbage = _collect()
    unweighed = {id(item) for item in garbage}
    weigher = Weigher(diagnosis.leak.device, _MAX_NODES)
    rates: dict[Place, float] = collections.defaultdict(float)
    type_names: dict[Place, str] = {}
    for item in garbage:
        if id(item) in unweighed and (place := closed_at.get(id(item))):
            type_names.setdefault(place, type(item).__name__)
            rates[place] += _weigh(item, unweighed, weigher) / steps
    for place in sorted(rates, key=lambda place: -rates[place])[:_MAX_CAUSES]:
        if rates[place] >= MIN_SHARE * diagnosis.leak.rate:
            diagnosis.add(Garbage(place=place, rate=rates[place], type_name=type_names[place]))


def was_frozen(diagnosis: Diagnosis, live_before: int) -> bool:
    """Returns True if the growth was old objects that died, which a diagnosis has thawed since."""
    leak = diagnosis.leak
    if not diagnosis.may_experiment or leak.device != "cpu" or not collector_on():
        return False
    gc.collect()
    freed = live_before - heap.live_bytes()
    return 0 < leak.grown / 2 < freed < 2 * leak.grown


def _collect() -> list[Any]:
    """Runs the collector, and returns the garbage in place of freeing it."""
    flags, before = gc.get_debug(), len(gc.garbage)
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return gc.garbage[before:]
    finally:
        gc.set_debug(flags)
        del gc.garbage[before:]


def _in_cycles(young: list[Any]) -> set[int]:
    """Returns the ids of the objects that are in a cycle or lead to one.

    They are what is left after taking away, again and again, those that refer to none of the rest.
    """
    ids = set(map(id, young))
    graph = {id(item): ids.intersection(map(id, gc.get_referents(item))) for item in young}
    order = graphlib.TopologicalSorter(graph)
    with debug.suppressed(graphlib.CycleError):
        order.prepare()
    while leaves := order.get_ready():
        order.done(*leaves)
        ids.difference_update(leaves)
    return ids


def _weigh(item: Any, unweighed: set[int], weigher: Weigher) -> float:
    """Returns the bytes of the garbage that hangs from `item`, and takes it out of `unweighed`."""
    size, pending = 0.0, [item]
    unweighed.discard(id(item))
    while pending:
        item = pending.pop()
        if objects.is_tensor(item):
            size += weigher.tensor(item) + weigher.graph(item).bytes
        else:
            size += max(objects.size_of(item), _array_bytes(item))
        parts = [p for p in gc.get_referents(item) if id(p) in unweighed or not gc.is_tracked(p)]
        unweighed.difference_update(map(id, parts))
        pending += parts
    return size


def _array_bytes(value: Any) -> int:
    """Returns the `nbytes` of a compiled array type, or 0. A property in Python is not run."""
    for base in type(value).__mro__:
        if type(getter := vars(base).get("nbytes")) is types.GetSetDescriptorType:
            with debug.suppressed(ValueError):  # a memoryview that has been released
                return int(getter.__get__(value))
    return 0
