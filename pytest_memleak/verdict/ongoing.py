"""Rules for a run that is not over: when to judge it, and what deserves a diagnosis."""

from .. import signals as s
from ..result import RankResult
from ..settings import DEFAULT_MAX_STEPS, Settings
from . import summary
from .baseline import Tolerances, worse_rates
from .decide import Decision
from .rules import Judgement
from .schedule import FEWEST_STEPS_OF_A_USERS_LOOP

LARGE_GROWTH_BYTES = 10**9  # A gain of this much is a leak without any further wait.
# Growth is more than a start-up's once it has reached either of these.
_DIAGNOSABLE_BYTES, _DIAGNOSABLE_STEPS = 1_000_000, 128
_JUDGE_EVERY = 1.5  # times the length of the run when it was last judged
_JUDGE_EVERY_SECONDS = 10.0  # or after this long, if that comes sooner
# A long run is judged at least this many times in the steps that a test would wait, and at least
# this many times each time that its length doubles.
_TIMES_IN_A_WAIT, _TIMES_IN_A_DOUBLING = 4, 64


def suspect(decision: Decision, baseline: RankResult | None) -> Decision | None:
    """Returns the growth to be explained: a leak, or a rate that is worse than the baseline's."""
    if decision.leaks:
        return decision
    if baseline is None or decision.judgement is not Judgement.UNDER:
        return None
    shapes = decision.shapes
    tolerances = Tolerances.of(shapes.settings.to_json())
    sides = worse_rates(baseline, summary.rank_result(decision), tolerances)
    if not sides:
        return None
    signal = s.LIVE if "host" in sides else max(shapes.live_signals[1:], key=shapes.rate)
    return Decision(Judgement.LIKELY, signal, shapes)


def is_worth_a_diagnosis(decision: Decision) -> bool:
    """A loop may end at any time, so this holds as soon as growth is more than a start-up's."""
    shapes = decision.shapes
    return (
        shapes[decision.signal].growth >= _DIAGNOSABLE_BYTES
        or shapes.recording.steps >= _DIAGNOSABLE_STEPS
        or _is_large(decision)
    )


def is_over_peak(decision: Decision) -> bool:
    has_a_budget = decision.shapes.settings.has_a_peak_budget
    return has_a_budget and summary.rank_result(decision).verdict == "over_peak"


def patience(settings: Settings) -> int:
    """Returns the steps for which a test would wait for growth to end."""
    return settings.max_steps or DEFAULT_MAX_STEPS


class GrowthSoFar:
    """Follows the growth in a loop that may end at any step, which is judged from time to time.

    A leak is established once it has gone on for as long as a test would have waited for it to end.
    """

    def __init__(self, settings: Settings, now: float) -> None:
        self.is_established = False
        self._settings = settings
        self._due_at_step = (settings.warmup or 0) + FEWEST_STEPS_OF_A_USERS_LOOP
        self._due_at_time = now + _JUDGE_EVERY_SECONDS
        self._growing_since: tuple[int, float] | None = None  # a step, and a time

    def is_due(self, steps: int, now: float) -> bool:
        return steps >= self._due_at_step or now > self._due_at_time

    def update(self, decision: Decision, now: float, is_tentative: bool) -> None:
        """Takes in the decision on the steps so far. Tentative steps establish nothing."""
        shapes, long = decision.shapes, patience(self._settings)
        steps = shapes.recording.steps
        longest_gap = long // _TIMES_IN_A_WAIT + steps // _TIMES_IN_A_DOUBLING
        self._due_at_step = min(int(steps * _JUDGE_EVERY) + 1, steps + longest_gap)
        self._due_at_time = now + _JUDGE_EVERY_SECONDS
        if is_tentative or not decision.leaks:
            self._growing_since, self.is_established = None, False
            return
        self._growing_since = self._growing_since or (int(shapes[decision.signal].start), now)
        step, then = self._growing_since
        has_waited = steps >= shapes.schedule.min_steps and now - then >= self._settings.max_seconds
        self.is_established = _is_large(decision) or has_waited or steps - step >= long


def _is_large(decision: Decision) -> bool:
    """Returns True if the growth has reached a gigabyte, or as much as is still free."""
    _, signal, shapes = decision
    most = shapes.room(signal).free
    if signal not in s.HANDLES:
        most = min(most, LARGE_GROWTH_BYTES)
    return bool(shapes[signal].growth >= most)
