"""Suspect any kind of object whose count grows, and find the line that takes a hold of it.

This needs no path from the user's code, so it finds what a table in C keeps.
"""

import collections
import gc
import itertools
import statistics
import sys
import types
from collections.abc import Generator
from types import FrameType
from typing import Any

from ..compat import frames
from ..probes.collector import collector_on, objects_but_tuples
from ..tracing import ownership, tracer
from ..tracing.ownership import Place
from . import objects
from .diagnosis import LEAST_SHARE, Diagnosis, Search
from .libraries import everything
from .looking import undisturbed
from .objects import Edge
from .snapshot import SAMPLE, WIDE, Pick, Snapshot, user_roots
from .tensors import Weigher

_MOST = 2000  # objects that are followed
_OUR_REFERENCES = 2  # a dict of ours, and the argument of getrefcount
# Tracing and looking make these.
_LEFT_ALONE = (types.FrameType, types.GeneratorType, types.CoroutineType)


# Each line after which an object's references from elsewhere had changed, with their number.
History = tuple[tuple[Place, int], ...]


def find(case: Diagnosis, gap: int) -> Search:
    kinds = yield from _growing_kinds(case, case.fitting(gap, 8))
    if not kinds:
        return
    follower = _Follower(kinds)

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        case.check_time()
        follower.note(place, frame)

    steps = case.fitting(gap if case.leak.stairs else 8, 4)
    with tracer.lines(observe):
        yield from case.advance(steps)
    yield from case.advance(case.fitting(2 * steps, 2))  # what later steps let go of is no leak
    with undisturbed():
        _report(case, follower.still_kept(case), steps)


class _Follower:
    """Follows new objects by their ids, for as long as the collector counts them as young."""

    def __init__(self, kinds: set[int]) -> None:
        """`kinds` are the ids of the classes to follow."""
        self._kinds = kinds
        self._followed: dict[int, tuple[int, History]] = {}  # by id, with the id of its class
        self._present = frozenset(self._young())
        self._promotions = _promotions()

    def note(self, place: Place | None, frame: FrameType) -> None:
        young, promotions = self._young(), _promotions()
        holds, present = _holds(young), frozenset(young)
        if promotions == self._promotions:  # so what is no longer young has died
            for key in self._present - present:
                self._followed.pop(key, None)
        for key in present - self._present:
            if len(self._followed) < _MOST or key in self._followed:
                self._followed[key] = id(type(young[key])), ()
        self._present, self._promotions = present, promotions
        variables = collections.Counter(
            id(value)
            for outer in ownership.user_frames(frame)
            for value in frames.variables(outer).values()
        )
        for key in present & self._followed.keys() if place else ():
            (kind, history), count = self._followed[key], holds[key] - variables[key]
            if place and not (history and history[-1][1] == count):
                self._followed[key] = kind, (*history, (place, count))

    def still_kept(self, case: Diagnosis) -> dict[tuple[Place, type], list[Any]]:
        """Returns the followed objects that are alive, by their line and their class."""
        alive = {
            id(value): value
            for value in objects_but_tuples()
            if self._followed.get(id(value), (0,))[0] == id(type(value))
        }
        groups: dict[tuple[Place, type], list[Any]] = collections.defaultdict(list)
        for key, holds in _holds(alive).items():
            if holds > 0 and (place := _taken_at(self._followed[key][1], holds)):
                groups[place, type(alive[key])].append(alive[key])
        return {key: kept for key, kept in groups.items() if len(kept) > 1 or case.leak.stairs}

    def _young(self) -> dict[int, Any]:
        found = itertools.chain(objects_but_tuples(0), objects_but_tuples(1))
        young = {id(value): value for value in found if id(type(value)) in self._kinds}
        del found
        for ours in (self._followed, self._kinds, vars(self)):
            young.pop(id(ours), None)
        # What nothing else refers to was made by this look.
        return {key: young[key] for key in young if sys.getrefcount(young[key]) > _OUR_REFERENCES}


def _promotions() -> int:
    """Returns how many collections have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _taken_at(history: History, holds: int) -> Place | None:
    """Returns the line from which on an object never had fewer references than it has kept."""
    place = None
    for line, count in history:
        place = (place or line) if count >= holds else None
    return place


def _growing_kinds(case: Diagnosis, gap: int) -> Generator[None, None, set[int]]:
    """Returns the ids of the classes whose objects became more in both of two intervals."""
    counts: list[collections.Counter[int]] = []
    for round_ in range(3):
        yield from case.advance(gap * bool(round_))
        if collector_on() and not case.gentle:
            gc.collect(1)
        with undisturbed():
            counts.append(_count_by_kind(case))
    first, second, third = counts
    least = 1 if case.leak.stairs else gap / 4
    return {k for k in third if min(second[k] - first[k], third[k] - second[k]) >= least}


def _count_by_kind(case: Diagnosis) -> collections.Counter[int]:
    counts: collections.Counter[type] = collections.Counter()
    for part in everything(case):
        counts.update(map(type, part))
    return collections.Counter(
        {
            id(kind): count
            for kind, count in counts.items()
            if not (kind in _LEFT_ALONE or objects.is_harness(kind) or objects.is_tensor_type(kind))
        }
    )


def _holds(values: dict[int, Any]) -> dict[int, int]:
    """Returns the number of references to each from outside them all."""
    inner = _inner_references(list(values.values()))
    return {key: sys.getrefcount(values[key]) - _OUR_REFERENCES - inner[key] for key in values}


def _inner_references(values: list[Any]) -> collections.Counter[int]:
    parts = gc.get_referents(*values)
    tuples = {id(part): part for part in parts if type(part) is tuple}
    return collections.Counter(map(id, parts + gc.get_referents(*tuples.values())))


def _report(case: Diagnosis, groups: dict[tuple[Place, type], list[Any]], steps: int) -> None:
    def sampler(container: Any, *_: object) -> Pick:
        count = objects.length(container)
        return Pick(count if count <= WIDE else SAMPLE)

    # The user's own objects come first, so that these are charged only with what they alone keep.
    tops = [(Edge("name", "kept"), value) for kept in groups.values() for value in kept]
    weigher = Weigher(case.leak.device, {}, 200_000)
    snapshot = Snapshot(case, [*user_roots(case), *tops], sampler, weigher, 200_000)
    weights, _ = snapshot.extents()
    where = {id(branch): index for index, branch in enumerate(snapshot.branches)}
    rates = {
        key: statistics.median(weights[where[id(v)]] if id(v) in where else 0 for v in kept)
        * len(kept)
        / steps
        for key, kept in groups.items()
    }
    for place, kind in sorted(groups, key=lambda key: -rates[key]):
        rate, example = rates[place, kind], groups[place, kind][-1]
        opaque = any(objects.is_opaque(type(part)) for part in _near(example))
        weighed = LEAST_SHARE * case.leak.rate <= rate <= 3 * case.leak.rate
        if weighed or (opaque and not case.explained):
            cause = "retained" if weighed else "retained-opaque"
            case.found(cause, place, rate if weighed else None, type=_called(example))


def _near(value: Any) -> list[Any]:
    found = [value]
    for part in found:
        if (
            len(found) < SAMPLE
            and not objects.is_boundary(part)
            and type(part) is not types.FunctionType
        ):
            found += gc.get_referents(part)[:SAMPLE]
    return found


def _called(value: Any) -> str:
    if type(value) is types.MethodType:
        return f"a method of a new {type(value.__self__).__name__}"
    return f"a new {type(value).__name__}"
