"""Leave samples out while nothing moves. They are most of what a clean run costs."""

from collections.abc import Callable
from typing import NamedTuple

from .. import signals as s
from ..verdict.plan import DENSE_STEPS, Plan
from ..verdict.rules import NOISY_SUSPECT_BYTES

_SHARE_OF_BUDGET = 0.1
_MOST_BYTES_A_STEP = 500
_LONGEST_GAP = 32
_STILL_BYTES, _STILL_BYTES_A_STEP = 4096, 50  # what free lists and a list of numbers gain
_MOST_SPARED = 4  # samples in a row
_ALWAYS_STEPS = 3  # so that there is a line to fit, wherever a step raises
# A stair in a gap is seen late, which blurs the rate. No fit reaches back into the first fifth of
# a run, so samples are left out only where the run could become this many times longer.
_ROOM = 5


class Glance(NamedTuple):
    """The cheap part of a sample, which covers what could run out before the next one."""

    address: float
    resident: float
    descriptors: float


# Resident memory that takes off gains twice this in a stride.
_CALM = Glance(address=1_000_000, resident=NOISY_SUSPECT_BYTES / 8, descriptors=0)


class Skipping:
    def __init__(self, plan: Plan, budget: float, allowed: bool) -> None:
        """It is not `allowed` where another rank or a watched loop could end the run early."""
        self._plan = plan
        self._pace = min(budget * _SHARE_OF_BUDGET, _MOST_BYTES_A_STEP)
        self._allowed = allowed and plan.adaptive and not plan.period
        self._last: s.Sample = {}
        self._last_moved: s.Sample = {}
        self._glance = Glance(0, 0, 0)
        self._sampled_at = self._moved_at = 0

    def note(self, measured: int, sample: s.Sample, glance: Glance) -> None:
        if self._allowed and self._moves(sample, measured):
            self._last_moved, self._moved_at = sample, measured
        self._last, self._sampled_at, self._glance = sample, measured, glance

    def may_skip(self, measured: int, affordable: float, glance: Callable[[], Glance]) -> bool:
        """`affordable` steps fit into `max_seconds`."""
        plan = self._plan
        return (
            self._allowed
            and _ALWAYS_STEPS < measured < plan.least
            and min(plan.most, plan.least + affordable) >= _ROOM * plan.least
            # Calm for as long as it took to get calm: one tread of a staircase is not calm.
            and self._moved_at < self._sampled_at
            and measured >= 2 * self._moved_at
            and plan.sample_after(plan.warmup + measured) - plan.warmup - self._sampled_at
            <= min(plan.least // 8, _LONGEST_GAP)
            and all(a - b <= calm for a, b, calm in zip(glance(), self._glance, _CALM, strict=True))
        )

    def _moves(self, sample: s.Sample, measured: int) -> bool:
        # Between samples nothing would show that a worker or a GPU has begun to grow.
        if s.CHILDREN in sample or s.devices(sample) or sample.keys() != self._last.keys():
            return True
        # The first samples are there to catch a runaway, not the caches that fill meanwhile.
        early = 0 <= self._sampled_at < measured <= DENSE_STEPS
        allowed = NOISY_SUSPECT_BYTES if early else self._pace * (measured - self._sampled_at)
        return any(
            abs(value - self._last[spec]) > (0 if spec.unit == "count" else allowed)
            if spec.exact
            else abs(value - self._last_moved[spec]) > NOISY_SUSPECT_BYTES
            for spec, value in sample.items()
        )


class Sparing:
    """Some signals take most of a sample's time, and in most steps they never move."""

    def __init__(self, budget: float) -> None:
        self._pace = min(budget * _SHARE_OF_BUDGET, _STILL_BYTES_A_STEP)
        self._read_at, self._bytes = 0, 0.0
        self._others: list[float | None] = []
        self._still = self._spared = 0  # readings and samples in a row
        self._moved = False  # after the first steps

    def note(self, step: int, sample: s.Sample, whole: bool) -> None:
        self._spared = 0 if whole else self._spared + 1
        if whole:
            allowed = self._pace * (step - self._read_at) + _STILL_BYTES
            allowed += NOISY_SUSPECT_BYTES * (self._read_at < DENSE_STEPS)
            still = abs(sample[s.OBJECTS] - self._bytes) <= allowed
            others = [sample.get(spec) for spec in s.SPARED if spec != s.OBJECTS]
            still, self._others = still and others == self._others, others
            self._still = (self._still + 1) * still
            self._moved |= not still and self._read_at >= _LONGEST_GAP
            self._read_at, self._bytes = step, sample[s.OBJECTS]

    def may_spare(self, step: int) -> bool:
        soon = self._spared < min(2 * self._still, _MOST_SPARED)
        return soon and not self._moved and step > _ALWAYS_STEPS
