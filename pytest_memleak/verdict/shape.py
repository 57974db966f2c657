"""Describes one signal: it drifts along a line, and now and then it jumps.

The *window* is the later part of a run, which is fitted. A *jump* is a move between two samples
that stands out from the others. Jumps that recur make a *staircase* if they go up, and a *sawtooth*
if they go down after a climb.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..recording import Array
from .fit import BINS, Indices, Line, fit_floor

# Shares of a run. Any process jumps about as it starts, and may be irregular for a while after.
_START_UP = 0.1
_SETTLING = 0.2
# The last share of a run, which shows whether growth has ended.
TAIL = 0.2

# A jump is at least this share of the largest move, and this many times the median move.
_JUMP_SHARE_OF_LARGEST = 1 / 3
_JUMP_TIMES_NOISE = 10
# Jumps recur if there are this many, over this share of the run. Closer together, they are a burst.
FEWEST_RECURRING = 2
_RECURRING_SHARE = 0.3
# They have ceased after this many times the longest wait between two of them.
_OVERDUE = 1.25
# With fewer samples than this, the usual pace is too uncertain to tell jumps from it.
_SAMPLES_FOR_JUMPS = 2 * BINS

# A rise is no trend if this many moves make up this share of it.
_FEW_JUMPS, _NEARLY_ALL = 3, 0.75

# A tooth climbs between this share of its samples, at its pace within this factor. Noise rises
# between half of its samples at most, and never at one pace.
_CLIMBING_SHARE = 0.55
_PACE_TOLERANCE = 1.6
# An uneven tooth has this many rises for its one drop, which noise all but never has.
_RISES_PER_TOOTH = 5
# After a drop there must be this many rises, or the drop was the end of the growth.
_RISES_AFTER_A_DROP = 2
# The drops free at least this share of what was gained.
_FREED_SHARE = 0.5
# A move of under this share of a tooth's pace or height is flat.
_FLAT = 0.25
# A rise of under this share of the steepest is noise, and has no say in the pace.
_NOISE_SHARE_OF_STEEPEST = 0.025

# A parabola leaves this share of what a line cannot explain. A kink or a random walk leaves more.
_OFF_THE_PARABOLA = 0.02


class Bend(NamedTuple):
    """How a rate rises during a run, as it does where ever larger things are kept."""

    size: float  # by which the rate rises at each step
    step: float  # at which the rate is the fitted one


STRAIGHT = Bend(0, 0)


class Sawtooth(NamedTuple):
    """Memory that climbs and is freed at once, again and again."""

    rate: float  # per step, while it climbs
    cycle: float  # steps from one drop to the next


class Moves(NamedTuple):
    """What happens from each sample to the next, beyond the usual pace."""

    x: Array
    y: Array
    pace: float  # per step
    sizes: Array

    @classmethod
    def of(cls, x: Array, y: Array, pace: float | None = None) -> Moves:
        """Measures the moves against `pace`, which by default is the median slope."""
        if pace is None:
            pace = float(np.median(np.diff(y) / np.diff(x))) if len(x) > 1 else 0.0
        return cls(x, y, pace, np.diff(y) - pace * np.diff(x))

    @property
    def slopes(self) -> Array:
        return np.diff(self.y) / np.diff(self.x)

    def jumps(self, least: float = 0) -> Array:
        """Returns the sizes, with zero for each move that is no jump."""
        threshold = max(least, np.abs(self.sizes).max(initial=0) * _JUMP_SHARE_OF_LARGEST)
        return np.where(np.abs(self.sizes) > threshold, self.sizes, 0)


@dataclass(frozen=True, eq=False)
class Shape:
    """One signal's values `y` at the steps `x`, of which those from `start` on are fitted."""

    x: Array
    y: Array
    start: float
    period: int | None = None

    @cached_property
    def drift(self) -> Line:
        """The tighter of two lines: through the window's floor, or through recurring jumps."""
        inside = self.x >= self.start
        floor = fit_floor(self.x[inside], self.y[inside], self.period)
        cyclic = self._through_jumps()
        return cyclic if cyclic and cyclic.margin < floor.margin else floor

    @property
    def length(self) -> float:
        """The steps from the first sample to the last."""
        return float(self.x[-1] - self.x[0])

    @property
    def span(self) -> float:
        """The steps in the window."""
        return float(self.x[-1] - self.start)

    @property
    def growth(self) -> float:
        """What the drift adds over the window."""
        return self.drift.rate * self.span

    @property
    def steady(self) -> bool:
        """Whether it rises more evenly than a jump or two can."""
        return self.drift.margin < self.drift.rate / 2

    @property
    def lasting_rate(self) -> float:
        """The rate that can be expected of further steps. A jump distorts an unsteady drift."""
        if self.steady:
            return self.drift.rate
        return max(self.drift.low, self._window_moves.pace, 0)

    @property
    def largest_jump(self) -> float:
        """The most that the window has moved between two samples, beyond its usual pace."""
        return float(np.abs(self._window_moves.sizes).max(initial=0))

    @cached_property
    def _window_moves(self) -> Moves:
        inside = self.x >= self.start
        return Moves.of(self.x[inside], self.y[inside])

    @property
    def rises_in_a_few_jumps(self) -> bool:
        """Whether nearly all that the window has gained came in a few of its many moves."""
        gains = np.sort(np.diff(self.floor)[self.x[1:] > self.start])
        return len(gains) >= BINS and bool(gains[-_FEW_JUMPS:].sum() >= _NEARLY_ALL * gains.sum())

    @property
    def floor(self) -> Array:
        """At each sample, the memory that was never given back afterwards."""
        return np.minimum.accumulate(self.y[::-1])[::-1]

    @property
    def bend(self) -> Bend:
        """How the rate rises if the window is a parabola, and otherwise `STRAIGHT`."""
        x, y = self.x[self.x >= self.start], self.y[self.x >= self.start]
        if len(x) < BINS:
            return STRAIGHT
        # The line is taken out of both the values and the square, and one is fitted to the other.
        u, y = x - x.mean(), y - y.mean()
        slope, skew = ((values * u).sum() / (u * u).sum() for values in (y, u * u))
        residual, square = y - slope * u, u * u - (u * u).mean() - skew * u
        factor = (residual * square).sum() / (square * square).sum()
        unexplained = ((residual - factor * square) ** 2).sum()
        if factor <= 0 or unexplained > _OFF_THE_PARABOLA * (residual**2).sum():
            return STRAIGHT
        step = x.mean() + (self.drift.rate - slope + factor * skew) / (2 * factor)
        return Bend(float(2 * factor), float(step))

    def drift_since(self, step: float) -> Line:
        return fit_floor(self.x[self.x >= step], self.y[self.x >= step])

    def above_its_high(self, until: float, since: float = 0) -> float:
        """Returns how far the last sample lies above all of those from `since` to `until`."""
        earlier = self.y[(self.x >= since) & (self.x <= until)]
        return float(self.y[-1] - earlier.max()) if len(earlier) else 0.0

    def rises(self, pace: float, slack: float) -> Array:
        """Returns the steps, past start-up, by which the floor had risen faster than `pace`."""
        late = self.x[1:] > self.x[0] + _START_UP * self.length
        rose = np.diff(self.floor) > pace * np.diff(self.x) + slack
        return np.compress(late & rose, self.x[1:])

    def without_its_one_jump(self) -> Shape | None:
        """Takes out the largest jump past start-up. Returns None if others go the same way."""
        since = np.searchsorted(self.x, self.x[0] + _START_UP * self.length, "right") - 1
        moves = Moves.of(self.x[since:], self.y[since:])
        jumps = moves.jumps()
        at = int(np.argmax(np.abs(jumps)))
        if np.count_nonzero(jumps * jumps[at] > 0) != 1:
            return None
        return replace(self, y=self.y - jumps[at] * (self.x > moves.x[at]))

    def sawtooth(self, least_height: float, until: float) -> Sawtooth | None:
        """Looks for teeth of at least `least_height` in the steps up to `until`."""
        inside = (self.x > 0) & (self.x <= until)
        x, y = self.x[inside], self.y[inside]
        slopes = np.diff(y) / np.diff(x)
        if len(x) <= BINS or slopes.max() <= 0:
            return None
        pace = float(np.median(slopes[slopes > slopes.max() * _NOISE_SHARE_OF_STEEPEST]))
        moves = Moves.of(x, y, pace)
        drops = np.flatnonzero((moves.jumps(least_height) < 0) & (slopes < 0))
        if not _is_freed_and_climbs_again(moves, drops):
            return None
        if not (_climbs_evenly(moves) or _falls_only_to_its_base(moves, drops)):
            return None
        cycle = np.diff(x[drops]).mean() if len(drops) > 1 else -moves.sizes[drops[0]] / pace
        return Sawtooth(pace, float(cycle))

    def _through_jumps(self) -> Line | None:
        """Fits the samples just after each drop of a sawtooth, or each rise of a staircase."""
        settled = self.x >= self.x[0] + _SETTLING * self.length
        if settled.sum() < _SAMPLES_FOR_JUMPS:
            return None
        x, y, pace, sizes = moves = Moves.of(self.x[settled], self.y[settled])
        noise = _JUMP_TIMES_NOISE * float(np.median(np.abs(sizes)))
        after = _samples_after(moves.jumps(noise))
        if len(after) < FEWEST_RECURRING:
            return None
        first, last, waits = after[0], after[-1], np.diff(x[after])
        covered = x[last] - x[first]
        if covered < _RECURRING_SHARE * self.length or x[-1] - x[last] > _OVERDUE * waits.max():
            return None
        rate = float((y[last] - y[first]) / covered)
        scatter = np.ptp(y[after] - rate * x[after])
        # A jump is seen up to one gap between samples late, which also scatters regular ones.
        lateness = max(abs(rate), abs(pace)) * np.diff(x)[after - 1].max()
        margin = float((max(lateness, scatter) + noise) / covered)
        level = float(y[last] + rate * (x[-1] - x[last]))
        return Line(rate, margin, level, float(waits.mean()))


