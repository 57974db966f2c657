"""How long a run is, and at which steps it samples."""

from __future__ import annotations

from dataclasses import dataclass

from ..recording import Loop, RunExtension, Setup
from ..settings import DEFAULT_MAX_STEPS, DEFAULT_MIN_STEPS, MOST_STEPS, PERIODS_COVERED, Settings
from .fit import WINDOW_OPENS

DENSE_STEPS = 8  # sampled closely, to catch a runaway
_SAMPLES = 32  # in a run of the least length: a few to a bin
_STRIDE = 8  # steps, unless that gives far more or fewer
_THRIFT_AT = (256, 512, 1024)  # steps at which a thrifty run doubles its stride early
_DOUBLES_AT_BITS = 7  # 64 samples each time that a long run doubles
# A loop that the user ends may be shorter than an adaptive run, but not by just any amount.
FEWEST_WATCHED_STEPS = 32


@dataclass(frozen=True)
class Schedule:
    """Lengths count measured steps, which start after `warmup`."""

    warmup: int
    min_steps: int
    max_steps: int
    min_steps_for_verdict: int  # under this, nothing was measured
    period: int | None
    fit_all: bool  # the user chose the warm-up and the length, so every measured step is fitted
    adaptive: bool  # the verdict decides when the run ends
    open_ended: bool  # the user's loop decides
    sparse: bool

    @classmethod
    def of(cls, s: Settings, setup: Setup, reach: RunExtension = RunExtension()) -> Schedule:  # noqa: B008
        """The length of the data is the period, if none is set and it can be covered."""
        epoch, observe = setup.epoch, setup.loop is Loop.USERS
        covered = PERIODS_COVERED * (s.period or 0)
        most = s.steps or s.max_steps or max(DEFAULT_MAX_STEPS, s.min_steps or 0, 2 * covered)
        most = min(most, MOST_STEPS)
        period = s.period or (epoch if epoch and PERIODS_COVERED * epoch <= most else None)
        period = max(period or 0, reach.period) or None
        least = s.steps or s.min_steps or min(DEFAULT_MIN_STEPS, most)
        least = max(least, PERIODS_COVERED * (period or 0))
        fewest = (s.steps or s.min_steps or FEWEST_WATCHED_STEPS) if observe else least
        open_ended = observe and s.steps is None
        most = MOST_STEPS if open_ended else max(most, least)
        delay = max(reach.start - (s.warmup or 0), 0)
        delay *= reach.beyond or delay + least <= most  # ranks may want more together than fits
        return cls(
            warmup=(s.warmup or 0) + delay,
            min_steps=least,
            max_steps=most if reach.beyond else most - delay,
            min_steps_for_verdict=max(fewest, PERIODS_COVERED * (period or 0)),
            period=period if period != 1 else None,
            fit_all=s.steps is not None and s.warmup is not None,
            adaptive=s.steps is None and not observe,
            open_ended=open_ended,
            sparse=setup.sparse and open_ended,
        )

    @property
    def window_opens(self) -> float:
        """The earliest step that can be fitted."""
        return self.warmup + (0 if self.fit_all else WINDOW_OPENS * self.min_steps_for_verdict)

    def sample_after(self, step: int) -> int:
        """The next step to sample at. The same on every rank."""
        if step < self.warmup:
            return min(self._after(step), self.warmup)
        done = min(step - self.warmup, self.max_steps - 1)
        return self.warmup + min(self._after(done), self.max_steps)

    def _after(self, done: int) -> int:
        """The stride doubles with the run, so 10^8 steps take fewer than 2,000 samples."""
        if done < DENSE_STEPS:
            return done + 1 + (done in (4, 6) and self.min_steps > 64 and not self.open_ended)
        usual = 1 << (done.bit_length() - 4) if self.open_ended else self.min_steps // _SAMPLES
        widest = max(_STRIDE, min(self.min_steps // (2 * _SAMPLES), 2 * _STRIDE))
        widest <<= self.sparse * sum(done >= length for length in _THRIFT_AT)
        stride = max(min(usual, widest), 1 << max(done.bit_length() - _DOUBLES_AT_BITS, 0))
        period, skips_warm_up = self.period, not self.fit_all
        if not period:
            unfitted = skips_warm_up and not self.open_ended and done < self.min_steps * 3 // 8
            stride *= 1 + unfitted
            step = (done // stride + 1) * stride
        elif period <= 3 * stride and done < 2 * period <= self.min_steps // 5 and skips_warm_up:
            step = done + 1 + period // 12  # to see what a short epoch keeps, before any fit
        elif period <= 1.5 * stride:  # always the same phase
            stride = period * round(stride / period)
            step = (done // stride + 1) * stride
        else:  # the same phases in every period
            phase = done % period
            step = done - phase + min((phase // stride + 1) * stride, period)
        return min(step, self.min_steps) if done < self.min_steps else step
