"""Says when a condition will next take another way, from its visits in the steps of one look."""

import ast
import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from . import linear
from .conditions import Condition, Function
from .linear import LinearValue
from .recorder import Step, Visit
from .syntax import dotted_name, names_in
from .values import RandomDraw

_CLOCK_TICK_SECONDS = 0.01  # A wait for the clock is worked out to this precision.
# A constant with such a name, as `max_steps` or `total_iters`, is probably the length of the job.
_NAME_OF_THE_LAST_STEP = re.compile(
    r"(?i)_*(maximum$|(max|total|num)_?(train(ing)?_?)?(time)?(step|iter|update))"
)


class Timing(NamedTuple):
    """When something will happen. The fields mean what those of `recording.Event` do."""

    first: int
    period: int | None = None
    seconds: float | None = None
    by_chance: bool = False
    perhaps_the_end: bool = False


def steps_per_epoch(loop: Condition, steps: Sequence[Step], look: range) -> int | None:
    """Returns how many steps a `for` lasts, or None unless it goes on from step to step."""
    length = steps[-1].visits[loop][0].readings[0]
    rounds = sorted(step.rounds[loop] for step in steps)
    is_an_inner_loop = sum(loop in step.entered for step in steps) > 1
    if type(length) is not int or not all(rounds) or is_an_inner_loop:
        return None
    return math.ceil(length * look.step / rounds[len(rounds) // 2])


class Trend:
    """How the leaves of a test have moved, over one visit in each step of a look.

    Each `by_...` method tries one explanation, and returns nothing if that predicts no change.
    """

    def __init__(
        self, test: Condition, function: Function, visits: Sequence[Visit], look: range
    ) -> None:
        self._test, self._function, self._visits = test, function, visits
        self._now, self._gap = look[-1], look.step
        by_leaf = zip(*(visit.readings for visit in visits), strict=True)
        self._readings = dict(zip(test.leaves, by_leaf, strict=True))
        self._lines = {
            leaf: linear.fit_exactly(readings, self._gap)
            for leaf, readings in self._readings.items()
        }
        self._irregular = [leaf for leaf, line in self._lines.items() if line is None]

    def by_counter(self) -> list[Timing]:
        """Predicts from leaves that move evenly, as in `step % 100 == 0` or `step > 5000`."""
        changes = [self._step_of(visit) for visit in self._counted_changes]
        if len(changes) == linear.MAX_CHANGES:
            # A cycle has two changes. The first cycle may be an odd one, so the last ones count.
            cycles = [later - change for change, later in zip(changes, changes[2:], strict=False)]
            period = max(cycles[-2:])
            return [Timing(changes[cycles.index(period)], period)]
        # `step == 500` changes at 500 and changes back at 501, which is one event.
        starts = [change for change in changes if change - self._gap not in changes]
        return [Timing(start, perhaps_the_end=self.mentions_the_last_step()) for start in starts]

    def by_clock(self) -> list[Timing]:
        """Predicts from leaves that keep pace with the clock, as in `time() - saved_at > 600`."""
        times = [visit.time for visit in self._visits]
        clocks = {
            leaf: linear.fit_to_clock(self._readings[leaf], times, _CLOCK_TICK_SECONDS)
            for leaf in self._irregular
        }
        if ticks := self._first_change_by(clocks):
            return [Timing(self._now, period=1, seconds=ticks * _CLOCK_TICK_SECONDS)]
        return []

    def by_uneven_sum(self) -> list[Timing]:
        """Predicts from sums that rise unevenly, as in `tokens > 1_000_000`."""
        sums = {
            leaf: linear.fit_on_average(self._readings[leaf])
            for leaf in self._irregular
            if self._function.adds_to(leaf)
        }
        if visits := self._first_change_by(sums):
            wait = self._step_of(visits)
            return [Timing(wait, period=wait, by_chance=True)]
        return []

    def by_chance(self) -> list[Timing]:
        """Predicts the mean wait for a test such as `random() < 0.01`."""
        is_random = any(line and type(line.value) is RandomDraw for line in self._lines.values())
        if is_random and (probability := linear.probability(self._test.expression, self._lines)):
            wait = math.ceil(self._gap / probability)
            return [Timing(wait, period=wait, by_chance=True)]
        return []

    def mentions_the_last_step(self) -> bool:
        """Returns True if a constant in the test is named like the length of the job."""
        constants = (leaf for leaf, line in self._lines.items() if line and not line.slope)
        names = (name for leaf in constants for name in names_in(leaf))
        return any(map(_NAME_OF_THE_LAST_STEP.match, names))

    def length_at_first_change(self) -> int | None:
        """Returns what a rising `len(...)` in the test will be when `by_counter` comes true."""
        for leaf, line in self._lines.items():
            is_a_length = isinstance(leaf, ast.Call) and dotted_name(leaf.func) == "len"
            if is_a_length and line and line.slope > 0:
                return int(line.value + line.slope * self._counted_changes[0])
        return None

    @functools.cached_property
    def _counted_changes(self) -> list[int]:
        if any(line and line.slope for line in self._lines.values()):
            return linear.truth_changes(self._test.expression, self._lines)
        return []

    def _first_change_by(self, moving: dict[ast.expr, LinearValue | None]) -> int | None:
        """Returns the visit of the first change, if only the `moving` leaves move."""
        if not any(moving.values()):
            return None
        still = {leaf: LinearValue(ln.value) if ln else None for leaf, ln in self._lines.items()}
        changes = linear.truth_changes(self._test.expression, still | moving)
        return changes[0] if changes else None

    def _step_of(self, coming_visit: int) -> int:
        return self._now + coming_visit * self._gap
