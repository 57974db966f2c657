"""Count steps, take samples, and say when the run can stop."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from dataclasses import replace

from .. import text
from ..errors import MemleakError
from ..probes import heap, process
from ..probes.cuda import DRIVER_GRAIN, CudaProbe
from ..probes.host import HostProbe
from ..ranks.link import Ballot, PeerLeft
from ..settings import MB, Settings
from ..trend.fit import WINDOW_OPENS, window_start
from ..trend.judge import Call, Ending
from ..trend.lull import STIR_ADDRESS_BYTES, STIR_RESIDENT_BYTES, Lull
from ..trend.plan import DENSE_STEPS, Plan
from ..trend.trace import Trace
from ..trend.verdict import Rules, Trends, Verdict, judge, rehearse
from ..unpatched import time
from .collector import Collector
from .guard import Guard, Pressure

# A rise in resident memory that is sampled at once, without waiting for the stride.
_SURGE_BYTES = 64 * MB
_GLANCE_SECONDS = 0.025  # in which a process can fill about that much
# The least length where the best signal is coarse.
_COARSE_STEPS = 1024
_LOOK_EVERY = 1.05
_FREEZE_AFTER = (1, DENSE_STEPS)  # steps, by which most lasting objects are made
# Untouched address space, given back when the run ends, so that running out can still be reported.
_RESERVE_BYTES = 64 * MB


class Meter:
    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        *,
        fresh: bool,
        sharers: int,
        sole_ender: bool,
        vote: Callable[[Ballot], Ballot],
    ) -> None:
        self.plan = plan
        self.steps = 0
        self.began = time.monotonic()
        self.host = HostProbe()
        self.cuda = CudaProbe()
        self.trace = Trace()
        self.collector = Collector(fresh)
        self.guard = Guard(self.cuda, sharers, plan)
        self.rules = Rules(
            settings.host_budget * MB / 1000,
            settings.cuda_budget * MB / 1000,
            fresh,
            self.host.blind,
        )
        self.ending = Ending.NONE
        self.in_step = True  # all ranks stopped together, so they can go on together
        self.rate: float | None = None  # of live host bytes, at the last look
        self.peak_was_reset = False
        self._settings = settings
        self._vote = vote
        self._lull = Lull(plan, self.rules.host_budget, sole_ender)
        self._glance = process.Glance()
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
        self._address = self._resident = self._descriptors = 0.0  # at the last sample
        self._glance_at = self._stepping_since = 0.0
        self._due = 1
        self._next_look = plan.least
        self._deadline = math.inf
        self._content = False
        self._cap_start: float | None = None

    @property
    def measured(self) -> int:
        return self.steps - self.plan.warmup

    @property
    def _fitted_from(self) -> int:
        return self.plan.warmup if self.measured >= 3 else 0

    def start(self) -> None:
        rehearse()
        self.collector.collect(freeze=True)
        heap.trim()  # only now: trimming between samples would hide fragmentation
        if not self.rules.fresh:
            self.cuda.reset_peaks()
            if self._settings.max_peak_host_mb is not None:
                self.peak_was_reset = process.reset_peak_resident()
        self._sample()
        self._stepping_since = time.monotonic()

    def release_reserve(self) -> None:
        self._reserve.close()

    def close(self) -> None:
        self.release_reserve()
        self._glance.close()
        self.host.close()
        self.collector.restore()

    def tick(self) -> bool:
        """Count a finished step. True once the run is over."""
        self.steps += 1
        if self.steps >= self._due:
            return self._checkpoint()
        if (now := time.monotonic()) < self._glance_at:
            return False
        self._glance_at = now + _GLANCE_SECONDS
        if self._glance.read()[1] - self._resident > _SURGE_BYTES and self._capped(self._sample()):
            self.ending, self.in_step = Ending.CAP, False
            return True
        return False

    def trends(self) -> Trends:
        if self._cap_start is not None:
            return Trends(*self.trace.series(self._fitted_from), self._cap_start, None)
        x, series = self.trace.series(self._fitted_from)
        start = x[0] if self.plan.fit_all else window_start(x, self.plan.period)
        return Trends(x, series, self._lull.opening(start), self.plan.period)

    def room(self, signal: str) -> float:
        """The bytes that a signal could still gain."""
        for device in self.cuda.devices.values():
            if signal.startswith(f"{device.name} "):
                return self.cuda.free_bytes(device)
        return self.guard.host_room()

    def verdict(self, trends: Trends) -> Verdict:
        """The verdict now that the run is over."""
        verdict = judge(trends, self.rules, self.ending)
        if verdict.leaks:
            return verdict
        if self._content:  # it went on only for the sake of other ranks
            return Verdict(Call.UNDER)
        if self.ending is Ending.CLOCK and verdict.call is Call.UNDER:
            return Verdict(Call.OPEN, "live")  # the clock never yields a pass
        return verdict

    def _sample(self) -> Pressure:
        self.collector.collect(freeze=self.steps in _FREEZE_AFTER)
        try:
            sample = self.host.read(self.steps) | self.cuda.read()
        except (OSError, TypeError, ValueError, AttributeError) as error:
            raise MemleakError(
                f"memory could not be read, so nothing was measured ({text.exception(error)}); "
                "if the test patches the standard library, keep the patch inside the step"
            ) from error
        self.trace.add(self.steps, sample)
        self._lull.note(self.measured, sample)
        self._address, self._resident = self._glance.read()
        self._descriptors = sample["descriptors"]
        return self.guard.check(self.steps, sample, self._next_sample() - self.steps)

    def _next_sample(self) -> int:
        warmup = self.plan.warmup
        if self.steps < warmup:
            return min(replace(self.plan, most=warmup).next_sample(self.steps), warmup)
        return warmup + self.plan.next_sample(min(self.measured, self.plan.most - 1))

    def _checkpoint(self) -> bool:
        now = time.monotonic()
        self._glance_at = now + _GLANCE_SECONDS
        affordable = self._settings.max_seconds * self.steps / max(now - self._stepping_since, 1e-9)
        if self._lull.skips(self.measured, affordable, self._stirred):
            self._due = self._next_sample()
            return False
        pressure = self._sample()
        if self.plan.adaptive and self.measured >= self._next_look:
            self._look()
        mine = Ballot(
            more=not self._content,
            capped=self._capped(pressure),
            late=time.monotonic() > self._deadline,
            hurry=pressure.hurry,
        )
        try:
            agreed = self._vote(mine)
        except PeerLeft:
            self.ending, self.in_step = Ending.CAP if mine.capped else Ending.LENGTH, False
            return True
        if agreed.capped:
            self.ending = Ending.CAP
        elif self.measured >= self.plan.most or not agreed.more:
            self.ending = Ending.LENGTH
        elif agreed.late:
            self.ending = Ending.CLOCK
        self._due = self.steps + 1 if agreed.hurry else self._next_sample()
        return self.ending is not Ending.NONE

    def _stirred(self) -> bool:
        """The cheap part of a sample, which covers what could run out before the next one."""
        self.collector.collect(freeze=self.steps in _FREEZE_AFTER)
        address, resident = self._glance.read()
        return (
            resident - self._resident > STIR_RESIDENT_BYTES
            or address - self._address > STIR_ADDRESS_BYTES
            or self.host.own_descriptors() > self._descriptors
        )

    def _look(self) -> None:
        if self.measured < self._least():
            return
        self._deadline = min(self._deadline, time.monotonic() + self._settings.max_seconds)
        self._next_look = int(self.measured * _LOOK_EVERY) + 1
        trends = self.trends()
        self.rate = trends["live"].fit.rate * 1000 / MB
        if not self._content:
            self._content = judge(trends, self.rules, Ending.NONE).call is Call.UNDER

    def _least(self) -> int:
        """A coarse signal needs a longer run to show a leak of the budget's size."""
        needed = _COARSE_STEPS if self.rules.blind else 0.0
        if any(device.driver for device in self.cuda.devices.values()):
            window = DRIVER_GRAIN / max(self.rules.cuda_budget, 1)
            needed = max(needed, 1.1 * window / (1 - WINDOW_OPENS))
        chosen = self._settings.min_steps is not None
        return max(self.plan.least, 0 if chosen else int(min(needed, _COARSE_STEPS)))

    def _capped(self, pressure: Pressure) -> bool:
        """Whether a signal at its cap is still growing: over the window, or in the last steps."""
        if not pressure.capped or self.steps < 3:
            return False
        x, series = self.trace.series(self._fitted_from)
        for start in (window_start(x), float(x[max(len(x) - 4, 1)])):
            trends = Trends(x, series, start, None)
            growing = [trends[name] for name in pressure.capped if name in trends]
            if any(t.steady and t.growth > (t.y[-1] - t.y[1:].min()) / 4 for t in growing) and (
                pressure.urgent or judge(trends, self.rules, Ending.CAP).leaks
            ):
                self._cap_start = start
                return True
        return False
