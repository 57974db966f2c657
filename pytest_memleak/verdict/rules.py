"""Say what one signal's shape means for a budget. Budgets here are per step."""

import enum

import numpy as np

from ..recording import Ending
from .fit import BINS, Line
from .shape import TAIL, Shape

# Growth too small to be worth a run's time or a failure, whatever the budget: interpreter
# free lists and malloc's caches move by this much in a process that keeps nothing.
_NEGLIGIBLE_BYTES = 4096
_NEGLIGIBLE_JUMP = 4 * _NEGLIGIBLE_BYTES  # the same from one sample to another, with no fit
NOISY_SUSPECT_BYTES = 500_000  # resident memory creeps by this much in a clean process
_NOISY_PROOF_BYTES = 25_000_000  # and malloc finding its size moves it by megabytes
HANDLES_PROOF = 8  # a pool or a loader may add fewer as it starts
_LONGER_THAN_EVER = 1.5  # a pause this much longer than any before is no tread of a staircase
_FEWEST_IN_A_TAIL = 4  # samples, for an interval that says anything
_TAKE_OFF_SAMPLES = 5  # noise does not climb through this many
_FIRST_STEPS = 8  # they build gradients and caches, which is no news
_PARTS = 4  # of a window, in each of which a ceiling must rise
_REACHED = 0.99  # of a rise, for it to be over


class Judgement(enum.Enum):
    UNDER = enum.auto()
    OPEN = enum.auto()  # not decided
    LIKELY = enum.auto()  # over the budget, unconfirmed
    OVER = enum.auto()
    TOO_FEW = enum.auto()  # steps, to say anything


def judge_exact(shape: Shape, budget: float, ending: Ending) -> Judgement:
    """For counters that read what is really kept: nothing passes until it is shown to be under."""
    if _settled(shape, budget) or (ending is Ending.LENGTH and _ended(shape, budget)):
        return Judgement.UNDER
    line = shape.drift
    if line.low > budget and (ending is not Ending.CAP or shape.steady):
        return _over(ending)
    if ending is not Ending.LENGTH:
        return Judgement.OPEN
    if line.margin < budget / 2:  # a close call that no more steps will settle
        return Judgement.UNDER if line.rate <= budget else Judgement.LIKELY
    return Judgement.UNDER if line.high <= budget and line.high < 0 else Judgement.OPEN


def judge_noisy(shape: Shape, budget: float, ending: Ending) -> Judgement:
    """For resident memory: it counts only when clearly over, and by tens of MB."""
    if shape.drift.low <= budget or shape.growth < NOISY_SUSPECT_BYTES:
        return (
            Judgement.OPEN
            if ending is Ending.NONE and _taking_off(shape, budget)
            else Judgement.UNDER
        )
    proven = shape.growth >= _NOISY_PROOF_BYTES
    if ending is Ending.LENGTH:
        return Judgement.OVER if proven and not _ended(shape, budget) else Judgement.UNDER
    return (
        _over(ending) if proven and (ending is not Ending.CAP or shape.steady) else Judgement.OPEN
    )


def judge_ceiling(shape: Shape, budget: float, ending: Ending) -> Judgement:
    """For reserved memory and peaks. Shapes that vary set new records too, but ever more seldom."""
    highs = np.maximum.accumulate(shape.y)
    inside = shape.x >= shape.start
    gained = highs[-1] - highs[~inside | (shape.x == shape.x[0])].max()
    if gained <= max(budget * shape.span, NOISY_SUSPECT_BYTES):
        return Judgement.UNDER
    edges = np.linspace(shape.start, shape.x[-1], _PARTS + 1)
    gains = np.diff(highs[np.searchsorted(shape.x, edges, side="right") - 1])
    steady = gains.min() > max(budget * shape.span / _PARTS, gains.mean() / 4)
    if steady and gained >= _NOISY_PROOF_BYTES:
        return _over(ending)
    return Judgement.UNDER if ending is Ending.LENGTH else Judgement.OPEN


