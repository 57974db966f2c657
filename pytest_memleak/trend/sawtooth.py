"""Recognise memory that climbs steadily and is freed all at once, again and again."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .fit import Array

# Lower teeth would not matter even at a thousand times their length.
_LEAST_HEIGHT_BYTES = 1_000_000
# Noise rises between half of its samples at most, and never at one pace.
_CLIMBING_SHARE = 0.55
_PACE_TOLERANCE = 1.6
_FEWEST_INTERVALS = 8


class Sawtooth(NamedTuple):
    rate: float  # bytes a step, while it climbs
    cycle: float  # steps from one drop to the next


def find(x: Array, y: Array, budget: float, period: int | None) -> Sawtooth | None:
    """Short teeth show only at the start of a run, where samples lie closest."""
    lengths = {x[-1], x[-1] / 4, *([2 * period + 1] if period else [])}
    for length in sorted(lengths, reverse=True):
        inside = (x > 0) & (x <= length)
        if (tooth := _teeth(x[inside], y[inside])) and tooth.rate > budget:
            return tooth
    return None


def _teeth(x: Array, y: Array) -> Sawtooth | None:
    gaps, moves = np.diff(x), np.diff(y)
    if len(gaps) < _FEWEST_INTERVALS or not (moves > 0).any():
        return None
    slopes = moves / gaps
    rate = float(np.median(slopes[moves > 0]))
    climbing = (slopes > rate / _PACE_TOLERANCE) & (slopes < rate * _PACE_TOLERANCE)
    freed = rate * gaps - moves
    drops = np.flatnonzero((moves < 0) & (freed > max(_LEAST_HEIGHT_BYTES, freed.max() / 3)))
    # It must climb again after a drop, or it was a buffer that filled once.
    if climbing.mean() < _CLIMBING_SHARE or not len(drops) or climbing[drops[0] :].sum() < 2:
        return None
    if freed[drops].sum() < rate * (x[drops[-1] + 1] - x[0]) / 2:
        return None  # most of it is kept
    spacing = np.diff(x[drops]).mean() if len(drops) > 1 else freed[drops[0]] / rate
    return Sawtooth(rate, float(spacing))
