"""Works out from the readings of one step who held memory at its peak, and how the parts moved."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..result import StepCurve
from ..settings import MB
from ..tracing.ownership import Place

OPTIMIZER = "the optimizer's step"  # stands in for a module's name

_NOISE_BYTES = 10_000  # A smaller change is not charged to any line.
_SAME_SIZE = 1 / 20  # A block that is freed was one that was allocated, if they are this close.
_STRETCHES = 30  # A curve keeps the highest and the last point of each.


class Origin(NamedTuple):
    """Where memory was allocated: the user's line, and the innermost module that was running."""

    place: Place | None
    module: str


class Reading(NamedTuple):
    """Memory after a line or a module has run, in bytes."""

    origin: Origin
    level: int
    highest: int  # since the reading before
    gradients: int


def holders_at_the_peak(readings: Sequence[Reading]) -> collections.Counter[Origin]:
    """Returns what each origin had added by then. The first reading is the step's start."""
    top = _highest(readings)
    held: list[tuple[Origin, int]] = []  # what was added and is not freed yet
    for before, now in itertools.pairwise(readings[:top]):
        if now.level - before.level > _NOISE_BYTES:
            held.append((now.origin, now.level - before.level))
        else:
            _release(held, before.level - now.level)
    holders = collections.Counter[Origin]()
    for origin, size in (
        *held,
        (readings[top].origin, readings[top].highest - readings[top - 1].level),
    ):
        holders[origin] += size
    return holders


def curve(readings: Sequence[Reading]) -> StepCurve:
    start = readings[0].level - readings[0].gradients
    points = [*_points(readings, start)]
    length = -(-len(points) // _STRETCHES)
    kept = [points[0]]
    for stretch in (points[at : at + length] for at in range(1, len(points), length)):
        kept += dict.fromkeys((max(stretch, key=sum), stretch[-1]))
    gradients, activations, temporaries = (
        [round(b / MB, 2) for b in row] for row in zip(*kept, strict=True)
    )
    in_the_optimizer = readings[_highest(readings)].origin.module == OPTIMIZER
    return StepCurve(
        round(start / MB, 2), (*gradients,), (*activations,), (*temporaries,), in_the_optimizer
    )


def _highest(readings: Sequence[Reading]) -> int:
    return max(range(1, len(readings)), key=lambda index: readings[index].highest)


def _points(readings: Sequence[Reading], start: int) -> Iterator[tuple[int, int, int]]:
    """Yields the gradients, the activations and the temporaries, at and between the readings."""
    before, activations = readings[0], 0
    yield before.gradients, 0, 0
    for now in readings[1:]:
        if (extra := now.highest - max(before.level, now.level)) > _NOISE_BYTES:
            extra = now.highest - before.level
            new_gradients = min(extra, max(now.gradients - before.gradients, 0))
            yield before.gradients + new_gradients, activations, extra - new_gradients
        if abs(now.level - before.level) > _NOISE_BYTES:
            activations = max(now.level - start - now.gradients, 0)
            yield now.gradients, activations, 0
        before = now


def _release(held: list[tuple[Origin, int]], freed: int) -> None:
    """Takes freed bytes off an entry of that size, or else off the latest entries."""
    while freed > _NOISE_BYTES and held:
        sizes = enumerate(size for _, size in held)
        if alike := [at for at, size in sizes if abs(size - freed) < _SAME_SIZE * freed]:
            del held[alike[-1]]
            return
        origin, size = held.pop()
        if size > freed:
            held.append((origin, size - freed))
        freed -= size
