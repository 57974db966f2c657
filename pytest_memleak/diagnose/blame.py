"""Find the line that changes a holder."""

import collections
import gc
import math
from collections.abc import Generator, Iterable, Sequence
from types import FrameType
from typing import Any

from ..torch_private import node_number
from . import objects, source, tracing
from .case import Case, OutOfBudget, Place
from .holder import Holder
from .snapshot import WIDE
from .tensors import storage_of


def lines(
    case: Case, holders: Sequence[Holder], gap: int
) -> Generator[None, None, list[Place | None]]:
    """For each holder, the line after which it most often has changed."""
    marks = [_mark(holder) for holder in holders]
    votes: list[collections.Counter[Place]] = [collections.Counter() for _ in holders]

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        case.check_time()
        for index, holder in enumerate(holders):
            (size, state), marks[index] = marks[index], _mark(holder)
            new_size, new_state = marks[index]
            if place and new_size > size:
                votes[index][place] += 100  # growth outweighs any mere replacement
            elif place and new_size == size and new_state != state:
                votes[index][place] += 1

    if holders and case.steps_left >= 1:
        try:
            with tracing.lines(observe):
                for step in range(case.fitting(max(gap, 4), 1)):
                    if step >= min(gap, 4) and all(votes):
                        break
                    yield from case.advance(1)
        except OutOfBudget as limit:  # the holders are still worth naming, with the votes so far
            if not all(votes):
                case.remark("line-stopped", limit=str(limit))
    # With another thread at work, the line that happens to be running is no evidence.
    threaded = tracing.other_threads()
    return [
        (threaded and source.line_that_feeds(holder.name, holder.owner))
        or max(counter, key=counter.__getitem__, default=None)
        for holder, counter in zip(holders, votes, strict=True)
    ]


def _mark(holder: Holder) -> tuple[float, int]:
    """A holder's size, and a number that changes whenever a part of it is replaced."""
    values = [objects.follow(owner, edge) if edge else owner for owner, edge in holder.slots]
    parts = [part for value in values for part in _with_items(value)]
    return math.fsum(map(_extent, parts)), hash(tuple(map(_identity, parts)))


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
    if not objects.is_tensor(value):
        return id(value)
    graph = value.grad_fn or (value.grad is not None and value.grad.grad_fn)
    return id(value), node_number(graph) if graph else None
