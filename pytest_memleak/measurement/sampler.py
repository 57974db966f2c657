"""Counts steps, takes samples, and says when there are enough of them."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..distributed.link import Ballot, PeerLeft
from ..lookahead.predictor import FIRST_LOOK, EventPredictor, Limit
from ..phase_log import PhaseLog
from ..probes.probe_set import ProbeSet
from ..recording import Ending, Event, Exemption, Loop, Recording, RunExtension, Setup
from ..settings import MB, Settings
from ..signals import LIVE, Sample
from ..support import debug
from ..support.unpatched import time
from ..verdict import coverage
from ..verdict.decide import decide, may_start_to_fragment, runaway_from, warm_up_numpy
from ..verdict.rules import Judgement
from ..verdict.schedule import DENSE_STEPS, Schedule
from .guard import Guard, Pressure
from .table import Table

# Between samples, the size of the process is checked now and then. A surge is sampled at once.
_SURGE_BYTES = 64 * MB
_CHECK_SECONDS = 0.04  # A process can fill about `_SURGE_BYTES` in this time.
_UNGUARDED_CHECK_SECONDS = 0.16  # where the loop would not be stopped anyway
_JUDGE_EVERY = 1.05  # times the length of the run when it was last judged
_FREEZE_AFTER = (1, DENSE_STEPS)  # Most lasting objects are made by these steps.
# A pass whose heap gains a little at every step goes on to this step, if that takes no more than
# this share of `max_seconds`. Fragmentation has been seen to begin at about step 1,500.
_STEPS_FOR_FRAGMENTATION, _SHARE_FOR_FRAGMENTATION = 3000, 0.25
_SHORTEST_STEP_SECONDS = 1e-9


class Sampler:
    """Fills a recording. Call `start`, and then `tick` after each step until it returns True.

    Most ticks only count. When the schedule says so, a tick takes a sample, judges the samples so
    far, and agrees with the other ranks on whether the run goes on. After its end, `resume` can
    make it measure anew.
    """

    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        probes: ProbeSet,
        vote: Callable[[Ballot], Ballot] | None = None,
        may_stop: bool = True,
        predictor: EventPredictor | None = None,
        on_sample: Callable[[int, Sample], None] = lambda step, sample: None,
        phases: PhaseLog | None = None,
    ) -> None:
        """`vote` is for a rank that has peers. With `may_stop`, runaway growth ends the run."""
        self.steps = 0
        self.mb_per_1k = math.nan  # of live host bytes, when the samples were last judged
        self.ranks_are_in_step = True  # All ended at the same step, so they can take further ones.
        self.is_growing = False  # Then the end of the growth should show soon after it has come.
        self._phases = phases or PhaseLog()
        self.exemptions: tuple[Exemption, ...] = ()
        self._settings, self._setup, self._probes = settings, setup, probes
        self._vote, self._on_sample = vote, on_sample
        self._schedule = Schedule.of(settings, setup)
        self._guard = Guard(probes.room) if may_stop else None
        # Tracing would disturb a window that opens within the first few steps.
        may_trace = self._schedule.window_opens > FIRST_LOOK[-1]
        self._lookahead = _Lookahead(settings, setup, predictor if may_trace else None)
        self._table = Table()
        self._pace = _Pace()
        # These four become fields of the recording.
        self._ending = Ending.NONE
        self._passed = False
        self._runaway_from: float | None = None
        self._extension = RunExtension()
        # These say when something is due next.
        self._sample_at_step = 1
        self._judge_at_measured = self._schedule.min_steps
        self._check_at_time = 0.0
        self._surge_at_bytes = math.inf
        self._deadline = math.inf
        self._awaits_extension = False  # An extension has raised `min_steps`, which lies ahead.
        self._looks_longer = False  # It has passed, and goes on in case the heap fragments.

    @property
    def now(self) -> float:
        """The time of the last tick."""
        return self._pace.last_tick

    @property
    def pace(self) -> float:
        """The seconds that a step takes."""
        return self._pace.seconds

    @property
    def only_looks_ahead(self) -> bool:
        """Whether the run has passed, and goes on for the sake of an event."""
        return self._awaits_extension and self._passed

    @property
    def limits(self) -> list[Limit]:
        """The lines in the running code that may limit a container."""
        predictor = self._lookahead.predictor
        return predictor.limits if predictor else []

    @property
    def notes(self) -> tuple[str, ...]:
        """What could not be seen when looking ahead."""
        predictor = self._lookahead.predictor
        return predictor.notes if predictor else ()

    def recording(self) -> Recording:
        return Recording(
            self._setup,
            tuple(self._table.rows),
            self._table.view(),
            self.steps,
            self._ending,
            passed=self._passed,
            runaway_from=self._runaway_from,
            looked=self._lookahead.has_looked,
            events=self._lookahead.events,
            extension=self._extension,
            exemptions=self.exemptions,
            phases=self._phases,
        )

    def start(self) -> None:
        warm_up_numpy()
        budget = self._settings.max_peak_cuda_mb
        self._probes.prepare(math.inf if budget is None else budget * MB)
        self._sample()
        self._pace.restart()

    def tick(self, is_slowed: bool = False) -> bool:
        """Counts a finished step, and returns True if that has ended the run.

        A step that a diagnosis has slowed does not count towards the pace.
        """
        self.steps += 1
        self._pace.count(is_slowed)
        if not self._lookahead.is_due(self.steps):
            return self._sample_if_due()
        self.pause_looking_ahead()
        if self._sample_if_due():
            return True
        self._lookahead.go_on(self.steps, self.pace)
        return False

    def skip(self) -> None:
        """Counts a step that a diagnosis has slowed, and takes no sample."""
        self.steps += 1
        self._pace.count(is_slowed=True)

    def cut_short(self) -> None:
        """Ends the run because the loop has ended first. The rules of `Loop.THEIRS` then apply."""
        self._end(Ending.LENGTH)
        self.ranks_are_in_step = False
        if self._setup.loop is Loop.EITHER:
            self._setup = replace(self._setup, loop=Loop.THEIRS)

    def resume(self, steps: int, extension: RunExtension) -> None:
        """Measures anew from the start of `extension` on. The loop has taken `steps` by now."""
        self._probes.collect(freeze=True)
        self.steps = steps
        self._pace.restart()
        self._deadline = self.now + self._settings.max_seconds
        self._ending, self._passed, self._runaway_from = Ending.NONE, False, None
        self._extend(extension)

    def pause_looking_ahead(self) -> None:
        if self._lookahead.predictor:
            self._lookahead.predictor.pause()

    def stop_looking_ahead(self) -> None:
        if self._lookahead.predictor:
            self._lookahead.predictor.close()

    @property
    def _measured(self) -> int:
        return self.steps - self._schedule.warmup

    def _sample_if_due(self) -> bool:
        is_due = self.steps >= self._sample_at_step
        if not is_due and self.now < self._check_at_time:
            return False
        self._check_at_time = self.now + (
            _CHECK_SECONDS if self._guard else _UNGUARDED_CHECK_SECONDS
        )
        if is_due:
            return self._sample_and_judge()
        if self._size() <= self._surge_at_bytes:
            return False
        self._probes.collect(freeze=False)
        if not self._runs_away(self._sample()):
            return False
        self.ranks_are_in_step = self._vote is None  # Peers would not vote before the next sample.
        return self._end(Ending.CAP)

    def _size(self) -> float:
        """Returns the size that is watched for a surge.

        A guard needs resident memory. Without one, a surge only brings an early sample of late
        growth, and address space shows that even before the memory is touched.
        """
        address_space, resident = self._probes.quick_sample()
        return resident if self._guard else address_space

    def _sample(self) -> Pressure:
        sample = self._probes.read(self.steps)
        self._on_sample(self.steps, sample)
        self._table.add(self.steps, sample)
        self._surge_at_bytes = self._size() + _SURGE_BYTES
        return self._guard.check(self.steps, sample, self._schedule) if self._guard else Pressure()

    def _sample_and_judge(self) -> bool:
        schedule = replace(self._schedule, sparse=False) if self.is_growing else self._schedule
        self._sample_at_step = schedule.sample_after(self.steps)
        if self.steps == DENSE_STEPS:  # The first steps are slower than the rest.
            self._pace.restart()
        begins_anew = self._extension.restarts and 0 <= self._measured <= 1
        if begins_anew:
            self._deadline = math.inf  # The clock starts again once it has taken `min_steps`.
        self._probes.collect(freeze=begins_anew or self.steps in _FREEZE_AFTER)
        pressure = self._sample()
        if self._schedule.adaptive and self._measured >= self._judge_at_measured:
            self._judge()
        wish = self._wanted_extension()
        is_late, is_capped = time.monotonic() > self._deadline, self._runs_away(pressure)
        # No `_replace` on this path: each leaves a tuple in a free list, which reads as growth.
        wants_more = not self._passed or self._looks_longer
        mine = Ballot(wants_more, is_capped, is_late, pressure.hurry, wish.period, wish.start)
        try:
            agreed = self._vote(mine) if self._vote else mine
        except PeerLeft:
            self.ranks_are_in_step = False
            return self._end(Ending.CAP if is_capped else Ending.LENGTH)
        if (
            extension := RunExtension(agreed.period, agreed.start, wish.restarts)
        ) != self._extension:
            self._extend(extension)
        return self._follow(agreed)

    def _follow(self, agreed: Ballot) -> bool:
        """Does what the ranks have agreed on, and returns True if that ends the run."""
        schedule = self._schedule
        if agreed.hurry:
            self._sample_at_step = self.steps + 1
        if agreed.capped:
            return self._end(Ending.CAP)
        if self._measured >= (schedule.max_steps if agreed.more else schedule.min_steps):
            return self._end(Ending.LENGTH)
        return agreed.late and self._end(Ending.CLOCK)

    def _judge(self) -> None:
        if self._awaits_extension:  # An earlier pass says nothing of the event that it went on for.
            self._passed, self._awaits_extension, self._deadline = False, False, math.inf
        recording = self.recording()
        judgement, signal, shapes = decide(recording, self._settings)
        # A rank that has passed goes on for its peers. If it grows, it loses that pass.
        has_grown_since = (
            self._passed and decide(replace(recording, ending=Ending.LENGTH), self._settings).leaks
        )
        self._passed = judgement is Judgement.UNDER and not has_grown_since
        # Once begun, it goes on, since the rate changes just as the heap starts to fragment.
        is_suspect = self._looks_longer or (self._passed and may_start_to_fragment(shapes))
        self._looks_longer = is_suspect and self._can_look_longer()
        if judgement is not Judgement.TOO_FEW:
            self._deadline = min(self._deadline, time.monotonic() + self._settings.max_seconds)
            self._judge_at_measured = int(self._measured * _JUDGE_EVERY) + 1
            self.mb_per_1k = shapes.rate(LIVE) * 1000 / MB
        if debug.is_on():
            debug.log(
                f"step {self.steps}: {judgement.name} on {signal.name}, which gains "
                f"{shapes.rate(signal):.4g} a step"
            )

    def _can_look_longer(self) -> bool:
        seconds = _SHARE_FOR_FRAGMENTATION * self._settings.max_seconds
        is_cheap = _STEPS_FOR_FRAGMENTATION * self.pace <= seconds
        return is_cheap and self._setup.fresh and self._measured < _STEPS_FOR_FRAGMENTATION

    def _wanted_extension(self) -> RunExtension:
        if not self._schedule.adaptive:
            return RunExtension()
        if self._extension.restarts:
            return self._extension
        seconds = min(self._deadline - time.monotonic(), self._settings.max_seconds)
        return self._lookahead.wanted_extension(self.steps, self._schedule, self.pace, seconds)

    def _extend(self, extension: RunExtension) -> None:
        debug.log(f"step {self.steps}: the run is laid out as {extension}")
        self._extension = extension
        self._schedule = Schedule.of(self._settings, self._setup, extension)
        self._sample_at_step = self._schedule.sample_after(self.steps)
        self._judge_at_measured = self._schedule.min_steps
        self._awaits_extension = self._measured < self._schedule.min_steps

    def _runs_away(self, pressure: Pressure) -> bool:
        if pressure.capped:
            self._runaway_from = runaway_from(
                self.recording(), self._settings, pressure.capped, pressure.urgent
            )
        return self._runaway_from is not None

    def _end(self, ending: Ending) -> bool:
        self.stop_looking_ahead()
        self._ending = ending
        self._lookahead.update_events(self.pace)
        if self._schedule.open_ended or self._measured < self._schedule.min_steps:
            # The run was not as long as planned. Its window is laid out for the events that it saw.
            events = self._lookahead.events
            covered = coverage.extension(events, self._settings, self._setup, 0, self.steps)
            self._extension = (
                covered if self._schedule.adaptive or covered.start else RunExtension()
            )
        return True


class _Pace:
    """The mean time of the steps since the last `restart`, or until there is one, before it."""

    def __init__(self) -> None:
        self.last_tick = time.monotonic()
        self._steps, self._total, self._earlier = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._total / self._steps if self._steps else self._earlier

    def count(self, is_slowed: bool) -> None:
        before, self.last_tick = self.last_tick, time.monotonic()
        if not is_slowed:
            self._steps += 1
            self._total += self.last_tick - before

    def restart(self) -> None:
        self._earlier, self._steps, self._total = self.seconds, 0, 0.0
        self.last_tick = time.monotonic()


class _Lookahead:
    """Keeps the events that a predictor has found, and says how long a run they ask for."""

    def __init__(self, settings: Settings, setup: Setup, predictor: EventPredictor | None) -> None:
        self.predictor = predictor
        self.has_looked = False
        self.events: tuple[Event, ...] = ()
        self._settings, self._setup = settings, setup
        self._wish = RunExtension()
        self._changes_at_wish = 0

    def is_due(self, steps: int) -> bool:
        return self.predictor is not None and 0 <= self.predictor.due <= steps

    def go_on(self, steps: int, pace: float) -> None:
        assert self.predictor
        self.predictor.between(steps)
        if self.predictor.changes or self.predictor.due < 0:
            self.has_looked = True
            self.update_events(pace)

    def update_events(self, pace: float) -> None:
        self.events = self.predictor.events(pace) if self.predictor else ()

    def wanted_extension(
        self, steps: int, schedule: Schedule, pace: float, seconds_left: float
    ) -> RunExtension:
        """Returns the longer run that would cover the events, as far as the time allows.

        It asks for none before `min_steps`, since only then is the pace of the steps known.
        """
        predictor, least = self.predictor, schedule.warmup + schedule.min_steps
        has_news = predictor and predictor.changes != self._changes_at_wish
        if predictor and has_news and (steps >= least or any(self._wish)):
            self._changes_at_wish = predictor.changes
            affordable = max(steps + seconds_left / max(pace, _SHORTEST_STEP_SECONDS), least)
            self._wish = coverage.extension(
                predictor.events(pace), self._settings, self._setup, steps, affordable
            )
        return self._wish
