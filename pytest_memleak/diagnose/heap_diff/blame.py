"""Finds the line that changes a holder, by looking at the holder after each line."""

import collections
import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from ...compat.torch_private import node_number
from ...tracing import source, threads, tracer
from ...tracing.ownership import Place
from .. import objects, syntax_search
from ..diagnosis import Diagnosis, FurtherSteps, Gauge, OutOfBudget, SearchBudget
from ..tensors import storage_of
from . import tables
from .holder import Growth, Holder, Owner
from .routes import Finder
from .snapshot import LONG

_MIN_STEPS = 4  # that are traced, even if each holder has a line sooner
_MAX_TABLE_LENGTH = 100_000  # A longer one is not counted after each line.
_GROWTH_VOTES = 100  # for a line that makes a holder larger; one that replaces a part gets 1
# The size of a holder is its items, and only then its bytes, as a long one's are left out.
_ITEM_SIZE = 1e9
_BYTE_SIZE = 1e-3


class _State(NamedTuple):
    """A holder at one moment."""

    size: float
    fingerprint: int  # It changes whenever a part of the holder is replaced.


@dataclass
class _Votes:
    """How often a holder had changed after each line."""

    sure: collections.Counter[Place] = field(default_factory=collections.Counter)
    # Another thread ran meanwhile, so the line that was running here is poor evidence.
    doubtful: collections.Counter[Place] = field(default_factory=collections.Counter)

    def add(self, place: Place, before: _State, after: _State, is_sure: bool) -> None:
        votes = self.sure if is_sure else self.doubtful
        if after.size > before.size:
            votes[place] += _GROWTH_VOTES
        elif after.size == before.size and after != before:
            votes[place] += 1


class _Observer:
    """Collects the votes for each holder while the steps are traced."""

    def __init__(self, holders: Sequence[Holder], budget: SearchBudget) -> None:
        self.votes = [_Votes() for _ in holders]
        self.lines_run: set[Place] = set()
        self._holders, self._budget = holders, budget
        self._states = _states(holders)
        self._time_of_others = threads.time_of_other_threads()

    @property
    def has_votes_for_all(self) -> bool:
        return all(votes.sure or votes.doubtful for votes in self.votes)

    def after_line(self, place: Place | None, frame: FrameType, returned: object) -> None:
        self._budget.check_time()
        # The other threads' time is taken before the last look and after this one.
        time_before, self._time_of_others = self._time_of_others, threads.time_of_other_threads()
        earlier, self._states = self._states, _states(self._holders)
        is_sure = threads.time_of_other_threads() == time_before
        if not place:
            return
        self.lines_run.add(place)
        for votes, before, after in zip(self.votes, earlier, self._states, strict=True):
            if before and after:
                votes.add(place, before, after, is_sure)


def find_lines(diagnosis: Diagnosis, holders: Sequence[Holder], gap: int) -> FurtherSteps:
    """Gives each holder the line after which it has changed most often, within `gap` steps."""
    budget = diagnosis.budget
    observer = _Observer(holders, budget)
    steps = budget.fitting(max(gap, _MIN_STEPS), 1) if budget.steps_left >= 1 else 0
    try:
        with tracer.lines(observer.after_line):
            for step in range(steps):
                if step >= min(gap, _MIN_STEPS) and observer.has_votes_for_all:
                    break
                yield from budget.advance(1)
    except OutOfBudget as reason:  # The holders are still worth naming, with the votes so far.
        if not observer.has_votes_for_all:
            diagnosis.remarks.append(f"The search for the line stopped because {reason}.")
    for holder, votes in zip(holders, observer.votes, strict=True):
        holder.place = holder.place or _winner(votes.sure)
        if not holder.place:
            _place_by_source(holder, votes.doubtful, observer.lines_run)


def gauge(holder: Holder) -> Gauge | None:
    """Returns its size, unless it is a tensor, which any operator of torch's may feed."""

    def size() -> float:
        state = _state(holder, Finder())
        return state.size if state else 0.0

    return None if holder.contents.specimen.is_tensor else Gauge(size)


def _winner(votes: collections.Counter[Place]) -> Place | None:
    return max(votes, key=votes.__getitem__, default=None)


def _place_by_source(
    holder: Holder, doubtful: collections.Counter[Place], lines_run: set[Place]
) -> None:
    """Gives a holder a line that the source agrees with, where tracing alone cannot tell."""
    path, module = holder.location.path, holder.location.module
    if not (voted := _winner(doubtful)):
        holder.place = syntax_search.line_that_feeds(path, module)
        if not holder.place:  # Several lines may feed it, of which only one has run.
            holder.place = syntax_search.line_that_feeds(path, module, lines_run.__contains__)
        return
    names_in_line = set(syntax_search.names(source.line(*voted)))
    is_related = holder.location.owner is not Owner.USER or not names_in_line.isdisjoint(
        syntax_search.names(path)
    )
    if syntax_search.last_name(path) in names_in_line:
        holder.place = voted
    elif untraced := syntax_search.line_that_feeds(path, module, lambda at: at not in lines_run):
        holder.place = untraced
    elif len(doubtful) == 1 and is_related:
        holder.place = voted
    else:
        holder.place, holder.fed_by_another_thread = syntax_search.line_that_makes(path), True


def _states(holders: Sequence[Holder]) -> list[_State | None]:
    finder = Finder()
    return [_state(holder, finder) for holder in holders]


def _state(holder: Holder, finder: Finder) -> _State | None:
    """Returns None for a holder that cannot be reached at the moment."""
    values = [finder.find(route) for route in holder.location.parts]
    if all(value is None for value in values):
        return None
    parts = [part for value in values for part in _with_items(value)]
    size = math.fsum(map(_size, parts))
    if holder.gain.growth is Growth.PLACES_FILL:
        short = (v for v in values if tables.is_table(v) and len(v) <= _MAX_TABLE_LENGTH)
        size += sum(map(tables.count_taken, short))
    return _State(size, hash(tuple(map(_identity, parts))))


def _with_items(value: Any) -> list[Any]:
    if not objects.is_container(value) or (length := objects.length(value)) > LONG:
        return [value]
    return [value, *(item for _, item in objects.items(value, first=length))]


def _size(value: Any) -> float:
    """Returns a number that rises when an object grows, and is quick to read."""
    if objects.is_container(value):
        return objects.length(value) * _ITEM_SIZE
    if objects.is_tensor(value):
        storage = storage_of(value)
        return 0 if storage is None else int(storage.nbytes()) * _BYTE_SIZE
    if type(value) in (str, bytes, *objects.BUFFERS) or hasattr(type(value), "__array__"):
        return objects.size_of(value) * _BYTE_SIZE
    return len(gc.get_referents(value))  # A compiled object, as a Pickler, grows by those.


def _identity(value: Any) -> object:
    """Returns what changes when an object is replaced, or its traceback or its graph is."""
    if issubclass(type(value), BaseException):
        return id(value), id(value.__traceback__)
    if not objects.is_tensor(value):
        return id(value)
    graph = value.grad_fn
    if graph is None and value.grad is not None:
        graph = value.grad.grad_fn
    return id(value), None if graph is None else node_number(graph)