def judge_handles(shape: Shape, ending: Ending) -> Judgement:
    """For descriptors, threads and processes: they have no budget, so lasting growth fails."""
    first, middle, last = np.array_split(shape.y[shape.x >= shape.start], 3)
    before = min(shape.y[shape.x <= shape.start].max(), first.max())
    if not len(last) or (last[-1] if ending is Ending.NONE else last.min()) <= before:
        return Judgement.UNDER
    steady = first.min() < middle.min() < last.min() and last[-1] - first.min() >= HANDLES_PROOF
    if ending is Ending.LENGTH:
        return Judgement.OVER if steady and not _levelled(shape, 0, 0) else Judgement.UNDER
    return _over(ending) if steady else Judgement.OPEN


def reaches_new_high(shape: Shape, budget: float) -> bool:
    return shape.above_its_high(shape.start) > max(budget * shape.span, NOISY_SUSPECT_BYTES)


def bounded_growth(shape: Shape, budget: float) -> tuple[float, int] | None:
    """How much a signal grew after its first steps and until when, if that broke the budget."""
    x = shape.x
    first = min(int(np.searchsorted(x, x[0] + _FIRST_STEPS)), len(x) // 4)
    lasting = min(shape.drift.rate, shape.drift_since(x[-1] - TAIL * shape.length).rate, budget)
    excess = (shape.floor - max(lasting, 0) * x)[first:]
    grown = float(excess[-1] - excess[0])
    until = x[first + int(np.argmax(excess - excess[0] >= _REACHED * grown))]
    over = (x >= until).sum() >= _FEWEST_IN_A_TAIL and x[-1] - until >= TAIL * shape.length / 2
    broke = grown > max(budget * (until - x[first]), NOISY_SUSPECT_BYTES)
    return (grown, int(until)) if over and broke else None


def _over(ending: Ending) -> Judgement:
    """Growth is confirmed only by a run that could have shown it to end."""
    return {Ending.NONE: Judgement.OPEN, Ending.CLOCK: Judgement.LIKELY}.get(ending, Judgement.OVER)


def _taking_off(shape: Shape, budget: float) -> bool:
    """Whether the last samples all climb: growth that began too late to tilt the drift."""
    x, y = shape.x[-_TAKE_OFF_SAMPLES:], shape.y[-_TAKE_OFF_SAMPLES:]
    return bool((np.diff(y) > budget * np.diff(x)).all() and y[-1] - y[0] >= NOISY_SUSPECT_BYTES)


def _within(line: Line, budget: float, span: float) -> bool:
    # A fall earns no credit: one drop of a sawtooth must not hide a leak beneath it.
    return max(line.rate, 0) + line.margin <= max(budget, _NEGLIGIBLE_BYTES / span)


def _settled(shape: Shape, budget: float) -> bool:
    # The floor is blind to a jump in its last bin, which may be the first stair of many.
    jump = shape.above_its_high(shape.x[-1] - shape.span / BINS, since=shape.start)
    allowed = max(budget * shape.span, _NEGLIGIBLE_JUMP)
    return _within(shape.drift, budget, shape.span) and jump <= allowed


def _ended(shape: Shape, budget: float) -> bool:
    """Whether the growth in the window is over: it levelled off, or was a single jump."""
    smooth = shape.without_its_one_jump()
    return _levelled(shape, budget, _NEGLIGIBLE_BYTES) or bool(smooth and _settled(smooth, budget))


def _levelled(shape: Shape, budget: float, slack: float) -> bool:
    """Flat for the tail of the run, and for longer than between any two earlier rises."""
    span, floor = TAIL * shape.length, shape.floor
    tail = shape.x >= shape.x[-1] - max(span, _LONGER_THAN_EVER * (shape.period or 0))
    since = shape.x[tail][0]
    if tail.sum() < _FEWEST_IN_A_TAIL or not _within(shape.drift_since(since), budget, span):
        return False
    if floor[-1] - floor[tail][0] > budget * span + 4 * slack + np.ptp(shape.y - floor):
        return False
    rises = shape.rises(budget, slack)
    rises = rises[rises <= since]
    return len(rises) < 2 or bool(
        shape.x[-1] - rises[-1] > _LONGER_THAN_EVER * np.diff(rises).max()
    )
