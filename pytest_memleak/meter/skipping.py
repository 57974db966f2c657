"""Leave samples out while nothing moves. They are most of what a clean run costs."""

from typing import NamedTuple

from .. import signals as s
from ..verdict.plan import DENSE_STEPS, Plan
from ..verdict.rules import NOISY_SUSPECT_BYTES

_SHARE_OF_BUDGET = 0.1
_MOST_BYTES_A_STEP = 500
_LONGEST_GAP = 32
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
        if self._moves(sample, measured):
            self._last_moved, self._moved_at = sample, measured
        self._last, self._sampled_at, self._glance = sample, measured, glance

    def may_skip(self, measured: int, affordable: float, glance: Glance) -> bool:
        """`affordable` steps fit into `max_seconds`."""
        plan = self._plan
        following = plan.sample_after(plan.warmup + measured) - plan.warmup
        return (
            self._allowed
            and _ALWAYS_STEPS < measured < plan.least
            and min(plan.most, plan.least + affordable) >= _ROOM * plan.least
            # Calm for as long as it took to get calm: one tread of a staircase is not calm.
            and self._moved_at < self._sampled_at
            and measured >= 2 * self._moved_at
            and following - self._sampled_at <= min(plan.least // 8, _LONGEST_GAP)
            and all(a - b <= calm for a, b, calm in zip(glance, self._glance, _CALM, strict=True))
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
