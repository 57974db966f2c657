"""Says how long a run is, and at which steps it samples.

With the default settings a test samples after the steps 1, 2, 3, 4, 6 and 8, then after every 16th
up to step 96, and then after every 8th. From step 1,024 on the samples lie ever further apart.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..recording import Loop, RunExtension, Setup
from ..settings import DEFAULT_MAX_STEPS, DEFAULT_MIN_STEPS, MOST_STEPS, PERIODS_COVERED, Settings
from .fit import PERIODS_IN_WINDOW, WINDOW_OPENS

# A loop that the user ends may be shorter than an adaptive run, but no shorter than this.
FEWEST_STEPS_OF_A_USERS_LOOP = 32

# These first steps are sampled closely, to catch growth that would soon fill the machine.
DENSE_STEPS = 8
# If `min_steps` is above this, the steps 5 and 7 are not sampled. A shorter run needs them.
_SHORT_RUN_STEPS = 64
_UNSAMPLED_FIRST_STEPS = (5, 7)

# The stride is the number of steps between two samples. It is chosen to give `min_steps` this many
# samples, which leaves a few for each bin of the fit.
_SAMPLES = 32
# The stride is at most this, or twice this if `min_steps` is large, until the next rule widens it.
_USUAL_STRIDE = 8
# Each time that a run doubles in length it takes this many samples, so 10^8 steps take under 2,000.
_SAMPLES_PER_DOUBLING = 64
# A loop of unknown length may end at any time. Its stride starts at 1, and doubles with its length.
_FIRST_SAMPLES_PER_DOUBLING = 8
# A sparse run doubles its widest stride at each of these steps.
_SPARSE_DOUBLINGS = (256, 512, 1024)
# This first share of `min_steps` is never fitted, and so is sampled half as often.
_UNFITTED_SHARE = 3 / 8

# Memory may rise and fall within a period. In one of up to this many strides, the usual samples
# would miss that.
_SHORT_PERIOD_STRIDES = 3
# So the first such periods get about this many samples each, if they fit into this share of
# `min_steps`.
_SAMPLES_PER_SHORT_PERIOD = 12
_SHORT_PERIODS_SHARE = 1 / 5
# A period of up to this many strides is sampled only at its end.
_ONE_PHASE_STRIDES = 1.5

_NOT_EXTENDED = RunExtension()


@dataclass(frozen=True)
class Schedule:
    """The plan of a run. Its lengths count measured steps, which start after `warmup`."""

    warmup: int
    min_steps: int
    max_steps: int
    min_steps_for_verdict: int  # A loop that ends sooner has measured nothing.
    period: int | None
    fit_all: bool  # The user chose the warm-up and the length, so every measured step is fitted.
    adaptive: bool  # The judgement of the samples decides when the run ends.
    open_ended: bool  # The user's code decides when the run ends.
    sparse: bool  # It takes fewer samples, as a real job pays for each.

    @classmethod
    def of(
        cls, settings: Settings, setup: Setup, extension: RunExtension = _NOT_EXTENDED
    ) -> Schedule:
        most = _most_steps(settings)
        period = _period(settings, setup, extension, most)
        chosen = settings.steps or settings.min_steps
        least = max(chosen or min(DEFAULT_MIN_STEPS, most), PERIODS_COVERED * period)
        user_ends_it = setup.loop is Loop.THEIRS
        open_ended = user_ends_it and settings.steps is None
        most = MOST_STEPS if open_ended else max(most, least)
        for_verdict = (chosen or FEWEST_STEPS_OF_A_USERS_LOOP) if user_ends_it else least
        warmup = settings.warmup or 0
        delay = max(extension.start - warmup, 0)
        if not extension.restarts and delay + least > most:
            delay = 0  # The ranks together want more steps than there are.
        return cls(
            warmup=warmup + delay,
            min_steps=least,
            max_steps=most if extension.restarts else most - delay,
            min_steps_for_verdict=max(for_verdict, PERIODS_COVERED * period),
            period=period if period > 1 else None,
            fit_all=settings.steps is not None and settings.warmup is not None,
            adaptive=settings.steps is None and not user_ends_it,
            open_ended=open_ended,
            sparse=setup.sparse and open_ended,
        )

    @property
    def window_opens(self) -> float:
        """The earliest step that can be fitted."""
        return self.warmup + (0 if self.fit_all else WINDOW_OPENS * self.min_steps_for_verdict)

    def sample_after(self, step: int) -> int:
        """Returns the next step to sample at, which is the same on every rank."""
        if step < self.warmup:
            return min(self._after(step), self.warmup)
        done = min(step - self.warmup, self.max_steps - 1)
        return self.warmup + min(self._after(done), self.max_steps)

    def _after(self, done: int) -> int:
        """Returns the next step to sample at, counted from the start of the warm-up or its end."""
        if done < DENSE_STEPS:
            long_enough = self.min_steps > _SHORT_RUN_STEPS and not self.open_ended
            return done + 2 if long_enough and done + 1 in _UNSAMPLED_FIRST_STEPS else done + 1
        stride = self._stride(done)
        if self.period:
            step = self._after_in_period(done, stride, self.period)
        else:
            step = _next_multiple(done, 2 * stride if self._is_never_fitted(done) else stride)
        return min(step, self.min_steps) if done < self.min_steps else step

    def _stride(self, done: int) -> int:
        last_doubling = 1 << (done.bit_length() - 1)
        if self.open_ended:
            wanted = last_doubling // _FIRST_SAMPLES_PER_DOUBLING
        else:
            wanted = self.min_steps // _SAMPLES
        widest = max(_USUAL_STRIDE, min(self.min_steps // (2 * _SAMPLES), 2 * _USUAL_STRIDE))
        if self.sparse:
            widest <<= sum(done >= step for step in _SPARSE_DOUBLINGS)
        return max(min(wanted, widest), last_doubling // _SAMPLES_PER_DOUBLING, 1)

    def _is_never_fitted(self, done: int) -> bool:
        if self.fit_all or self.open_ended:
            return False
        return done < int(_UNFITTED_SHARE * self.min_steps)

    def _after_in_period(self, done: int, stride: int, period: int) -> int:
        """Samples every period at the same phases, so that like is compared with like."""
        first_periods = PERIODS_IN_WINDOW * period
        early = not self.fit_all and done < first_periods <= _SHORT_PERIODS_SHARE * self.min_steps
        if early and period <= _SHORT_PERIOD_STRIDES * stride:
            return done + 1 + period // _SAMPLES_PER_SHORT_PERIOD
        if period <= _ONE_PHASE_STRIDES * stride:
            return _next_multiple(done, period * round(stride / period))
        phase = done % period
        return done - phase + min(_next_multiple(phase, stride), period)


def _most_steps(settings: Settings) -> int:
    """Returns the greatest length. By default it leaves room to cover the periods twice."""
    for_periods = 2 * PERIODS_COVERED * (settings.period or 0)
    default = max(DEFAULT_MAX_STEPS, settings.min_steps or 0, for_periods)
    return min(settings.steps or settings.max_steps or default, MOST_STEPS)


def _period(settings: Settings, setup: Setup, extension: RunExtension, most: int) -> int:
    """Returns the period, or 0. If none is set it is an epoch, provided that can be covered."""
    epoch = setup.epoch or 0
    period = settings.period or (epoch if PERIODS_COVERED * epoch <= most else 0)
    return max(period, extension.period)


def _next_multiple(step: int, stride: int) -> int:
    return (step // stride + 1) * stride
