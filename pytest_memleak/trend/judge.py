"""Say what one signal's trace means for a budget. Budgets here are per step."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from .fit import Array, Fit, fit, fit_floor

# Growth too small to be worth a run's time or a failure, whatever the budget: interpreter
# free lists and malloc's caches move by this much in a process that keeps nothing.
NEGLIGIBLE_BYTES = 4096
NOISY_SUSPECT_BYTES = 500_000
NOISY_PROOF_BYTES = 25_000_000
HANDLES_PROOF = 8


class Ending(enum.Enum):
    """Why a run stops."""

    NONE = enum.auto()  # it could go on
    LENGTH = enum.auto()  # it has had all its steps
    CLOCK = enum.auto()
    CAP = enum.auto()  # going on would endanger the process


class Call(enum.Enum):
    UNDER = enum.auto()
    OPEN = enum.auto()  # not decided
    LIKELY = enum.auto()  # over the budget, unconfirmed
    OVER = enum.auto()


@dataclass(frozen=True)
class Trend:
    """One signal's samples, and the fit from step `start` on."""

    x: Array
    y: Array
    start: float
    period: int | None
    fit: Fit

    @classmethod
    def of(cls, x: Array, y: Array, start: float, period: int | None = None) -> Trend:
        return cls(x, y, start, period, fit(x, y, start, period))

    @property
    def span(self) -> float:
        return float(self.x[-1] - self.start)

    @property
    def growth(self) -> float:
        """The fitted growth across the window."""
        return self.fit.rate * self.span

    @property
    def steady(self) -> bool:
        """Rising more evenly than a jump or two can."""
        return self.fit.margin < self.fit.rate / 2


def judge_exact(trend: Trend, budget: float, ending: Ending) -> Call:
    """For counters that read what is really kept: nothing passes until it is shown to be under."""
    if _settled(trend, budget):
        return Call.UNDER
    if ending is Ending.NONE:
        return Call.OPEN
    if ending is Ending.LENGTH and _ended(trend, budget):
        return Call.UNDER
    line = trend.fit
    if line.low > budget and (ending is not Ending.CAP or trend.steady):
        return Call.LIKELY if ending is Ending.CLOCK else Call.OVER
    if ending is not Ending.LENGTH:
        return Call.OPEN
    if line.margin < budget / 2:  # a close call that no more steps will settle
        return Call.UNDER if line.rate <= budget else Call.LIKELY
    return Call.UNDER if line.high <= budget and line.rate < -line.margin else Call.OPEN


def judge_noisy(trend: Trend, budget: float, ending: Ending) -> Call:
    """For resident and reserved memory: it counts only when clearly over, and by tens of MB."""
    if trend.fit.low <= budget or trend.growth < NOISY_SUSPECT_BYTES:
        return Call.OPEN if ending is Ending.NONE and _taking_off(trend, budget) else Call.UNDER
    proven = trend.growth >= NOISY_PROOF_BYTES
    if ending is Ending.LENGTH:
        return Call.OVER if proven and not _ended(trend, budget) else Call.UNDER
    if ending is Ending.NONE or not proven or (ending is Ending.CAP and not trend.steady):
        return Call.OPEN
    return Call.LIKELY if ending is Ending.CLOCK else Call.OVER


def judge_handles(trend: Trend, ending: Ending) -> Call:
    """For descriptors, threads and processes: they have no budget, so lasting growth fails."""
    first, middle, last = np.array_split(trend.y[trend.x >= trend.start], 3)
    before = min(trend.y[trend.x <= trend.start].max(), first.max())
    if not len(last) or (last[-1] if ending is Ending.NONE else last.min()) <= before:
        return Call.UNDER
    steady = first.min() < middle.min() < last.min() and last[-1] - first.min() >= HANDLES_PROOF
    if ending is Ending.LENGTH:
        return Call.OVER if steady and not _levelled(trend, 0, 0) else Call.UNDER
    if ending is Ending.NONE or not steady:
        return Call.OPEN
    return Call.LIKELY if ending is Ending.CLOCK else Call.OVER


