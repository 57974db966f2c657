"""Count steps, take samples, and say when the run can stop."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..probes.rank import Probes
from ..ranks.link import Ballot, PeerLeft
from ..recording import Ending, Recording, Setup
from ..settings import MB, Settings
from ..signals import LIVE
from ..unpatched import time
from ..verdict.decide import decide, rehearse, runaway_from
from ..verdict.plan import DENSE_STEPS, Plan
from ..verdict.rules import Call
from .guard import Guard, Pressure
from .skipping import Glance, Skipping
from .table import Table

# A rise in resident memory that is sampled at once, without waiting for the stride.
_SURGE_BYTES = 64 * MB
_GLANCE_SECONDS = 0.025  # in which a process can fill about that much
_LOOK_EVERY = 1.05  # times the length at the last look
_FREEZE_AFTER = (1, DENSE_STEPS)  # steps, by which most lasting objects are made


class Meter:
    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        probes: Probes,
        vote: Callable[[Ballot], Ballot] = lambda ballot: ballot,
        may_skip: bool = True,
        guarded: bool = True,
    ) -> None:
        self.steps = 0
        self.rate = math.nan  # of live host bytes, at the last look
        self.together = True  # all ranks stopped at the same step, so they can go on together
        self._settings, self._probes, self._vote = settings, probes, vote
        self._plan = Plan.of(settings, setup)
        self._table = Table()
        self._state = Recording(setup, (), None, 0)  # all of a recording but its samples
        self._guard = Guard(self._plan, probes.room) if guarded else None
        self._skipping = Skipping(self._plan, settings.host_budget * MB / 1000, may_skip)
        self._due, self._next_look = 1, self._plan.least  # steps
        self._began, self._glance_at, self._deadline = 0.0, 0.0, math.inf  # times
        self._surge_at = math.inf

    def recording(self) -> Recording:
        specs, table = tuple(self._table.rows), self._table.view()
        return replace(self._state, specs=specs, table=table, steps=self.steps)

    def start(self) -> None:
        rehearse()
        self._probes.prepare()
        self._sample()
        self._began = time.monotonic()

    def end(self, ending: Ending, together: bool = True) -> bool:
        self._state, self.together = replace(self._state, ending=ending), together
        return True

    def tick(self) -> bool:
        """Count a finished step. True once the run is over."""
        self.steps += 1
        now = time.monotonic()
        if self.steps < self._due and now < self._glance_at:
            return False
        self._glance_at = now + _GLANCE_SECONDS
        surges = self._size(*self._probes.glance()) > self._surge_at
        if self.steps >= self._due or surges:
            self._probes.collect(freeze=self.steps in _FREEZE_AFTER)
        if self.steps >= self._due:
            return self._checkpoint(now)
        return surges and self._runs_away(self._sample()) and self.end(Ending.CAP, together=False)

    def _size(self, address: float, resident: float) -> float:
        """A run without a guard may be very long, and its samples too far apart for late growth."""
        return resident if self._guard else address

    def _glance(self) -> Glance:
        return Glance(*self._probes.glance(), self._probes.descriptors())

    def _sample(self) -> Pressure:
        sample, glance = self._probes.read(self.steps), self._glance()
        self._table.add(self.steps, sample)
        self._skipping.note(self.steps - self._plan.warmup, sample, glance)
        self._surge_at = self._size(glance.address, glance.resident) + _SURGE_BYTES
        return self._guard.check(self.steps, sample) if self._guard else Pressure()

    def _checkpoint(self, now: float) -> bool:
        plan, measured = self._plan, self.steps - self._plan.warmup
        self._due = plan.sample_after(self.steps)
        affordable = self._settings.max_seconds * self.steps / max(now - self._began, 1e-9)
        if self._skipping.may_skip(measured, affordable, self._glance()):
            return False
        pressure = self._sample()
        if plan.adaptive and measured >= self._next_look:
            self._look(measured)
        late = time.monotonic() > self._deadline
        mine = Ballot(not self._state.passed, self._runs_away(pressure), late, pressure.hurry)
        try:
            agreed = self._vote(mine)
        except PeerLeft:
            return self.end(Ending.CAP if mine.capped else Ending.LENGTH, together=False)
        if agreed.hurry:
            self._due = self.steps + 1
        if agreed.capped or measured >= plan.most or not agreed.more:
            return self.end(Ending.CAP if agreed.capped else Ending.LENGTH)
        return agreed.late and self.end(Ending.CLOCK)

    def _look(self, measured: int) -> None:
        call, _, shapes = decide(self.recording(), self._settings)
        if call is not Call.TOO_FEW:
            self._deadline = min(self._deadline, time.monotonic() + self._settings.max_seconds)
            self._next_look = int(measured * _LOOK_EVERY) + 1
            self.rate = shapes.rate(LIVE) * 1000 / MB
            self._state = replace(self._state, passed=call is Call.UNDER)

    def _runs_away(self, pressure: Pressure) -> bool:
        if pressure.capped:
            since = runaway_from(self.recording(), self._settings, pressure.capped, pressure.urgent)
            self._state = replace(self._state, runaway_from=since)
        return self._state.runaway_from is not None
