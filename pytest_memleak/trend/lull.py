"""Leave samples out while nothing moves. They are most of what a clean run costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .judge import NOISY_SUSPECT_BYTES
from .plan import DENSE_STEPS, Plan
from .trace import HANDLES, cuda_devices

_SHARE_OF_BUDGET = 0.1
_MOST_BYTES_A_STEP = 500
_LONGEST_GAP = 32
_ALWAYS_STEPS = 3  # so that there is a line to fit, wherever a step raises
# A stair that ends a lull is seen late, which blurs the rate. No fit reaches back into the first
# fifth of a run, so samples are left out only where the run could become this many times longer.
_ROOM = 5
# These creep in a clean process. Below this much they are not judged.
_NOISY = ("resident", "address", "mapped", "free_heap")
_CREEP_BYTES = NOISY_SUSPECT_BYTES
# What a glance must see to end a lull. Resident memory that takes off gains twice this in a stride.
STIR_RESIDENT_BYTES = NOISY_SUSPECT_BYTES / 8
STIR_ADDRESS_BYTES = 1_000_000


class Lull:
    def __init__(self, plan: Plan, budget: float, sole_ender: bool) -> None:
        """`sole_ender` is false where another rank or a watched loop could end the run early."""
        self._plan = plan
        self._pace = min(budget * _SHARE_OF_BUDGET, _MOST_BYTES_A_STEP)
        self._allowed = sole_ender and plan.adaptive and not plan.period
        self._last: Mapping[str, float] = {}
        self._last_moved: Mapping[str, float] = {}
        self._sampled_at = self._moved_at = 0
        self._gaps: dict[int, int] = {}  # the step after which samples were left out, and the next

    def note(self, measured: int, sample: Mapping[str, float]) -> None:
        if self._moves(sample, measured):
            self._last_moved, self._moved_at = sample, measured
        if self._sampled_at in self._gaps:
            self._gaps[self._sampled_at] = measured
        self._last, self._sampled_at = sample, measured

    def skips(self, measured: int, affordable: float, stirred: Callable[[], bool]) -> bool:
        """Whether a planned sample is left out.

        `affordable` steps fit into `max_seconds`. `stirred` takes a glance, if all else is calm.
        """
        least = self._plan.least
        calm = (
            self._allowed
            and _ALWAYS_STEPS < measured < least
            and min(self._plan.most, least + affordable) >= _ROOM * least
            # Calm for as long as it took to get calm: one tread of a staircase is no lull.
            and self._moved_at < self._sampled_at
            and measured >= 2 * self._moved_at
            and self._plan.next_sample(measured) - self._sampled_at <= min(least // 8, _LONGEST_GAP)
            and not stirred()
        )
        if calm:
            self._gaps[self._sampled_at] = measured
        return calm

    def opening(self, start: float) -> float:
        """A window that would open in a gap opens before it, or a stair in there would be lost."""
        warmup = self._plan.warmup
        gaps = ((warmup + first, warmup + last) for first, last in self._gaps.items())
        return next((first for first, last in gaps if first < start < last), start)

    def _moves(self, sample: Mapping[str, float], measured: int) -> bool:
        # Between samples nothing would show that a worker or a GPU has begun to grow.
        if "children" in sample or cuda_devices(sample) or sample.keys() != self._last.keys():
            return True
        # The first samples are there to catch a runaway, not the caches that fill meanwhile.
        early = 0 <= self._sampled_at < measured <= DENSE_STEPS
        allowed = _CREEP_BYTES if early else self._pace * (measured - self._sampled_at)
        return any(
            abs(value - self._last_moved[name]) > _CREEP_BYTES
            if name in _NOISY
            else abs(value - self._last[name]) > (0 if name in HANDLES else allowed)
            for name, value in sample.items()
        )
