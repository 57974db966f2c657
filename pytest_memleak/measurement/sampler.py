"""Count steps, take samples, and say when the run can stop."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..distributed.link import Ballot, PeerLeft
from ..lookahead.predictor import FIRST_LOOK, EventPredictor, Limit
from ..probes.probe_set import Probes
from ..recording import Ending, Event, Recording, RunExtension, Setup
from ..settings import MB, Settings
from ..signals import LIVE
from ..support.unpatched import time
from ..verdict import coverage
from ..verdict.decide import decide, rehearse, runaway_from
from ..verdict.rules import Judgement
from ..verdict.schedule import DENSE_STEPS, Schedule
from .guard import Guard, Pressure
from .table import Table

# A rise in resident memory that is sampled at once, without waiting for the stride.
_SURGE_BYTES = 64 * MB
_GLANCE_SECONDS = 0.04  # in which a process can fill about that much
_UNGUARDED = 4  # times as long, where nothing would be stopped in time anyway
_LOOK_EVERY = 1.05  # times the length at the last look
_FREEZE_AFTER = (1, DENSE_STEPS)  # steps, by which most lasting objects are made


class Sampler:
    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        probes: Probes,
        vote: Callable[[Ballot], Ballot] = lambda ballot: ballot,
        guarded: bool = True,
        predictor: EventPredictor | None = None,
        on_sample: Callable[[int, Any], None] = lambda step, sample: None,
    ) -> None:
        self._on_sample = on_sample
        self.steps = 0
        self.rate = math.nan  # of live host bytes, at the last look
        self.together = True  # all ranks stopped at the same step, so they can go on together
        self._settings, self._probes, self._vote = settings, probes, vote
        self._schedule = Schedule.of(settings, setup)
        self._table = Table()
        self._state = Recording(setup, (), None, 0)  # all of a recording but its samples
        self._guard = Guard(self._schedule, probes.room) if guarded else None
        self._due, self._next_look = 1, self._schedule.min_steps  # steps
        self._began, self._glance_at, self._deadline = 0.0, 0.0, math.inf  # times
        self._surge_at = math.inf
        self._predictor = predictor if self._schedule.window_opens > FIRST_LOOK[-1] else None
        self._wish, self._wished_at = RunExtension(), 0  # the scout's count of changes
        self._settled_at = 0, 0.0  # a step after the first slow ones, and its time
        self._extended = False  # the least length has moved, and is not reached yet

    @property
    def pace(self) -> float:
        """Seconds a step."""
        step, then = self._settled_at
        if step == self.steps:
            step, then = 0, self._began
        return (time.monotonic() - then) / max(self.steps - step, 1)

    @property
    def only_looks_ahead(self) -> bool:
        """It has passed, and goes on for the sake of an event."""
        return self._extended and self._state.passed

    def amend(self, **fields: Any) -> None:
        self._state = replace(self._state, **fields)

    def recording(self) -> Recording:
        specs, table = tuple(self._table.rows), self._table.view()
        return replace(self._state, specs=specs, table=table, steps=self.steps)

    def start(self) -> None:
        rehearse()
        budget = self._settings.max_peak_cuda_mb
        self._probes.prepare(math.inf if budget is None else budget * MB)
        self._sample()
        self._began = time.monotonic()
        self._settled_at = 0, self._began

    def end(self, ending: Ending, together: bool = True) -> bool:
        self.stop_looking()
        self.amend(ending=ending, events=self._events())
        self.together, state = together, self._state
        short = self.steps < self._schedule.warmup + self._schedule.min_steps
        if short or self._schedule.open_ended:  # it is judged for the events that it did get past
            reach = coverage.extension(state.events, self._settings, state.setup, 0, self.steps)
            self.amend(
                extension=reach if self._schedule.adaptive or reach.start else RunExtension()
            )
        return True

    @property
    def limits(self) -> list[Limit]:
        return self._predictor.limits if self._predictor else []

    def stop_looking(self) -> None:
        if self._predictor:
            self._predictor.close()

    def pause_looking(self) -> None:
        if self._predictor:
            self._predictor.pause()

    def resume(self, steps: int, reach: RunExtension) -> None:
        """Measure anew from the start of `reach` on. `steps` have been taken by now."""
        self._probes.collect(freeze=True)
        self.steps, self._settled_at = steps, (steps, time.monotonic())
        self._deadline = time.monotonic() + self._settings.max_seconds
        self.amend(ending=Ending.NONE, passed=False, runaway_from=None)
        self._adopt(reach)

    def tick(self) -> bool:
        """Count a finished step. True once the run is over."""
        self.steps += 1
        if not self._predictor or not 0 <= self._predictor.due <= self.steps:
            return self._tick()
        self._predictor.pause()
        if not (over := self._tick()):
            self._predictor.between(self.steps)
            if self._predictor.changes or self._predictor.due < 0:
                self.amend(looked=True, events=self._events())
        return over

    def _events(self) -> tuple[Event, ...]:
        return self._predictor.events(self.pace) if self._predictor else ()

    def _tick(self) -> bool:
        now = time.monotonic()
        if self.steps < self._due and now < self._glance_at:
            return False
        self._glance_at = now + _GLANCE_SECONDS * (1 if self._guard else _UNGUARDED)
        if self.steps >= self._due:
            return self._checkpoint(now)
        if self._size(*self._probes.quick_sample()) <= self._surge_at:
            return False
        self._probes.collect(freeze=False)
        return self._runs_away(self._sample()) and self.end(Ending.CAP, together=False)

    def _size(self, address: float, resident: float) -> float:
        """A run without a guard may be very long, and its samples too far apart for late growth."""
        return resident if self._guard else address

    def _sample(self) -> Pressure:
        sample = self._probes.read(self.steps)
        self._on_sample(self.steps, sample)
        self._table.add(self.steps, sample)
        self._surge_at = self._size(*self._probes.quick_sample()) + _SURGE_BYTES
        return self._guard.check(self.steps, sample) if self._guard else Pressure()

    def _checkpoint(self, now: float) -> bool:
        schedule, measured = self._schedule, self.steps - self._schedule.warmup
        self._due = schedule.sample_after(self.steps)
        if self._settled_at[0] < DENSE_STEPS <= self.steps:
            self._settled_at = self.steps, now
        arrived = self._state.extension.beyond and 0 <= measured <= 1
        if arrived:  # so the least length is taken, as in any run
            self._deadline = math.inf
        self._probes.collect(freeze=arrived or self.steps in _FREEZE_AFTER)
        pressure = self._sample()
        if schedule.adaptive and measured >= self._next_look:
            self._look(measured)
        late = time.monotonic() > self._deadline
        more, capped = not self._state.passed, self._runs_away(pressure)
        wish = self._wanted(measured) if schedule.adaptive else RunExtension()
        try:
            # No `_replace` on this path: each leaves a tuple in a free list, which reads as growth.
            agreed = self._vote(Ballot(more, capped, late, pressure.hurry, wish.period, wish.start))
        except PeerLeft:
            return self.end(Ending.CAP if capped else Ending.LENGTH, together=False)
        if (
            reach := RunExtension(agreed.period, agreed.start, wish.beyond)
        ) != self._state.extension:
            self._adopt(reach)
            schedule, measured = self._schedule, self.steps - self._schedule.warmup
        if agreed.hurry:
            self._due = self.steps + 1
        if (
            agreed.capped
            or measured >= schedule.max_steps
            or (not agreed.more and measured >= schedule.min_steps)
        ):
            return self.end(Ending.CAP if agreed.capped else Ending.LENGTH)
        return agreed.late and self.end(Ending.CLOCK)

    def _wanted(self, measured: int) -> RunExtension:
        """Nothing until the least length, by when the pace of the steps is known."""
        predictor, schedule, state = self._predictor, self._schedule, self._state
        if state.extension.beyond:
            return state.extension
        if (
            predictor
            and predictor.changes != self._wished_at
            and (measured >= schedule.min_steps or any(self._wish))
        ):
            seconds = min(self._deadline - time.monotonic(), self._settings.max_seconds)
            most = max(
                self.steps + seconds / max(self.pace, 1e-9), schedule.warmup + schedule.min_steps
            )
            self._wished_at = predictor.changes
            self._wish = coverage.extension(
                self._events(), self._settings, state.setup, self.steps, most
            )
        return self._wish

    def _adopt(self, reach: RunExtension) -> None:
        self.amend(extension=reach)
        schedule = self._schedule = Schedule.of(self._settings, self._state.setup, reach)
        self._due, self._next_look = schedule.sample_after(self.steps), schedule.min_steps
        self._extended = self.steps < schedule.warmup + schedule.min_steps
        if self._guard:
            self._guard.schedule = schedule

    def _look(self, measured: int) -> None:
        if self._extended:  # an earlier pass says nothing of the event that it went on for
            self.amend(passed=False)
            self._deadline, self._extended = math.inf, False
        recording = self.recording()
        call, _, shapes = decide(recording, self._settings)
        # It went on for another rank. Growth since then must get the steps to show that it ends.
        ended = replace(recording, ending=Ending.LENGTH)
        grown = recording.passed and decide(ended, self._settings).leaks
        self.amend(passed=call is Judgement.UNDER and not grown)
        if call is not Judgement.TOO_FEW:
            self._deadline = min(self._deadline, time.monotonic() + self._settings.max_seconds)
            self._next_look = int(measured * _LOOK_EVERY) + 1
            self.rate = shapes.rate(LIVE) * 1000 / MB

    def _runs_away(self, pressure: Pressure) -> bool:
        if pressure.capped:
            since = runaway_from(self.recording(), self._settings, pressure.capped, pressure.urgent)
            self.amend(runaway_from=since)
        return self._state.runaway_from is not None
