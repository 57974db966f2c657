"""Suspect any kind of object whose count grows, and find the line that takes a hold of it.

This needs no path from the user's code, so it finds what a table in C keeps.
"""

import collections
import gc
import statistics
import sys
import types
from collections.abc import Generator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ..probes.collector import collector_on, objects_but_tuples
from . import objects, tracing
from .case import LEAST_SHARE, Case, Place, Search
from .libraries import everything
from .objects import Edge
from .snapshot import SAMPLE, WIDE, Pick, Snapshot, user_roots
from .survivors import REFERENCES_PER_VARIABLE
from .tensors import Weigher

_MOST = 2000  # objects that are followed
# To hold one of these for a moment longer would show.
_LEFT_ALONE = (types.FrameType, types.GeneratorType, types.CoroutineType)


@dataclass
class _Followed:
    value: Any
    # Each line after which its references from elsewhere had changed, with their number.
    history: list[tuple[Place, int]] = field(default_factory=list)

    def taken_at(self, holds: int) -> Place | None:
        """The line from which on it never had fewer than it has kept."""
        place = None
        for line, count in self.history:
            place = (place or line) if count >= holds else None
        return place


def find(case: Case, gap: int) -> Search:
    kinds = yield from _growing_kinds(case, case.fitting(gap, 8))
    if not kinds:
        return
    followed: dict[int, _Followed] = {}

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        case.check_time()
        tables = [outer.f_locals for outer in tracing.user_frames(frame)]
        variables = collections.Counter(id(value) for table in tables for value in table.values())
        _adopt(followed, kinds, {id(followed), id(tables), *map(id, tables)})
        for key, holds in _holds(followed).items():
            history, holds = followed[key].history, holds - variables[key] * REFERENCES_PER_VARIABLE
            if place and not (history and history[-1][1] == holds):
                history.append((place, holds))

    steps = case.fitting(gap if case.leak.stairs else 8, 4)
    earlier = {id(value) for value in objects_but_tuples(0) if type(value) in kinds}
    with tracing.lines(observe):
        yield from case.advance(steps)
    yield from case.advance(case.fitting(2 * steps, 2))  # what later steps let go of is no leak
    groups: dict[tuple[Place, type], list[Any]] = collections.defaultdict(list)
    for key, holds in _holds(followed).items():
        if holds > 0 and key not in earlier and (place := followed[key].taken_at(holds)):
            groups[place, type(followed[key].value)].append(followed[key].value)
    followed.clear()
    _report(
        case,
        {key: kept for key, kept in groups.items() if len(kept) > 1 or case.leak.stairs},
        steps,
    )


def _growing_kinds(case: Case, gap: int) -> Generator[None, None, set[type]]:
    counts: list[collections.Counter[type]] = []
    for round_ in range(3):
        yield from case.advance(gap * bool(round_))
        if collector_on() and not case.gentle:
            gc.collect(1)
        counts.append(collections.Counter())
        for part in everything(case):
            counts[-1].update(map(type, part))
        part = []
    first, second, third = counts
    least = 1 if case.leak.stairs else gap / 4
    return {
        kind
        for kind in third
        if min(second[kind] - first[kind], third[kind] - second[kind]) >= least
        if not (kind in _LEFT_ALONE or objects.is_harness(kind) or objects.is_tensor_type(kind))
    }


def _adopt(followed: dict[int, _Followed], kinds: set[type], ours: set[int]) -> None:
    """The youngest objects, but not our own."""
    ours |= {id(part) for one in followed.values() for part in (one.history, vars(one))}
    for value in objects_but_tuples(0):
        if type(value) in kinds and len(followed) < _MOST and id(value) not in ours:
            followed.setdefault(id(value), _Followed(value))


def _holds(followed: dict[int, _Followed]) -> dict[int, int]:
    """The references to each from outside them all. One that only we hold is let go."""
    while dead := [key for key in followed if sys.getrefcount(followed[key].value) == 2]:
        for key in dead:
            del followed[key]
    inner = _inner_references([one.value for one in followed.values()])
    return {key: sys.getrefcount(followed[key].value) - 2 - inner[key] for key in followed}


def _inner_references(values: list[Any]) -> collections.Counter[int]:
    parts = gc.get_referents(*values)
    tuples = {id(part): part for part in parts if type(part) is tuple}
    return collections.Counter(map(id, parts + gc.get_referents(*tuples.values())))


def _report(case: Case, groups: dict[tuple[Place, type], list[Any]], steps: int) -> None:
    def sampler(container: Any, *_: object) -> Pick:
        count = objects.length(container)
        return Pick(count if count <= WIDE else SAMPLE)

    # The user's own objects come first, so that these are charged only with what they alone keep.
    tops = [(Edge("name", "kept"), value) for kept in groups.values() for value in kept]
    weigher = Weigher(case.leak.device, {}, 200_000)
    snapshot = Snapshot(case, [*user_roots(case), *tops], sampler, weigher, 200_000, True)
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
