"""Find the limit of a holder that is still filling, and whether reaching it will free memory."""

import collections
import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..compat.torch_private import owners_in_cpp
from ..lookahead.predictor import Limit
from ..tracing.ownership import Place
from . import objects, sandbox, slots, source
from .diagnosis import Bound, Diagnosis, Search
from .holder import Holder
from .routes import Finder

_LRU_CACHE = type(functools.lru_cache(print))
_SAME_STEP = 0.02  # an estimate of when a buffer is full is this exact


def capacity(value: Any) -> int | None:
    """Of a container that Python itself keeps from growing further."""
    if issubclass(type(value), collections.deque):
        return collections.deque.maxlen.__get__(value)  # type: ignore[no-any-return]
    return value.cache_info().maxsize if type(value) is _LRU_CACHE else None


def comes_last(case: Diagnosis, value: Any) -> bool:
    """A walk charges these only with what nothing else keeps, which is what evicting frees."""
    if capacity(value) is not None or slots.has_room(value):
        return True
    return objects.container_base(type(value)) not in (None, tuple) and any(
        limit.length and id(value) in limit.touched for limit in case.terms.limits
    )


def may_have_one(case: Diagnosis, holder: Holder) -> bool:
    if capacity(holder.route.find()) is not None or holder.by_index:
        return not holder.swells
    return bool(_limits(case, holder, holder.place))


def find(case: Diagnosis, holders: Sequence[Holder], gap: int) -> Search:
    """Sets the `bound` of each holder that has one."""
    holders = [h for h in holders if h.cause in ("", "opaque") and may_have_one(case, h)]
    before = [_count(holder) for holder in holders]
    yield from case.advance(gap * bool(holders))
    for holder, count in zip(holders, before, strict=True):
        holder.bound = _bound(case, holder, (_count(holder) - count) / gap)


def _values(holder: Holder) -> list[Any]:
    """The table inside an `lru_cache` is a slot too, but only the cache knows the limit."""
    values = [*map(Finder().find, holder.slots)]
    return [value for value in values if type(value) is _LRU_CACHE] or values


def _count(holder: Holder) -> int:
    if holder.by_index:
        return sum(map(slots.taken, _values(holder)))
    return sum(
        value.cache_info().currsize if type(value) is _LRU_CACHE else objects.length(value)
        for value in _values(holder)
        if type(value) is _LRU_CACHE or objects.container_base(type(value))
    )


def _limits(case: Diagnosis, holder: Holder, place: Place | None) -> list[Limit]:
    """Those that read the holder, or that steer it from its owner or the function that feeds it."""
    name, identity = source.last_name(holder.variable), id(holder.route.find())
    near = holder.near | {identity}
    limits = [
        limit
        for limit in case.terms.limits
        if limit.event.first > case.terms.now
        if near & limit.touched or (place and place[0] == limit.file and place[1] in limit.lines)
        if identity in limit.touched or limit.steers is None or name in limit.steers
    ]
    return sorted(limits, key=lambda limit: (identity not in limit.touched, limit.event.first))


def _bound(case: Diagnosis, holder: Holder, items_a_step: float) -> Bound | None:
    terms, value, count = case.terms, holder.route.find(), _count(holder)
    limits = _limits(case, holder, holder.place)
    capacities = [
        len(value) if holder.by_index and slots.is_table(value) else capacity(value)
        for value in _values(holder)
    ]
    if None not in capacities:
        most = sum(filter(None, capacities))
        left = (most - count) / items_a_step if items_a_step > 0 else 0
        step = case.steps_taken + math.ceil(left)
        size = holder.rate * (most / items_a_step if items_a_step > 0 else terms.now + step)
        name = "maxsize" if type(value) is _LRU_CACHE else "maxlen"
        # Other code may wake when it is full, such as code that keeps what is about to be evicted.
        wakes = any(
            math.isclose(x.event.first, terms.now + step, rel_tol=_SAME_STEP) for x in limits
        )
        shown = not (holder.cause == "opaque" or holder.bend or wakes or _held_in_cpp(value))
        # A table enforces nothing: the code may lengthen it, or keep what it overwrites.
        shown &= not holder.by_index
        said = f"a length of {most:,}" if holder.by_index else f"`{name}={most}`"
        bound = Bound(size, step, said, shown or None)
        return bound if shown or holder.by_index else _rehearsed(case, holder, bound, most)
    for limit in limits[:1]:
        event, step = limit.event, limit.event.first - terms.now
        said = f"{event.file}:{event.line} ({event.source})"
        length = limit.length if id(value) in limit.touched else None
        return _rehearsed(case, holder, Bound(holder.rate * event.first, step, said), length)
    return None


def _held_in_cpp(container: Any) -> bool:
    """Which no walk over Python's objects would show."""
    oldest = objects.items(container, 1, 0) if objects.container_base(type(container)) else ()
    parts = (p for _, item in oldest for p in (item if type(item) in (tuple, list) else [item]))
    return any(owners_in_cpp(part) > 1 for part in parts if objects.is_tensor(part))


def _rehearsed(case: Diagnosis, holder: Holder, bound: Bound, length: int | None) -> Bound:
    """Also where the run means to go on to the limit, since the clock may stop it short."""
    terms, value = case.terms, holder.route.find()
    if terms.step is None or not length or len(holder.slots) > 1:
        return bound
    if bound.size > terms.most_bytes or holder.cause == "opaque" or _held_in_cpp(value):
        return bound
    if holder.bend:  # full of today's items, it says nothing of tomorrow's
        return bound
    saved = sandbox.saved_when_full(case, terms.step, value, length)
    if saved is not None and saved >= 0.9 * holder.rate:
        return replace(bound, shown=True, rehearsed=True)
    # The copy has no other thread, and one that is idle now may be what evicts.
    frees_nothing = saved is not None and saved <= holder.rate / 2 and threading.active_count() == 1
    return replace(bound, shown=False) if frees_nothing and bound.step > terms.reachable else bound
