"""Fit a line, with a 99% interval, to the floor of a memory trace."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..recording import Array

BINS = 8  # enough for an interval, and few enough to hold a quiet sample each
PHASES = 4  # bins to a period, where there are fewer periods than bins
_REFITS = 3  # which sample is lowest depends on the slope, and the slope on them
# The window opens before the middle of the run, so a staircase always has a stair inside it.
WINDOW_OPENS = 0.4
# Student's t, two-sided 99%, for 1 to 15 degrees of freedom.
T99 = (63.66, 9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11, 3.05, 3.01, 2.98, 2.95)
# Neighbouring bins still share some noise. This much wider, the interval keeps its 99% for noise
# whose correlation halves within half a bin.
CORRELATION_ALLOWANCE = 1.45


class Line(NamedTuple):
    rate: float  # per step
    margin: float  # half the interval
    level: float  # the line at the last sample
    cycle: float | None = None  # steps between stairs or teeth, if the trace has them

    @property
    def low(self) -> float:
        return self.rate - self.margin

    @property
    def high(self) -> float:
        return self.rate + self.margin


def window_start(x: Array, period: int | None = None) -> float:
    """The step from which a trace is fitted; what comes before is warm-up."""
    span = x[-1] - x[0]
    start = x[0] + WINDOW_OPENS * span
    if period and span >= 2 * period:
        start = min(start, x[-1] - 2 * period)
    return float(min(start, x[max(len(x) - 3, 0)]))


def fit_floor(x: Array, y: Array, period: int | None = None) -> Line:
    """Regress on the lowest sample of each bin.

    Temporaries only ever add to memory, so the floor is what is kept. Bins lie far apart, which
    leaves their errors nearly independent even where those of single samples are not.
    """
    if len(x) < 3:
        return Line(0.0, math.inf, float(y[-1]))
    if not np.ptp(y):
        return Line(0.0, 0.0, float(y[-1]))
    bins, phases = _bins(x, period)
    x, y, bins = x[bins >= 0], y[bins >= 0], bins[bins >= 0]
    leaders = np.flatnonzero(np.diff(np.sort(bins), prepend=-1))
    rate = 0.0
    for _ in range(_REFITS):
        lowest = np.lexsort((y - rate * x, bins))[leaders]
        rate, margin = _regress(x[lowest], y[lowest], bins[lowest] % phases)
    return Line(rate, margin, float(np.mean(y[lowest] + rate * (x[-1] - x[lowest]))))


def _bins(x: Array, period: int | None) -> tuple[NDArray[np.int64], int]:
    """Each sample's bin, counted back from the end (-1 leaves it out), and bins per period."""
    age = x[-1] - x
    periods = int((age[0] + np.diff(x).max()) // period) if period else 0
    if period and periods >= 2:
        whole = max(periods // BINS, 1)
        phases = PHASES if periods < BINS else 1
        bins = (age * phases // (period * whole)).astype(np.int64)
        bins[bins >= periods // whole * phases] = -1
        used = np.unique(bins[bins >= 0])
        if len(used) - len(np.unique(used % phases)) >= 3:
            return bins, phases
    if len(x) <= BINS:
        return np.arange(len(x), dtype=np.int64), 1
    return np.minimum(age * BINS // age[0], BINS - 1).astype(np.int64), 1


def _regress(x: Array, y: Array, phase: NDArray[np.int64]) -> tuple[float, float]:
    """Least squares with one slope, and an intercept for each phase."""
    count = np.bincount(phase)
    dx = x - np.bincount(phase, x)[phase] / count[phase]
    dy = y - np.bincount(phase, y)[phase] / count[phase]
    freedom = len(x) - int(np.count_nonzero(count)) - 1
    spread = float((dx * dx).sum())
    if freedom < 1 or not spread:
        return 0.0, math.inf
    rate = float((dx * dy).sum()) / spread
    error = math.sqrt(float(((dy - rate * dx) ** 2).sum()) / freedom / spread)
    return rate, CORRELATION_ALLOWANCE * T99[min(freedom, len(T99)) - 1] * error


def thin(y: Array, most: int) -> NDArray[np.int64]:
    """Indices of at most `most` samples: both ends, and each stretch's lowest and highest."""
    if not np.ptp(y):
        return np.unique([0, len(y) - 1])
    if len(y) <= most:
        return np.arange(len(y), dtype=np.int64)
    parts = np.array_split(np.arange(len(y)), (most - 2) // 2)
    extremes = [part[pick(y[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([0, len(y) - 1, *extremes])