def reaches_new_high(trend: Trend, budget: float) -> bool:
    """Whether the last sample tops everything before the window by more than the budget allows."""
    before = trend.y[trend.x <= trend.start].max()
    return bool(trend.y[-1] - before > max(budget * trend.span, NOISY_SUSPECT_BYTES))


def bounded_growth(trend: Trend, budget: float) -> tuple[float, int] | None:
    """How much a signal grew after its first steps and until when, if that broke the budget."""
    x, floor = trend.x, _floor(trend.y)
    first = min(int(np.searchsorted(x, x[0] + 8)), len(x) // 4)
    tail = x >= x[-1] - (x[-1] - x[0]) / 5
    lasting = min(trend.fit.rate, fit_floor(x[tail], trend.y[tail]).rate, budget)
    excess = floor - max(lasting, 0) * x
    grown = float(excess[-1] - excess[first])
    if grown < NOISY_SUSPECT_BYTES:
        return None
    until = first + int(np.argmax(excess[first:] >= excess[-1] - grown / 100))
    ended = (x > x[until]).sum() >= 3 and x[-1] - x[until] >= (x[-1] - x[0]) / 10
    return (grown, int(x[until])) if ended and grown > budget * (x[until] - x[first]) else None


def _taking_off(trend: Trend, budget: float) -> bool:
    """Whether the last samples all climb: growth that began too late to tilt the fit."""
    x, y = trend.x[-5:], trend.y[-5:]
    return bool((np.diff(y) > budget * np.diff(x)).all() and y[-1] - y[0] >= NOISY_SUSPECT_BYTES)


def _floor(y: Array) -> Array:
    """At each sample, the memory that was never given back afterwards."""
    return np.minimum.accumulate(y[::-1])[::-1]


def _within(line: Fit, budget: float, span: float) -> bool:
    # A fall earns no credit: one drop of a sawtooth must not hide a leak beneath it.
    return max(line.rate, 0) + line.margin <= max(budget, NEGLIGIBLE_BYTES / span)


def _settled(trend: Trend, budget: float) -> bool:
    if not _within(trend.fit, budget, trend.span):
        return False
    # The floor is blind to a jump in its last bin, which may be the first stair of many.
    earlier = (trend.x >= trend.start) & (trend.x <= trend.x[-1] - trend.span / 8)
    allowed = max(budget * trend.span, 4 * NEGLIGIBLE_BYTES)
    return bool(not earlier.any() or trend.y[-1] - trend.y[earlier].max() <= allowed)


def _ended(trend: Trend, budget: float) -> bool:
    """Whether the growth in the window is over: it levelled off, or was a single jump."""
    return _levelled(trend, budget, NEGLIGIBLE_BYTES) or _one_jump(trend, budget)


def _levelled(trend: Trend, budget: float, slack: float) -> bool:
    """Flat for the last fifth of the run, and for longer than between any two earlier rises."""
    x, floor = trend.x, _floor(trend.y)
    span = x[-1] - x[0]
    rises = x[1:][np.diff(floor) > budget * np.diff(x) + slack]
    rises = rises[rises > x[0] + span / 10]
    tail = x >= x[-1] - max(span / 5, 1.5 * (trend.period or 0))
    if tail.sum() < 4 or not _within(fit_floor(x[tail], trend.y[tail]), budget, span / 5):
        return False
    rises = rises[rises <= x[tail][0]]
    if floor[-1] - floor[tail][0] > budget * span / 5 + 4 * slack + np.ptp(trend.y - floor):
        return False
    return len(rises) < 2 or bool(x[-1] - rises[-1] > 1.5 * np.diff(rises).max())


def _one_jump(trend: Trend, budget: float) -> bool:
    x, y = trend.x, trend.y
    late = x[1:] > x[0] + (x[-1] - x[0]) / 10
    moves = np.where(late, np.diff(y), 0)
    at = int(np.argmax(np.abs(moves)))
    if np.count_nonzero(moves * np.sign(moves[at]) > abs(moves[at]) / 3) != 1:
        return False
    without = y - moves[at] * (x > x[at])
    return _settled(Trend.of(x, without, trend.start, trend.period), budget)
