"""Leave samples out while nothing moves. They are most of what a clean run costs."""

from __future__ import annotations

from collections.abc import Mapping

from .judge import NOISY_SUSPECT_BYTES
from .plan import DENSE_STEPS, Plan
from .trace import HANDLES, cuda_devices

_SHARE_OF_BUDGET = 0.1
_MOST_BYTES_A_STEP = 500
_LONGEST_GAP = 32
# A stair that ends a lull is seen late, which blurs the rate. No fit reaches back into the first
# fifth of a run, so samples are left out only where the run could become this many times longer.
_ROOM = 5
# These creep in a clean process. Judging them starts at twice what is let pass here.
_NOISY = ("resident", "address", "mapped", "free_heap")
_CREEP_BYTES = NOISY_SUSPECT_BYTES / 2


class Lull:
    def __init__(self, plan: Plan, budget: float, alone: bool) -> None:
        """`alone` is false where another rank could end the run in the middle of a gap."""
        self._plan = plan
        self._pace = min(budget * _SHARE_OF_BUDGET, _MOST_BYTES_A_STEP)
        self._allowed = alone and plan.adaptive and not plan.period
        self._last: Mapping[str, float] = {}
        self._last_moved: Mapping[str, float] = {}
        self._sampled_at = self._moved_at = 0

    def note(self, measured: int, sample: Mapping[str, float]) -> None:
        if self._moves(sample, measured):
            self._last_moved, self._moved_at = sample, measured
        self._last, self._sampled_at = sample, measured

    def covers(self, measured: int, affordable: float, risen: float) -> bool:
        """Whether a planned sample can be left out.

        `affordable` steps fit into `max_seconds`. `risen` is resident memory's latest gain.
        """
        least = self._plan.least
        return (
            self._allowed
            and 0 < measured < least
            and min(self._plan.most, least + affordable) >= _ROOM * least
            and risen <= self._allowance(measured)
            # Calm for as long as it took to get calm: one tread of a staircase is no lull.
            and self._moved_at < self._sampled_at
            and measured >= 2 * self._moved_at
            and self._plan.next_sample(measured) - self._sampled_at <= min(least // 8, _LONGEST_GAP)
        )

    def _allowance(self, measured: int) -> float:
        # The first samples are there to catch a runaway, not the caches that fill meanwhile.
        early = 0 <= self._sampled_at < measured <= DENSE_STEPS
        return _CREEP_BYTES if early else self._pace * (measured - self._sampled_at)

    def _moves(self, sample: Mapping[str, float], measured: int) -> bool:
        # Between samples nothing would show that a worker or a GPU has begun to grow.
        if "children" in sample or cuda_devices(sample) or sample.keys() != self._last.keys():
            return True
        allowed = self._allowance(measured)
        return any(
            abs(value - self._last_moved[name]) > _CREEP_BYTES
            if name in _NOISY
            else abs(value - self._last[name]) > (0 if name in HANDLES else allowed)
            for name, value in sample.items()
        )
