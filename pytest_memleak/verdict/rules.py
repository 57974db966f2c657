"""Judges one signal against a budget. There is a rule for each kind of signal.

Budgets here are in bytes a step. What a rule may conclude depends on the run's `Ending`: while the
run can go on, growth is only a reason to go on, since a cache that fills looks like a leak.
"""

import enum

import numpy as np

from ..recording import Ending
from .fit import BINS, Line
from .shape import FEWEST_RECURRING, TAIL, Shape

# This much growth is negligible whatever the budget: the interpreter's free lists and malloc's
# caches move by as much in a process that keeps nothing.
_NEGLIGIBLE_BYTES = 4096
# The same for the move between two samples, which no fit has smoothed.
_SINGLE_SAMPLE_NOISE = 4
_NEGLIGIBLE_JUMP = _SINGLE_SAMPLE_NOISE * _NEGLIGIBLE_BYTES
# Resident memory creeps by this much in a clean process, so less is not worth more steps.
NOISY_SUSPECT_BYTES = 500_000
# It moves by megabytes while malloc finds its size, so it takes this much to fail a run.
_NOISY_PROOF_BYTES = 25_000_000
# It takes this many more handles to fail a run. A pool or a loader may add fewer as it starts.
HANDLES_PROOF = 8
# Half as many are worth a mention, and are too many to be a rounding error.
HANDLES_SUSPECT = HANDLES_PROOF / 2

# Once the margin is under this share of the budget, more steps will not settle a close call.
_PRECISE_SHARE = 0.5
# A pause this many times as long as any before it is not the wait for another stair.
_LONGER_THAN_EVER = 1.5
# Growth has stopped if it pauses for this many times as long as ever, and this share of the run.
_FAR_LONGER_THAN_EVER, _SHORTEST_STOP = 3, 0.03
# A tail needs this many samples for an interval that says anything.
_FEWEST_IN_A_TAIL = 4
# Noise does not climb through this many samples in a row.
_TAKE_OFF_SAMPLES = 5
# These first steps, though at most this share of the samples, build gradients and caches.
_FIRST_STEPS = 8
_FIRST_SHARE = 0.25
# Growth is over when it has reached this share of its total.
_REACHED = 0.99
_RATE_ERROR = 0.05
# A ceiling rises steadily if each of this many parts of the window gains this share of their mean.
_CEILING_PARTS = 4
_CEILING_EVENNESS = 0.25


class Judgement(enum.Enum):
    """Where growth stands against the budget."""

    UNDER = enum.auto()
    OPEN = enum.auto()  # it is shown to be neither under nor over
    LIKELY = enum.auto()  # it is over, but that is not confirmed
    OVER = enum.auto()
    TOO_FEW = enum.auto()  # there are too few steps to say anything


def judge_exact(shape: Shape, budget: float, ending: Ending) -> Judgement:
    """Judges a counter of what is really kept. It passes only once it is shown to be under."""
    if _settled(shape, budget) or (ending is Ending.LENGTH and _ended(shape, budget)):
        return Judgement.UNDER
    line = shape.drift
    if line.low > budget and not _jumped_to_its_cap(shape, ending):
        return _over(ending)
    if ending is not Ending.LENGTH:
        return Judgement.OPEN
    if line.margin < _PRECISE_SHARE * budget:
        return Judgement.UNDER if line.rate <= budget else Judgement.LIKELY
    return Judgement.UNDER if line.high < 0 else Judgement.OPEN


def judge_noisy(shape: Shape, budget: float, ending: Ending) -> Judgement:
    """Judges resident memory. It fails only when it is clearly over, and by tens of MB."""
    if shape.drift.low <= budget or shape.growth < NOISY_SUSPECT_BYTES:
        worth_waiting = ending is Ending.NONE and _taking_off(shape, budget)
        return Judgement.OPEN if worth_waiting else Judgement.UNDER
    proven = shape.growth >= _NOISY_PROOF_BYTES
    if ending is Ending.LENGTH:
        return Judgement.OVER if proven and not _ended(shape, budget) else Judgement.UNDER
    return _over(ending) if proven and not _jumped_to_its_cap(shape, ending) else Judgement.OPEN


def judge_ceiling(shape: Shape, budget: float, ending: Ending) -> Judgement:
    """Judges reserved memory or a peak. It fails only if it sets new records all along.

    Inputs of varying size set new records too, but ever more seldom.
    """
    records = np.maximum.accumulate(shape.y)
    before_the_window = (shape.x < shape.start) | (shape.x == shape.x[0])
    gained = records[-1] - records[before_the_window].max()
    if gained <= max(budget * shape.span, NOISY_SUSPECT_BYTES):
        return Judgement.UNDER
    edges = np.linspace(shape.start, shape.x[-1], _CEILING_PARTS + 1)
    gains = np.diff(records[np.searchsorted(shape.x, edges, side="right") - 1])
    least_gain = max(budget * shape.span / _CEILING_PARTS, _CEILING_EVENNESS * gains.mean())
    if gains.min() > least_gain and gained >= _NOISY_PROOF_BYTES:
        return _over(ending)
    return Judgement.UNDER if ending is Ending.LENGTH else Judgement.OPEN


