"""Suspects any class whose objects become more, and finds the line that takes hold of them.

This needs no path from the user's code, so it finds what a table in C keeps.
"""

import collections
import gc
import itertools
import statistics
import sys
import types
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...compat import frames
from ...probes.collector import collector_on, objects_but_tuples
from ...tracing import ownership, tracer
from ...tracing.ownership import Place
from .. import objects
from ..causes import Cause
from ..diagnosis import Diagnosis, FurtherSteps, SearchBudget
from ..heap_diff import snapshot
from ..heap_diff.libraries import tracked_objects
from ..heap_diff.snapshot import LONG, MAX_NODES, SAMPLE, Pick, Rules
from ..objects import Edge, undisturbed
from ..tensors import Weigher

_TRACED_STEPS = 8  # unless the leak comes in stairs
_MAX_FOLLOWED = 2000  # objects
_MIN_OBJECTS_PER_STEP = 0.25  # that a class must gain, unless the leak comes in stairs
_OUR_REFERENCES = 2  # a dict of ours, and the argument of getrefcount
# Tracing and looking make these.
_IGNORED_TYPES = (types.FrameType, types.GeneratorType, types.CoroutineType)

_Survivors = dict[tuple[Place, type], list[Any]]  # by the line that took hold of them, and class


@dataclass(frozen=True, kw_only=True)
class RetainedObject(Cause):
    """Objects that something keeps to which no variable leads."""

    kind = "retained"

    noun: str  # as in "a new dict"

    def description(self) -> str:
        return (
            f"From this line on, {self.noun} is kept, with {self.per_step}. No way to it was found "
            "from your variables"
        )

    def advice(self) -> str:
        return "Unregister or clear each one when you are done with it, or do this only once."

    def kept_by_a_library(self) -> str:
        return self.noun


@dataclass(frozen=True, kw_only=True)
class OpaqueObject(RetainedObject):
    """Retained objects that are of a compiled type or lead to one, so their weight is unknown."""

    def description(self) -> str:
        return (
            f"From this line on, {self.noun} is kept. It may own native memory, which Python "
            "cannot weigh"
        )

    def advice(self) -> str:
        return "Close or unregister each one when you are done with it."


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Counts the objects of each class, and follows and weighs new ones of those that grow."""
    budget, stairs = diagnosis.budget, diagnosis.leak.stairs
    kinds = yield from _growing_kinds(diagnosis, budget.fitting(diagnosis.gap, 8))
    if not kinds:
        return
    follower = _Follower(kinds, budget)
    steps = budget.fitting(diagnosis.gap if stairs else _TRACED_STEPS, 4)
    with tracer.lines(follower.after_line):
        yield from budget.advance(steps)
    yield from budget.advance(budget.fitting(2 * steps, 2))  # What later steps drop is no leak.
    with undisturbed():
        _add_causes(diagnosis, follower.survivors(min_count=1 if stairs else 2), steps)


class _Followed(NamedTuple):
    """What is known of a new object."""

    kind: int  # the id of its class
    # Each line after which its references from elsewhere had changed, with their number.
    history: tuple[tuple[Place, int], ...] = ()

    def taken_at(self, references: int) -> Place | None:
        """Returns the line from which on the object never had fewer references than these."""
        place = None
        for line, count in self.history:
            place = (place or line) if count >= references else None
        return place


class _Follower:
    """Follows new objects by their ids, for as long as the collector counts them as young."""

    def __init__(self, kinds: set[int], budget: SearchBudget) -> None:
        """`kinds` are the ids of the classes to follow."""
        self._kinds, self._budget = kinds, budget
        self._followed: dict[int, _Followed] = {}  # by id
        self._present = _identities(self._young())
        self._promotions = _promotions()

    def after_line(self, place: Place | None, frame: types.FrameType, returned: object) -> None:
        self._budget.check_time()
        young, promotions = self._young(), _promotions()
        references, present = _outside_references(young), _identities(young)
        if promotions == self._promotions:  # So what is no longer young has died.
            for key in self._present.keys() - present.keys():
                self._followed.pop(key, None)
        for key in [key for key in present if present[key] != self._present.get(key)]:
            if len(self._followed) < _MAX_FOLLOWED or key in self._followed:
                self._followed[key] = _Followed(id(type(young[key])))
        self._present, self._promotions = present, promotions
        if not place:
            return
        variables = collections.Counter(
            id(value)
            for outer in ownership.user_frames(frame)
            for value in frames.variables(outer).values()
        )
        for key in present.keys() & self._followed.keys():
            (kind, history), count = self._followed[key], references[key] - variables[key]
            if not history or history[-1][1] != count:
                self._followed[key] = _Followed(kind, (*history, (place, count)))

    def survivors(self, min_count: int) -> _Survivors:
        """Returns the followed objects that are alive, in groups of at least `min_count`."""
        alive = {
            id(value): value
            for value in objects_but_tuples()
            if id(value) in self._followed and self._followed[id(value)].kind == id(type(value))
        }
        groups: _Survivors = collections.defaultdict(list)
        for key, references in _outside_references(alive).items():
            if references > 0 and (place := self._followed[key].taken_at(references)):
                groups[place, type(alive[key])].append(alive[key])
        return {key: kept for key, kept in groups.items() if len(kept) >= min_count}

    def _young(self) -> dict[int, Any]:
        """Returns the young objects of the followed classes, by id."""
        found = itertools.chain(objects_but_tuples(0), objects_but_tuples(1))
        young = {id(value): value for value in found if id(type(value)) in self._kinds}
        del found
        for ours in (self._followed, self._kinds, vars(self)):
            young.pop(id(ours), None)
        # What nothing else refers to was made by this look.
        return {key: young[key] for key in young if sys.getrefcount(young[key]) > _OUR_REFERENCES}


def _identities(values: dict[int, Any]) -> dict[int, int]:
    """Returns the id of each object's class, or of a method's function.

    Python soon reuses the address of a dead object. A changed id shows that another is there now.
    """
    return {
        key: id(value.__func__ if type(value) is types.MethodType else type(value))
        for key, value in values.items()
    }


def _promotions() -> int:
    """Returns how many collections have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _growing_kinds(diagnosis: Diagnosis, gap: int) -> Generator[None, None, set[int]]:
    """Returns the ids of the classes whose objects became more in both of two intervals."""
    first = _count_by_kind(diagnosis)
    yield from diagnosis.budget.advance(gap)
    second = _count_by_kind(diagnosis)
    yield from diagnosis.budget.advance(gap)
    third = _count_by_kind(diagnosis)
    min_gain = 1 if diagnosis.leak.stairs else _MIN_OBJECTS_PER_STEP * gap
    return {k for k in third if min(second[k] - first[k], third[k] - second[k]) >= min_gain}


