"""How long a run is, and at which steps it samples."""

from __future__ import annotations

from dataclasses import dataclass

from ..settings import DEFAULT_MAX_STEPS, DEFAULT_MIN_STEPS, MOST_STEPS, PERIODS_COVERED, Settings

DENSE_STEPS = 8
# A loop that the user ends may be shorter than an adaptive run, but not by just any amount.
FEWEST_WATCHED_STEPS = 32


@dataclass(frozen=True)
class Plan:
    """Lengths count measured steps, which start after `warmup`."""

    warmup: int
    least: int
    most: int
    fewest: int  # under this, nothing was measured
    period: int | None
    fit_all: bool  # the user chose the warm-up and the length, so every measured step is fitted
    adaptive: bool  # the verdict decides when the run ends
    open_ended: bool  # the user's loop decides

    @classmethod
    def of(cls, settings: Settings, epoch: int | None = None, observe: bool = False) -> Plan:
        """`epoch` is the length of the data: the period, if none is set and it can be covered."""
        s = settings
        covered = PERIODS_COVERED * (s.period or 0)
        most = s.steps or s.max_steps or max(DEFAULT_MAX_STEPS, s.min_steps or 0, 2 * covered)
        most = min(most, MOST_STEPS)
        period = s.period or (epoch if epoch and PERIODS_COVERED * epoch <= most else None)
        least = s.steps or s.min_steps or min(DEFAULT_MIN_STEPS, most)
        least = max(least, PERIODS_COVERED * (period or 0))
        fewest = (s.steps or s.min_steps or FEWEST_WATCHED_STEPS) if observe else least
        open_ended = observe and s.steps is None
        return cls(
            warmup=s.warmup or 0,
            least=least,
            most=MOST_STEPS if open_ended else most,
            fewest=max(fewest, PERIODS_COVERED * (period or 0)),
            period=period if period != 1 else None,
            fit_all=s.steps is not None and s.warmup is not None,
            adaptive=s.steps is None and not observe,
            open_ended=open_ended,
        )

    def next_sample(self, done: int) -> int:
        """The first measured step after `done` to sample at. The same on every rank.

        The stride doubles with the run, so 10^8 steps take fewer than 2,000 samples.
        """
        if done < DENSE_STEPS:
            return done + 1 + (done in (4, 6) and self.least > 64 and not self.open_ended)
        usual = 1 << (done.bit_length() - 4) if self.open_ended else self.least // 32
        stride = max(
            min(usual, max(8, min(self.least // 64, 16))), 1 << max(done.bit_length() - 7, 0)
        )
        if not self.period:
            stride *= 1 + (self.adaptive and done < self.least * 3 // 8)  # never fitted
            step = (done // stride + 1) * stride
        elif (
            self.period <= 3 * stride
            and done < 2 * self.period <= self.least // 5
            and not self.fit_all
        ):
            step = done + 1 + self.period // 12  # never fitted: to see what one short epoch keeps
        elif self.period <= 1.5 * stride:  # always the same phase
            stride = self.period * round(stride / self.period)
            step = (done // stride + 1) * stride
        else:  # the same phases in every period
            phase = done % self.period
            step = done - phase + min((phase // stride + 1) * stride, self.period)
        return min(end for end in (step, self.least, self.most) if end > done)
