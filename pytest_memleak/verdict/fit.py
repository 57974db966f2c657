"""Fits a line, with a 99% interval, to the floor of a memory trace.

Throughout, `x` holds the sampled steps and `y` a signal's values at them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..recording import Array

Indices = NDArray[np.int64]

# Two samples give a line, and a third gives it an interval.
FEWEST_SAMPLES = 3
# This many bins are enough for an interval, and few enough for each to hold a quiet sample.
BINS = 8
# The share of a run that is warm-up. It is under half, so a staircase has a stair in the rest.
WINDOW_OPENS = 0.4
# A phase can be compared with itself only if the window holds this many periods.
PERIODS_IN_WINDOW = 2
# A period is split into this many bins, if there are fewer periods than `BINS`.
_PHASES = 4
# Binning by period must leave this many bins beyond one for each phase, to have an interval.
_FEWEST_SPARE_BINS = 3
# Which sample is lowest depends on the slope, and the slope on them, so the fit is repeated.
_REFITS = 3
# Student's t, two-sided 99%, for 1 to 15 degrees of freedom.
_T99 = (63.66, 9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11, 3.05, 3.01, 2.98, 2.95)
# Neighbouring bins still share some noise. This much wider, the interval keeps its 99% for noise
# whose correlation halves within half a bin.
_CORRELATION_ALLOWANCE = 1.45
_NO_BIN = -1


class Line(NamedTuple):
    """A fitted rate of growth, with its interval."""

    rate: float  # per step
    margin: float  # half the interval
    level: float  # the line's value at the last sample
    cycle: float | None = None  # steps between stairs or teeth, if the trace has them

    @property
    def low(self) -> float:
        return self.rate - self.margin

    @property
    def high(self) -> float:
        return self.rate + self.margin


def window_start(x: Array, period: int | None = None) -> float:
    """Returns the step from which a trace is fitted. What comes before it is warm-up."""
    length = x[-1] - x[0]
    start = x[0] + WINDOW_OPENS * length
    if period and length >= PERIODS_IN_WINDOW * period:
        start = min(start, x[-1] - PERIODS_IN_WINDOW * period)
    return float(min(start, x[max(len(x) - FEWEST_SAMPLES, 0)]))


def fit_floor(x: Array, y: Array, period: int | None = None) -> Line:
    """Splits the samples into bins, and fits a line through the lowest of each.

    Temporaries only ever add to memory, so the floor is what is kept. Bins lie far apart, which
    leaves their errors nearly independent even where those of single samples are not.
    """
    if len(x) < FEWEST_SAMPLES:
        return Line(0.0, math.inf, float(y[-1]))
    if not np.ptp(y):
        return Line(0.0, 0.0, float(y[-1]))
    bins, phases = _bins_by_period(x, period) or (_even_bins(x), 1)
    binned = bins != _NO_BIN
    x, y, bins = x[binned], y[binned], bins[binned]
    first_of_each_bin = np.flatnonzero(np.diff(np.sort(bins), prepend=-1))
    rate = 0.0
    for _ in range(_REFITS):
        lowest = np.lexsort((y - rate * x, bins))[first_of_each_bin]
        rate, margin = _regress(x[lowest], y[lowest], bins[lowest] % phases)
    return Line(rate, margin, float(np.mean(y[lowest] + rate * (x[-1] - x[lowest]))))


def _even_bins(x: Array) -> Indices:
    """Returns each sample's bin, where all bins span the same number of steps."""
    if len(x) <= BINS:
        return np.arange(len(x), dtype=np.int64)
    age = x[-1] - x
    return np.asarray(np.minimum(age * BINS // age[0], BINS - 1), dtype=np.int64)


def _bins_by_period(x: Array, period: int | None) -> tuple[Indices, int] | None:
    """Returns each sample's bin and the bins to a period, or None if there are too few periods.

    Bins are counted back from the end, and the samples of an incomplete period get none.
    """
    age = x[-1] - x
    periods = int((age[0] + np.diff(x).max()) // period) if period else 0
    if not period or periods < PERIODS_IN_WINDOW:
        return None
    periods_per_bin = max(periods // BINS, 1)
    phases = _PHASES if periods < BINS else 1
    bins = (age * phases // (period * periods_per_bin)).astype(np.int64)
    bins[bins >= periods // periods_per_bin * phases] = _NO_BIN
    used = np.unique(bins[bins != _NO_BIN])
    spare = len(used) - len(np.unique(used % phases))
    return (bins, phases) if spare >= _FEWEST_SPARE_BINS else None


def _regress(x: Array, y: Array, phase: Indices) -> tuple[float, float]:
    """Returns the slope and its margin, by least squares with an intercept for each phase."""
    count = np.bincount(phase)
    dx = x - np.bincount(phase, x)[phase] / count[phase]
    dy = y - np.bincount(phase, y)[phase] / count[phase]
    freedom = len(x) - int(np.count_nonzero(count)) - 1
    spread = float((dx * dx).sum())
    if freedom < 1 or not spread:
        return 0.0, math.inf
    rate = float((dx * dy).sum()) / spread
    error = math.sqrt(float(((dy - rate * dx) ** 2).sum()) / freedom / spread)
    return rate, _CORRELATION_ALLOWANCE * _T99[min(freedom, len(_T99)) - 1] * error


def thin(y: Array, most: int) -> Indices:
    """Picks at most `most` samples to keep: both ends, and each stretch's lowest and highest."""
    if not np.ptp(y):
        return np.unique([0, len(y) - 1])
    if len(y) <= most:
        return np.arange(len(y), dtype=np.int64)
    parts = np.array_split(np.arange(len(y)), (most - 2) // 2)
    extremes = [part[pick(y[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([0, len(y) - 1, *extremes])