def judge_handles(shape: Shape, ending: Ending) -> Judgement:
    """Judges descriptors, threads or processes. They have no budget, so lasting growth fails."""
    first, middle, last = np.array_split(shape.y[shape.x >= shape.start], 3)
    if not len(last):
        return Judgement.UNDER
    before = min(shape.y[shape.x <= shape.start].max(), first.max())
    # One more handle keeps a run going, but only one that stays can fail it.
    now = last[-1] if ending is Ending.NONE else last.min()
    if now <= before:
        return Judgement.UNDER
    steady = first.min() < middle.min() < last.min() and last[-1] - first.min() >= HANDLES_PROOF
    if ending is Ending.LENGTH:
        return Judgement.OVER if steady and not _levelled(shape, 0, 0) else Judgement.UNDER
    return _over(ending) if steady else Judgement.OPEN


def reaches_new_high(shape: Shape, budget: float) -> bool:
    """Whether the last sample lies above all before the window, by more than the budget."""
    return shape.above_its_high(shape.start) > max(budget * shape.span, NOISY_SUSPECT_BYTES)


def bounded_growth(shape: Shape, budget: float) -> tuple[float, int] | None:
    """Finds growth that broke the budget and then ended. Returns its bytes and its last step."""
    x, tail = shape.x, TAIL * shape.length
    first = min(int(np.searchsorted(x, x[0] + _FIRST_STEPS)), int(_FIRST_SHARE * len(x)))
    lasting_rate = min(shape.drift.rate, shape.drift_since(x[-1] - tail).rate, budget)
    excess = (shape.floor - max(lasting_rate, 0) * x)[first:]
    grown = float(excess[-1] - excess[0])
    # The lasting rate is an estimate, whose error adds up over the steps that remain.
    slack = _RATE_ERROR * max(lasting_rate, 0) * (x[-1] - x[first:])
    until = x[first + int(np.argmax(excess - excess[0] + slack >= _REACHED * grown))]
    ended = (x >= until).sum() >= _FEWEST_IN_A_TAIL and x[-1] - until >= tail / 2
    broke_the_budget = grown > max(budget * (until - x[first]), NOISY_SUSPECT_BYTES)
    return (grown, int(until)) if ended and broke_the_budget else None


def stopped_at(shape: Shape, budget: float) -> int | None:
    """Returns the step at which growth that had come with every sample has stopped for good.

    A cache does that when it is full. It shows after a few samples, long before a `TAIL`.
    """
    rises = shape.rises(budget, _NEGLIGIBLE_JUMP)
    if len(rises) < BINS:
        return None
    after = shape.x >= rises[-1]
    flat_steps, longest_wait = shape.x[-1] - rises[-1], np.diff(rises).max()
    if after.sum() < _FEWEST_IN_A_TAIL or flat_steps < _FAR_LONGER_THAN_EVER * longest_wait:
        return None
    is_flat = np.ptp(shape.y[after]) <= budget * flat_steps + _NEGLIGIBLE_JUMP
    return int(rises[-1]) if is_flat and flat_steps >= _SHORTEST_STOP * shape.length else None


def _over(ending: Ending) -> Judgement:
    """Judges growth over the budget, which only a run that could have shown it to end confirms."""
    if ending is Ending.NONE:
        return Judgement.OPEN
    return Judgement.LIKELY if ending is Ending.CLOCK else Judgement.OVER


def _jumped_to_its_cap(shape: Shape, ending: Ending) -> bool:
    """Whether the run was stopped for its memory, but a jump or two may be all that there was."""
    return ending is Ending.CAP and not shape.steady


def _taking_off(shape: Shape, budget: float) -> bool:
    """Whether the last samples all climb, as growth does that began too late to tilt the drift."""
    x, y = shape.x[-_TAKE_OFF_SAMPLES:], shape.y[-_TAKE_OFF_SAMPLES:]
    return bool((np.diff(y) > budget * np.diff(x)).all() and y[-1] - y[0] >= NOISY_SUSPECT_BYTES)


def _within(line: Line, budget: float, span: float) -> bool:
    """Whether the whole interval is under the budget."""
    # A fall earns no credit: one drop of a sawtooth must not hide a leak beneath it.
    return max(line.rate, 0) + line.margin <= max(budget, _NEGLIGIBLE_BYTES / span)


def _settled(shape: Shape, budget: float) -> bool:
    """Whether the drift is under the budget, and no jump has just happened."""
    # The floor is blind to a jump in its last bin, which may be the first stair of many.
    jump = shape.above_its_high(shape.x[-1] - shape.span / BINS, since=shape.start)
    allowed = max(budget * shape.span, _NEGLIGIBLE_JUMP)
    return _within(shape.drift, budget, shape.span) and jump <= allowed


def _ended(shape: Shape, budget: float) -> bool:
    """Whether the growth in the window is over: it levelled off, or was a single jump."""
    if _levelled(shape, budget, _NEGLIGIBLE_BYTES):
        return True
    smooth = shape.without_its_one_jump()
    return smooth is not None and _settled(smooth, budget)


def _levelled(shape: Shape, budget: float, slack: float) -> bool:
    """Whether it is flat for the run's tail, and for longer than between any two earlier rises."""
    span, floor = TAIL * shape.length, shape.floor
    tail = shape.x >= shape.x[-1] - max(span, _LONGER_THAN_EVER * (shape.period or 0))
    since = shape.x[tail][0]
    if tail.sum() < _FEWEST_IN_A_TAIL or not _within(shape.drift_since(since), budget, span):
        return False
    allowed = budget * span + _SINGLE_SAMPLE_NOISE * slack + np.ptp(shape.y - floor)
    if floor[-1] - floor[tail][0] > allowed:
        return False
    rises = shape.rises(budget, slack)
    rises = rises[rises <= since]
    if len(rises) < FEWEST_RECURRING:
        return True
    return bool(shape.x[-1] - rises[-1] > _LONGER_THAN_EVER * np.diff(rises).max())
