"""Finds the limit of a holder that is still filling, and whether reaching it will free memory.

A limit is either a capacity, which the container itself has, or a condition in the source that
looking ahead has found.
"""

import collections
import copy
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...compat.torch_private import owners_in_cpp
from ...lookahead.predictor import Limit
from ...probes import collector, heap
from ...support import debug
from .. import objects, sandbox, syntax_search
from ..causes import Bound
from ..diagnosis import Diagnosis, FurtherSteps, Terms
from . import tables
from .holder import Growth, Holder
from .routes import Finder

_SAME_STEP = 0.02  # An estimate of when a buffer is full is this exact.
# A trial in a copy shows that a full holder frees memory if its growth falls by the first share,
# and that it frees none if that falls by no more than the second.
_FREES_SHARE = 0.9
_FREES_NOTHING_SHARE = 0.5
_TRIAL_STEPS = 64  # before the holder is filled, and again after
_SETTLING_STEPS = 4  # before each of those stretches
_COPIED_ITEMS = 64  # It is filled with copies of so many of its newest items.


def capacity(value: Any) -> int | None:
    """Returns the most items of a container that Python itself keeps from growing further."""
    if issubclass(type(value), collections.deque):
        maxlen: int | None = vars(collections.deque)["maxlen"].__get__(value)
        return maxlen
    return value.cache_info().maxsize if type(value) is objects.LRU_CACHE else None


def may_evict(terms: Terms, value: Any) -> bool:
    """Returns True for a container that seems to have a limit."""
    if capacity(value) is not None or tables.has_room(value):
        return True
    can_shrink = objects.container_base(type(value)) not in (None, tuple)
    return can_shrink and any(limit.length and id(value) in limit.touched for limit in terms.limits)


def find(diagnosis: Diagnosis, holders: Sequence[Holder], steps: int) -> FurtherSteps:
    """Sets the `bound` of each holder that has one, from the items that it gains in `steps`."""
    holders = [holder for holder in holders if _may_have_one(diagnosis.terms, holder)]
    if not holders:
        return
    before = [_count(holder) for holder in holders]
    yield from diagnosis.budget.advance(steps)
    for holder, count in zip(holders, before, strict=True):
        if (most := _total_capacity(holder)) is None:
            holder.bound = _bound_in_the_source(diagnosis, holder)
        else:
            items_per_step = (_count(holder) - count) / steps
            holder.bound = _bound_by_capacity(diagnosis, holder, most, items_per_step)
        debug.log(f"diagnosis: the bound of `{holder.name}` is {holder.bound}")


def _may_have_one(terms: Terms, holder: Holder) -> bool:
    if holder.recognised and not holder.is_unweighed:
        return False
    if holder.gain.growth is Growth.PLACES_FILL or capacity(holder.find()) is not None:
        return holder.gain.growth is not Growth.LARGER_OBJECTS
    return bool(_limits(terms, holder))


def _containers(holder: Holder) -> list[Any]:
    """Returns a holder's parts. An `lru_cache` stands for its table, as it knows the limit."""
    finder = Finder()
    values = [finder.find(route) for route in holder.location.parts]
    return [value for value in values if type(value) is objects.LRU_CACHE] or values


def _count(holder: Holder) -> int:
    if holder.gain.growth is Growth.PLACES_FILL:
        return sum(map(tables.count_taken, _containers(holder)))
    return sum(
        value.cache_info().currsize if type(value) is objects.LRU_CACHE else objects.length(value)
        for value in _containers(holder)
        if type(value) is objects.LRU_CACHE or objects.is_container(value)
    )


def _total_capacity(holder: Holder) -> int | None:
    """Returns None unless each of the holder's parts has a capacity."""
    fills = holder.gain.growth is Growth.PLACES_FILL
    capacities = [
        len(value) if fills and tables.is_table(value) else capacity(value)
        for value in _containers(holder)
    ]
    return None if None in capacities else sum(filter(None, capacities))


def _limits(terms: Terms, holder: Holder) -> list[Limit]:
    """Returns the limits ahead that may concern a holder, the likeliest first.

    Such a limit reads the holder, or steers it from its owner or from the function that feeds it.
    """
    name, identity = syntax_search.last_name(holder.location.path), id(holder.find())
    place = holder.place

    def concerns_it(limit: Limit) -> bool:
        if identity in limit.touched:
            return True
        in_its_function = place is not None and place[0] == limit.file and place[1] in limit.lines
        is_near = in_its_function or not holder.location.nearby_ids.isdisjoint(limit.touched)
        return is_near and (limit.steers is None or name in limit.steers)

    ahead = [limit for limit in terms.limits if limit.event.first > terms.now]
    return sorted(
        filter(concerns_it, ahead),
        key=lambda limit: (identity not in limit.touched, limit.event.first),
    )