def _samples_after(jumps: Array) -> Indices:
    """Returns the sample after each drop or, if there are no drops, after each rise."""
    after = np.flatnonzero(jumps < 0 if (jumps < 0).any() else jumps) + 1
    # A jump that is spread over neighbouring samples counts once, where it ends.
    return np.compress(np.diff(after, append=len(jumps) + 3) > 1, after)


def _rising(moves: Moves) -> Indices:
    return np.flatnonzero(moves.slopes > moves.pace / _PACE_TOLERANCE)


def _is_freed_and_climbs_again(moves: Moves, drops: Indices) -> bool:
    if not len(drops) or (_rising(moves) >= drops[0]).sum() < _RISES_AFTER_A_DROP:
        return False
    gained = moves.pace * (moves.x[drops[-1] + 1] - moves.x[0])
    return bool(-moves.sizes[drops].sum() >= _FREED_SHARE * gained)


def _climbs_evenly(moves: Moves) -> bool:
    at_its_pace = (moves.slopes[_rising(moves)] < moves.pace * _PACE_TOLERANCE).sum()
    return bool(at_its_pace / len(moves.sizes) >= _CLIMBING_SHARE)


def _falls_only_to_its_base(moves: Moves, drops: Indices) -> bool:
    """Recognises the short teeth of a DataLoader worker, which fetching ahead makes uneven."""
    x, y = moves.x, moves.y
    falls = (moves.slopes < -moves.pace * _FLAT) & (x[1:] > _START_UP * x[-1])
    if not falls.sum() <= len(drops) <= len(_rising(moves)) / _RISES_PER_TOOTH:
        return False
    bases = np.setdiff1d([0, *(drops + 1)], drops)  # the first sample may be a spike of start-up
    return bool(np.ptp(y[bases]) < np.ptp(y) * _FLAT)
