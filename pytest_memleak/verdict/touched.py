"""Corrects the live bytes where malloc's count is not the memory that a job really gains.

An arena that doubles is counted long before it is used, and a thread's stack is not counted at all.
Resident memory has both right.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .. import signals as s
from ..signals import SignalSpec
from .rules import HANDLES_PROOF
from .schedule import DENSE_STEPS
from .shape import Shape

_DOUBLINGS = 3  # It takes so many to tell them from other jumps.
_LEAST_FACTOR, _MOST_FACTOR = 1.4, 2.9  # from one block to the next
_JUMPS_SHARE = 0.6  # of the heap's growth, which they make up
_LEAST_TOUCHED_SHARE = 0.25  # of the same
_EVEN = 0.2  # Resident memory rises evenly if its margin is under this share of its rate.

Shapes = Mapping[SignalSpec, Shape]


def is_reserved_ahead(shapes: Shapes) -> bool:
    """Whether the heap grows by ever larger blocks, which resident memory fills at an even pace."""
    if s.HEAP not in shapes or s.RESIDENT not in shapes:
        return False
    heap, resident = shapes[s.HEAP], shapes[s.RESIDENT]
    settled = heap.x >= min(DENSE_STEPS, heap.x[-1])
    moves, grown = np.diff(heap.y[settled]), np.ptp(heap.y[settled])
    largest = moves[np.sort(np.argsort(moves)[-_DOUBLINGS:])]  # in their order of time
    if len(largest) < _DOUBLINGS or largest.min() <= 0 or largest.sum() < _JUMPS_SHARE * grown:
        return False
    factors = largest[1:] / largest[:-1]
    doubles = factors.min() >= _LEAST_FACTOR and factors.max() <= _MOST_FACTOR
    is_filled = _LEAST_TOUCHED_SHARE * grown <= resident.drift.rate * resident.length
    return bool(doubles and is_filled and _rises_evenly(resident))


def has_growing_stacks(shapes: Shapes) -> bool:
    """Whether threads pile up, and resident memory grows faster than the allocators say."""
    threads, resident = shapes.get(s.THREADS), shapes.get(s.RESIDENT)
    if not (threads and resident and threads.steady and threads.growth >= HANDLES_PROOF):
        return False
    counted = sum(shapes[part].drift.rate for part in (s.HEAP, s.OBJECTS) if part in shapes)
    return _rises_evenly(resident) and resident.drift.rate > counted


def by_resident_memory(shapes: Shapes, part: SignalSpec) -> dict[SignalSpec, Shape]:
    """Returns the live bytes and one `part` of them, which takes up the difference."""
    resident, live = shapes[s.RESIDENT], shapes[s.LIVE]
    counted = sum(shapes[one].y for one in (s.HEAP, s.OBJECTS) if one in shapes)
    missed = resident.y - counted - (resident.y - counted)[0]
    before = shapes[part].y if part in shapes else 0
    return {s.LIVE: replace(live, y=live.y + missed), part: replace(live, y=before + missed)}


def _rises_evenly(resident: Shape) -> bool:
    return resident.drift.margin < _EVEN * resident.drift.rate