def _bound_by_capacity(
    diagnosis: Diagnosis, holder: Holder, most: int, items_per_step: float
) -> Bound:
    terms, value, step = diagnosis.terms, holder.find(), diagnosis.budget.steps_taken
    if items_per_step > 0 and _count(holder) < most:
        step += math.ceil((most - _count(holder)) / items_per_step)
        size = holder.gain.rate * most / items_per_step
    else:  # It has just become full.
        size = holder.gain.rate * (terms.now + step)
    if holder.gain.growth is Growth.PLACES_FILL:
        # A table enforces nothing: the code may lengthen it, or keep what it overwrites.
        return Bound(size, step, f"a length of {most:,}")
    keyword = "maxsize" if type(value) is objects.LRU_CACHE else "maxlen"
    bound = Bound(size, step, f"`{keyword}={most}`")
    # Other code may wake when it is full, such as code that keeps what is about to be evicted.
    wakes_code = any(
        math.isclose(limit.event.first, terms.now + step, rel_tol=_SAME_STEP)
        for limit in _limits(terms, holder)
    )
    if not _is_predictable(holder):
        return bound
    if wakes_code:
        return _tried_in_a_copy(diagnosis, holder, bound, most)
    return replace(bound, frees_memory=True)


def _bound_in_the_source(diagnosis: Diagnosis, holder: Holder) -> Bound | None:
    if not (limits := _limits(diagnosis.terms, holder)):
        return None
    limit, event = limits[0], limits[0].event
    size, step = holder.gain.rate * event.first, event.first - diagnosis.terms.now
    bound = Bound(size, step, f"{event.file}:{event.line} ({event.source})")
    if limit.length and id(holder.find()) in limit.touched and _is_predictable(holder):
        return _tried_in_a_copy(diagnosis, holder, bound, limit.length)
    return bound


def _is_predictable(holder: Holder) -> bool:
    """Returns True if the items that it has today show what evicting one will free."""
    return not (holder.is_unweighed or holder.gain.accelerates or _is_held_in_cpp(holder.find()))


def _is_held_in_cpp(container: Any) -> bool:
    """Returns True if C++ also owns a tensor in the oldest item, so evicting may free nothing."""
    oldest = objects.items(container, first=1) if objects.is_container(container) else ()
    parts = (p for _, item in oldest for p in (item if type(item) in (tuple, list) else [item]))
    return any(owners_in_cpp(part) > 1 for part in parts if objects.is_tensor(part))


def _tried_in_a_copy(diagnosis: Diagnosis, holder: Holder, bound: Bound, length: int) -> Bound:
    """Fills the holder to `length` in a copy, and returns the bound with what that has shown.

    This is done even if the run means to go on to the limit, since the clock may stop it short.
    """
    terms, value, step = diagnosis.terms, holder.find(), diagnosis.terms.step
    can_fill = objects.container_base(type(value)) in (list, dict, collections.deque)
    is_single = len(holder.location.parts) == 1
    if step is None or not (length and can_fill and is_single) or bound.size > terms.max_bytes:
        return bound
    steps = diagnosis.budget.fitting(_TRIAL_STEPS, 4)

    def fall_in_growth() -> float:
        before = _growth_per_step(step, steps)
        _fill(value, length)
        return before - _growth_per_step(step, steps)

    saved = sandbox.result_in_a_copy(diagnosis, float, fall_in_growth)
    if saved is None:
        return bound
    if saved >= _FREES_SHARE * holder.gain.rate:
        return replace(bound, frees_memory=True, shown_in_a_copy=True)
    # The copy has no other thread, and one that is idle now may be what evicts.
    is_refuted = saved <= _FREES_NOTHING_SHARE * holder.gain.rate and threading.active_count() == 1
    if is_refuted and bound.step > terms.steps_in_reach:
        return replace(bound, frees_memory=False)
    return bound


def _fill(container: Any, length: int) -> None:
    """Pads a container with copies of its newest items. It runs only in a copy."""
    base = objects.container_base(type(container))
    items = dict.values(container) if base is dict else container
    newest = list(itertools.islice(reversed(items), _COPIED_ITEMS))
    copies = map(copy.deepcopy, itertools.cycle(newest))
    for item in itertools.islice(copies, max(length - objects.length(container), 0)):
        if isinstance(container, collections.OrderedDict):
            collections.OrderedDict.__setitem__(container, object(), item)
        elif base is dict:
            dict.__setitem__(container, object(), item)
        else:
            base.append(container, item)
    collector.thaw()  # or an evicted item that is in a cycle would stay


def _growth_per_step(step: Callable[[], object], steps: int) -> float:
    """Takes steps, and returns the bytes that each has kept. It runs only in a copy."""
    readings = []
    for count in (min(steps, _SETTLING_STEPS), steps):
        for _ in range(count):
            step()
        collector.collect()
        readings.append(heap.live_bytes())
    return (readings[1] - readings[0]) / steps
