"""A signal's shape: it drifts along a line, and now and then it jumps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..recording import Array
from .fit import BINS, Line, fit_floor

# Shares of a run.
_START_UP = 0.1  # any process jumps about in this much
_SETTLING = 0.2  # and may be irregular for this much
TAIL = 0.2  # what "by now" means
_RECURRING = 0.3  # jumps that span less are one burst
# A jump stands out from the other moves, and from the noise.
_OF_THE_LARGEST = 1 / 3
_TIMES_NOISE = 10
_OVERDUE = 1.25  # times the longest wait between jumps, after which they have ceased
# Noise rises between half of its samples at most, and never at one pace.
_CLIMBING_SHARE = 0.55
_PACE_TOLERANCE = 1.6
_RISES_TO_A_TOOTH = 5  # in a row, which noise all but never has
_FLAT = 0.25  # of a tooth's pace or height
_OFF_THE_PARABOLA = 0.02  # of what a line leaves unexplained; a kink or a random walk leaves more


class Bend(NamedTuple):
    size: float  # by which the rate rises at each step
    step: float  # at which the rate is the drift's


STRAIGHT = Bend(0, 0)


class Moves(NamedTuple):
    """What happens between samples, beyond the usual pace."""

    x: Array
    y: Array
    pace: float  # per step
    sizes: Array  # from each sample to the next

    @classmethod
    def of(cls, x: Array, y: Array) -> Moves:
        pace = float(np.median(np.diff(y) / np.diff(x))) if len(x) > 1 else 0.0
        return cls(x, y, pace, np.diff(y) - pace * np.diff(x))

    def jumps(self, least: float = 0) -> Array:
        """The sizes, with zero for all that are no jump."""
        bar = max(least, np.abs(self.sizes).max(initial=0) * _OF_THE_LARGEST)
        return np.where(np.abs(self.sizes) > bar, self.sizes, 0)


class Sawtooth(NamedTuple):
    rate: float  # per step, while it climbs
    cycle: float  # steps from one drop to the next


@dataclass(frozen=True, eq=False)
class Shape:
    x: Array
    y: Array
    start: float  # of the fitted window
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
        return float(self.x[-1] - self.x[0])

    @property
    def span(self) -> float:
        """Of the window."""
        return float(self.x[-1] - self.start)

    @property
    def growth(self) -> float:
        return self.drift.rate * self.span

    @property
    def steady(self) -> bool:
        """Rising more evenly than a jump or two can."""
        return self.drift.margin < self.drift.rate / 2

    @property
    def floor(self) -> Array:
        """At each sample, the memory that was never given back afterwards."""
        return np.minimum.accumulate(self.y[::-1])[::-1]

    @property
    def bend(self) -> Bend:
        """If the window is a parabola, as it is where ever larger things are kept."""
        x, y = self.x[self.x >= self.start], self.y[self.x >= self.start]
        if len(x) < BINS:
            return STRAIGHT
        u, y = x - x.mean(), y - y.mean()
        slope, skew = ((v * u).sum() / (u * u).sum() for v in (y, u * u))
        rest, curve = y - slope * u, u * u - (u * u).mean() - skew * u
        half = (rest * curve).sum() / (curve * curve).sum()
        if half <= 0 or ((rest - half * curve) ** 2).sum() > _OFF_THE_PARABOLA * (rest**2).sum():
            return STRAIGHT
        at = x.mean() + (self.drift.rate - slope + half * skew) / (2 * half)
        return Bend(float(2 * half), float(at))

    def drift_since(self, step: float) -> Line:
        return fit_floor(self.x[self.x >= step], self.y[self.x >= step])

    def above_its_high(self, until: float, since: float = 0) -> float:
        """How far the last sample lies above all of those from `since` to `until`."""
        earlier = self.y[(self.x >= since) & (self.x <= until)]
        return float(self.y[-1] - earlier.max()) if len(earlier) else 0.0

    def rises(self, pace: float, slack: float) -> Array:
        """The steps, past start-up, by which the floor had risen faster than `pace`."""
        late = self.x[1:] > self.x[0] + _START_UP * self.length
        return np.compress(
            late & (np.diff(self.floor) > pace * np.diff(self.x) + slack), self.x[1:]
        )

    def without_its_one_jump(self) -> Shape | None:
        since = np.searchsorted(self.x, self.x[0] + _START_UP * self.length, "right") - 1
        moves = Moves.of(self.x[since:], self.y[since:])
        jumps = moves.jumps()
        at = int(np.argmax(np.abs(jumps)))
        if np.count_nonzero(jumps * jumps[at] > 0) != 1:
            return None
        return replace(self, y=self.y - jumps[at] * (self.x > moves.x[at]))

    def sawtooth(self, least_height: float, until: float) -> Sawtooth | None:
        """Whether it climbs at one pace and is freed at once, again and again."""
        inside = (self.x > 0) & (self.x <= until)
        x, y = self.x[inside], self.y[inside]
        slopes = np.diff(y) / np.diff(x)
        if len(x) <= BINS or slopes.max() <= 0:
            return None
        pace = float(np.median(slopes[slopes > slopes.max() * _FLAT / 10]))
        sizes = np.diff(y) - pace * np.diff(x)
        drops = np.flatnonzero((Moves(x, y, pace, sizes).jumps(least_height) < 0) & (slopes < 0))
        rising = slopes > pace / _PACE_TOLERANCE
        # It must climb again after a drop, and most of what it gained must be freed.
        if not len(drops) or rising[drops[0] :].sum() < 2:
            return None
        if -sizes[drops].sum() < pace * (x[drops[-1] + 1] - x[0]) / 2:
            return None
        even = (rising & (slopes < pace * _PACE_TOLERANCE)).mean() >= _CLIMBING_SHARE
        # A worker fetches ahead, so its short teeth are rounded. Yet they fall only to the ground.
        falls = (slopes < -pace * _FLAT) & (x[1:] > _START_UP * x[-1])
        few = falls.sum() <= len(drops) <= rising.sum() / _RISES_TO_A_TOOTH
        ground = np.setdiff1d([0, *(drops + 1)], drops)  # it may begin on a start-up's spike
        grounded = few and np.ptp(y[ground]) < np.ptp(y) * _FLAT
        spacing = np.diff(x[drops]).mean() if len(drops) > 1 else -sizes[drops[0]] / pace
        return Sawtooth(pace, float(spacing)) if even or grounded else None

    def _through_jumps(self) -> Line | None:
        """The line through the samples just after each drop of a sawtooth or rise of a stair."""
        recent = self.x >= self.x[0] + _SETTLING * self.length
        if recent.sum() < 2 * BINS:
            return None
        x, y, pace, sizes = moves = Moves.of(self.x[recent], self.y[recent])
        noise = _TIMES_NOISE * float(np.median(np.abs(sizes)))
        jumps = moves.jumps(noise)
        at = np.flatnonzero(jumps < 0 if (jumps < 0).any() else jumps) + 1
        at = at[np.diff(at, append=len(x) + 2) > 1]  # a move over two samples lands once
        if len(at) < 2:
            return None
        covered, spacing = x[at[-1]] - x[at[0]], np.diff(x[at])
        if covered < _RECURRING * self.length or x[-1] - x[at[-1]] > _OVERDUE * spacing.max():
            return None
        rate = float((y[at[-1]] - y[at[0]]) / covered)
        scatter = np.ptp(y[at] - rate * x[at])
        # A landing is seen up to one gap late, which is also what scatters regular ones.
        lateness = max(abs(rate), abs(pace)) * np.diff(x)[at - 1].max()
        margin = float((max(lateness, scatter) + noise) / covered)
        level = float(y[at[-1]] + rate * (x[-1] - x[at[-1]]))
        return Line(rate, margin, level, float(spacing.mean()))