def _count_by_kind(diagnosis: Diagnosis) -> collections.Counter[int]:
    """Returns how many objects each class has, by the id of the class."""
    if collector_on() and diagnosis.may_experiment:
        gc.collect(1)
    with undisturbed():
        return _count(tracked_objects(diagnosis.budget))


def _count(parts: Iterable[list[Any]]) -> collections.Counter[int]:
    counts = collections.Counter(map(type, itertools.chain.from_iterable(parts)))
    return collections.Counter({id(k): n for k, n in counts.items() if _may_be_followed(k)})


def _may_be_followed(kind: type) -> bool:
    """Returns False for the harness's classes, and for tensors, which have their own search."""
    return not (kind in _IGNORED_TYPES or objects.is_harness(kind) or objects.is_tensor_type(kind))


def _outside_references(values: dict[int, Any]) -> dict[int, int]:
    """Returns the number of references to each object from outside them all."""
    inner = _inner_references(list(values.values()))
    return {key: sys.getrefcount(values[key]) - _OUR_REFERENCES - inner[key] for key in values}


def _inner_references(values: list[Any]) -> collections.Counter[int]:
    parts = gc.get_referents(*values)
    tuples = {id(part): part for part in parts if type(part) is tuple}
    return collections.Counter(map(id, parts + gc.get_referents(*tuples.values())))


def _add_causes(diagnosis: Diagnosis, groups: _Survivors, steps: int) -> None:
    # The user's own objects come first, so that these are charged only with what they alone keep.
    roots = snapshot.user_roots(diagnosis)
    roots += ((Edge("name", "kept"), value) for kept in groups.values() for value in kept)
    taken = snapshot.take(diagnosis, roots, Rules(_pick, Weigher(diagnosis.leak.device, MAX_NODES)))
    rates = {}
    for key, kept in groups.items():
        sizes = (
            taken.bytes_below[branch] if branch else 0 for branch in map(taken.branch_of, kept)
        )
        rates[key] = statistics.median(sizes) * len(kept) / steps
    for place, kind in sorted(groups, key=lambda key: -rates[key]):
        rate, example = rates[place, kind], groups[place, kind][-1]
        gauge = diagnosis.gauge_if_its_maker_keeps_it(place, min(rate, diagnosis.leak.rate))
        if diagnosis.leak.may_include(rate):
            diagnosis.add(RetainedObject(place=place, rate=rate, noun=_noun(example)), gauge)
        elif not diagnosis.explained and _leads_to_a_compiled_type(example):
            diagnosis.add(OpaqueObject(place=place, noun=_noun(example)), gauge)


def _pick(container: Any, parent: Any, edge: Edge) -> Pick:
    length = objects.length(container)
    return Pick(length if length <= LONG else SAMPLE)


def _leads_to_a_compiled_type(value: Any) -> bool:
    """Returns True if an object or one of the nearest that it refers to is opaque."""
    near = [value]
    for part in near:  # It grows meanwhile.
        is_code = objects.is_boundary(part) or type(part) is types.FunctionType
        if len(near) < SAMPLE and not is_code:
            near += gc.get_referents(part)[:SAMPLE]
    return any(objects.is_opaque(type(part)) for part in near)


def _noun(value: Any) -> str:
    if type(value) is types.MethodType:
        return f"a method of a new {type(value.__self__).__name__}"
    return f"a new {type(value).__name__}"
