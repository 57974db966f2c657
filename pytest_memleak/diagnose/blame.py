"""Find the line that changes a holder."""

import collections
import gc
import linecache
import math
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

from ..compat.torch_private import node_number
from ..tracing import threads, tracer
from ..tracing.ownership import Place
from . import objects, slots, source
from .diagnosis import Diagnosis, OutOfBudget, Search
from .holder import Holder
from .routes import Finder
from .snapshot import WIDE
from .tensors import storage_of

_MOST_SLOTS = 100_000  # that are counted after each line; for more, the source is read
Votes = collections.Counter[Place]


def lines(case: Diagnosis, holders: Sequence[Holder], gap: int) -> Search:
    """Give each holder the line after which it most often has changed."""
    marks, others = _marks(holders), threads.time_of_other_threads()
    # While another thread runs, the line that happens to be running here is poor evidence.
    votes: list[tuple[Votes, Votes]] = [(Votes(), Votes()) for _ in holders]
    ran: set[Place] = set()

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        nonlocal others
        case.check_time()
        before, others = others, threads.time_of_other_threads()
        now = _marks(holders)
        after = threads.time_of_other_threads()
        for vote, old, new in zip(votes, marks, now, strict=True):
            if not (place and old and new):
                continue
            if new[0] > old[0]:
                vote[after != before][place] += 100  # growth outweighs any mere replacement
            elif new[0] == old[0] and new != old:
                vote[after != before][place] += 1
        marks[:] = now
        ran.update(filter(None, [place]))

    try:
        with tracer.lines(observe):
            for step in range(
                case.fitting(max(gap, 4), 1) if holders and case.steps_left >= 1 else 0
            ):
                if step >= min(gap, 4) and all(map(any, votes)):
                    break
                yield from case.advance(1)
    except OutOfBudget as limit:  # the holders are still worth naming, with the votes so far
        if not all(map(any, votes)):
            case.remark("line-stopped", limit=str(limit))
    for holder, (sure, doubtful) in zip(holders, votes, strict=True):
        holder.place = holder.place or _best(sure) or _by_source(holder, doubtful, ran)


def _best(votes: Votes) -> Place | None:
    return max(votes, key=votes.__getitem__, default=None)


def _by_source(holder: Holder, doubtful: Votes, ran: set[Place]) -> Place | None:
    voted, names = _best(doubtful), source.names(holder.variable)
    if not voted:
        anywhere = source.line_that_feeds(holder.variable, holder.module)
        return anywhere or source.line_that_feeds(holder.variable, holder.module, ran.__contains__)
    if names and names[-1] in source.names(linecache.getline(*voted)):
        return voted
    if place := source.line_that_feeds(
        holder.variable, holder.module, lambda line: line not in ran
    ):
        return place
    if len(doubtful) == 1 and (
        holder.in_library or {*names} & {*source.names(linecache.getline(*voted))}
    ):
        return voted
    holder.fed_elsewhere = True
    return source.line_that_makes(holder.variable)


def _marks(holders: Sequence[Holder]) -> list[tuple[float, int] | None]:
    finder = Finder()
    return [_mark(holder, finder) for holder in holders]


def _mark(holder: Holder, finder: Finder) -> tuple[float, int] | None:
    """Returns a holder's size, and a number that changes whenever a part of it is replaced."""
    values = [*map(finder.find, holder.slots)]
    if all(value is None for value in values):
        return None
    parts = [part for value in values for part in _with_items(value)]
    tables = (v for v in values if holder.by_index and slots.is_table(v) and len(v) <= _MOST_SLOTS)
    return math.fsum(map(_extent, parts)) + sum(map(slots.taken, tables)), hash(
        tuple(map(_identity, parts))
    )


def _with_items(value: Any) -> Iterable[Any]:
    if not objects.container_base(type(value)):
        return [value]
    count = objects.length(value)
    return [value, *(item for _, item in objects.items(value, count if count <= WIDE else 0, 0))]


def _extent(value: Any) -> float:
    if objects.container_base(type(value)):
        return objects.length(value) * 1e9  # outweighs the items, which a long one leaves out
    if objects.is_tensor(value):
        storage = storage_of(value)
        return 0 if storage is None else int(storage.nbytes()) / 1e3
    sized = type(value) in (str, bytes, *objects.BUFFERS) or hasattr(type(value), "__array__")
    # A compiled object, such as a Pickler, grows by referring to more.
    return objects.size_of(value) / 1e3 if sized else len(gc.get_referents(value))


def _identity(value: Any) -> object:
    if issubclass(type(value), BaseException):
        return id(value), id(value.__traceback__)
    if not objects.is_tensor(value):
        return id(value)
    graph = value.grad_fn or (value.grad is not None and value.grad.grad_fn)
    return id(value), node_number(graph) if graph else None
