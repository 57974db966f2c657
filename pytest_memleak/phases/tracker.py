"""Follows a job from one phase to the next, and reads its memory on the way."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from types import FrameType

from ..phase_log import EVAL, OTHER, TRAIN, WORKERS, Levels, PhaseLog, PhaseRecord, Run, SourceLine
from ..probes.probe_set import ProbeSet
from ..result import SIDES
from ..settings import Settings
from ..support import debug
from ..support.unpatched import time
from ..tracing import loops, source
from ..tracing.loops import Position, Positions
from .auditor import Auditor
from .audits import BesideTraining, DuringSteps
from .finder import Call, Key, PhaseFinder

_MOST_PHASES = 64  # Further ones count with the last of their kind.
_MOST_FOLDS = 24  # of one loop, likewise
_RECENT_RUNS, _MOST_SPANS = 4, 64
# Memory is read each time that a run has grown longer by this share, and by the clock as often as
# takes this share of the time.
_READ_EVERY, _READING_SHARE = 1 / 4, 0.0005
_READ_EVERY_IF_GROWING, _CLEAR_GAIN_BYTES = 1 / 32, 10_000_000
_SHORTEST_WAIT_SECONDS = 0.05
# A phase that runs at nearly every step is read for this many runs, and then only now and then.
_ALWAYS_READ_RUNS = 64
_FOLLOWED = (*SIDES, WORKERS)


class _Phase:
    """A phase's record, with what is needed to go on with it."""

    def __init__(self, record: PhaseRecord, first: Call | None) -> None:
        self.record = record
        self.first = first  # the call that counts its steps; None for a training
        self.audits = BesideTraining(record)
        self.interrupted: _Phase | None = None  # the training that its runs come between
        self.halfway_at, self.next_halfway = 1, Levels()
        self.entered_at, self.interruptions = 0.0, 0


class PhaseTracker:
    """Is told of each `step` and each outermost `call` of a module, and fills a `log`.

    It follows the thread that takes the steps, or until there is one, any thread.
    """

    def __init__(
        self,
        settings: Settings,
        root: Path,
        roots: Mapping[str, object],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called after each reading."""
        self.log = PhaseLog()
        self.auditor = Auditor(settings, root, roots)
        self._positions = Positions()
        self._root, self._on_change = root, on_change
        self._measured_steps: Callable[[], int] = lambda: 0
        self._finder = PhaseFinder()
        self._during_steps = DuringSteps(self.log, self.auditor)
        self._phases: dict[Hashable, _Phase] = {}
        self._loop_numbers: dict[Hashable, int] = {}
        self._current: _Phase | None = None
        self._training: _Phase | None = None
        self._step_position: Position | None = None
        self._optimizer: object = None
        self._thread: int | None = None
        self._lock = threading.Lock()
        self._read_at_step, self._read_at_time, self._wait = 0, math.inf, _SHORTEST_WAIT_SECONDS
        self._first_pass: tuple[int, int] | None = None

    @property
    def is_training(self) -> bool:
        return self._current is not None and self._current is self._training

    @property
    def awaits_another_gain(self) -> bool:
        """Whether something has gained once, so that the job is worth watching for longer."""
        begun = (phase for phase in self._phases.values() if phase.record.recent)
        return any(phase.audits.has_gained_once for phase in begun)

    def step(self, frame: FrameType, optimizer: object = None) -> None:
        """Notes a step of the training. `optimizer` is a value that tells one from the next."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._thread, position = threading.get_ident(), self._positions.of(frame)
            for call in self._finder.step(position):
                self._forget(call)
            is_new = optimizer != self._optimizer
            if is_new or position is not self._step_position or not self.is_training:
                self._enter_the_training(position, optimizer)
            self._count(frame)
        finally:
            self._lock.release()

    def call(self, frame: FrameType, position: Position, learns: bool) -> None:
        """Notes that a module is about to be called."""
        is_another_thread = self._thread not in (None, threading.get_ident())
        if is_another_thread or not self._lock.acquire(blocking=False):
            return
        try:
            call = Call(position, learns)
            if (key := self._finder.phase_of(call)) is None:
                if learns and self._training and not self.is_training:
                    self._switch_to(self._training)
                return
            phase = self._phases.get(key) or self._new_phase(key, call)
            if phase is not self._current and self._is_too_frequent(phase):
                phase.record.steps += call == phase.first
                return
            if phase is not self._current:
                phase.first, phase.interrupted = call, self._training
                phase.interruptions += self.is_training
                self._switch_to(phase)
            if call == phase.first:
                self._count(frame)
            elif not position.is_under_forward:
                phase.record.is_nested = True
        finally:
            self._lock.release()

    def restart(self, measured_steps: Callable[[], int], probes: ProbeSet) -> None:
        """Notes that a measurement begins to count the steps, perhaps in the place of another."""
        self._measured_steps, self.auditor.probes = measured_steps, probes
        for record in self.log.phases:
            record.first_step = 0
            for run in record.recent:
                run.first_step = run.last_step = 0
        self.log.changes.clear()
        self._during_steps = DuringSteps(self.log, self.auditor)

    def end(self) -> None:
        """Takes the last reading, as the process or the watched block ends."""
        self.auditor.stop_tracing()
        if (phase := self._current) and self._lock.acquire(blocking=False):
            levels = self.auditor.levels()
            self._leave(phase, levels, is_the_end=True)
            self._during_steps.at_the_end(levels, self._measured_steps())
            self._current = None
            self._lock.release()

    def _enter_the_training(self, position: Position, optimizer: object) -> None:
        is_the_first = self._training is None
        if is_the_first:
            self._find_loops_anew()
        number = self._loop_numbers.setdefault(position.loops, len(self._loop_numbers))
        training = self._training
        if not training or optimizer != self._optimizer or training.record.loop != number:
            if training and training is self._current and not training.record.recent[-1].steps:
                training.record.runs -= 1  # The call that began this run was the next fold's.
            training = self._training = self._training_phase(number, position, optimizer)
            self.log.trainings += optimizer != self._optimizer or is_the_first
            if training is not self._current or not self._is_too_frequent(training):
                self._switch_to(training)
        elif training is not self._current:
            self._switch_to(training)
        self._step_position, self._optimizer = position, optimizer

    def _training_phase(self, loop: int, position: Position, optimizer: object) -> _Phase:
        folds = [p for p in self._phases.values() if not p.first and p.record.loop == loop]
        if (loop, optimizer) in self._phases or len(folds) >= _MOST_FOLDS:
            return self._phases.get((loop, optimizer)) or folds[-1]
        return self._add((loop, optimizer), PhaseRecord(TRAIN, self._line(position), loop), None)

    def _new_phase(self, key: Key, call: Call) -> _Phase:
        record = PhaseRecord(OTHER if call.learns else EVAL, self._line(call.position))
        record.loop = self._loop_numbers.setdefault(key, len(self._loop_numbers))
        record.is_nested = len(call.position.loops) > 1
        return self._add(key, record, call)

    def _add(self, key: Hashable, record: PhaseRecord, first: Call | None) -> _Phase:
        if len(self._phases) >= _MOST_PHASES:
            alike = [phase for phase in self._phases.values() if bool(phase.first) == bool(first)]
            if alike:
                return alike[-1]
        phase = self._phases[key] = _Phase(record, first)
        self.log.phases.append(record)
        return phase

    def _forget(self, call: Call) -> None:
        """Drops a phase whose calls have turned out to be a part of the training."""
        for key, phase in list(self._phases.items()):
            if phase.first == call:
                del self._phases[key]
                self.log.phases[:] = [one for one in self.log.phases if one is not phase.record]
                if phase is self._current:
                    self._current = None
                self._note_the_current()
                if phase.interrupted:
                    phase.interrupted.record.runs -= phase.interruptions

    def _find_loops_anew(self) -> None:
        """Before the first step, a phase was known by a loop that may hold the training too."""
        phases = list(self._phases.values())
        self._phases.clear()
        for phase in phases:
            assert phase.first
            key = self._finder.key(phase.first.position)
            self._phases[phase if key in self._phases else key] = phase

    def _line(self, position: Position) -> SourceLine | None:
        return position.place and source.shown_line(position.place, self._root)

    def _note_the_current(self) -> None:
        record = self._current and self._current.record
        self.log.current = next((n for n, one in enumerate(self.log.phases) if one is record), None)

    def _is_too_frequent(self, phase: _Phase) -> bool:
        is_recent = time.monotonic() < phase.entered_at + self._wait
        return phase.record.runs > _ALWAYS_READ_RUNS and is_recent

    def _switch_to(self, phase: _Phase) -> None:
        self.auditor.stop_tracing()
        record, before, steps = phase.record, self._current, self._measured_steps()
        began, levels = time.monotonic(), self._read_levels()
        if before:
            self._leave(before, levels, is_the_end=False)
        debug.log(f"step {steps}: the {record.kind} at {record.line} begins, with {levels}")
        record.first_step = record.first_step if record.recent else steps
        record.runs += 1
        _begin_a_run(record, Run(steps, steps, levels, levels, levels))
        # A signal handler of the job may raise at any line, so the phase gets its run first.
        self._current, phase.entered_at = phase, began
        self._note_the_current()
        phase.halfway_at, phase.next_halfway, self._read_at_step = 1, levels, 1
        if phase.first:
            phase.audits.at_the_entry(self.auditor, levels, steps, self.log.trainings)
        self._on_change()

    def _leave(self, phase: _Phase, levels: Levels, is_the_end: bool) -> None:
        record, run = phase.record, phase.record.recent[-1]
        self._note_the_peaks(record)
        # As a process ends, its functions have returned and let go of what the phase kept.
        run.exit = Levels(*map(max, levels, run.latest)) if is_the_end else levels
        run.ends_the_job = is_the_end
        if not is_the_end:
            record.spans[-1] = record.spans[-1][0], time.time()
        if phase.first:
            phase.audits.at_the_exit(self.auditor, levels, run.last_step, self.log.trainings)

    def _count(self, frame: FrameType) -> None:
        assert self._current
        phase, run = self._current, self._current.record.recent[-1]
        phase.record.steps += 1
        run.steps += 1
        run.last_step = self._measured_steps()
        is_expected_last = phase.first is not None and phase.audits.is_at_its_last_step
        is_due = run.steps >= self._read_at_step or time.monotonic() > self._read_at_time
        if is_due or is_expected_last:
            self._read(phase, run, frame)

    def _read(self, phase: _Phase, run: Run, frame: FrameType) -> None:
        record = phase.record
        levels = run.latest = self._read_levels()
        run.steps_read = run.steps
        self._note_the_peaks(record)
        record.spans[-1] = record.spans[-1][0], time.time()
        grows = any(run.gain_in_the_loop(side) > _CLEAR_GAIN_BYTES for side in _FOLLOWED)
        share = _READ_EVERY_IF_GROWING if grows else _READ_EVERY
        self._read_at_step = run.steps + 1 + int(share * run.steps)
        if run.steps >= 2 * phase.halfway_at:
            run.halfway, phase.next_halfway = phase.next_halfway, levels
            run.halfway_step, phase.halfway_at = phase.halfway_at, run.steps
        if not phase.first:
            self._find_the_length(frame)
        if phase.first and (self._training or run.last_step == run.first_step):
            phase.audits.within(self.auditor, levels, run.last_step, self.log.trainings)
        else:
            changes = self._during_steps.within(levels, run.last_step, run.steps)
            # They still tell of this phase if an optimizer makes the measurement start anew.
            run.changes.update({change.side: change for change in changes if phase.first})
        self.log.buffers = self.auditor.buffers
        self._on_change()

    def _read_levels(self) -> Levels:
        began = time.monotonic()
        levels = self.auditor.levels()
        ended = time.monotonic()
        self._wait = max((ended - began) / _READING_SHARE, _SHORTEST_WAIT_SECONDS)
        self._read_at_time = ended + self._wait
        return levels

    def _note_the_peaks(self, record: PhaseRecord) -> None:
        host, cuda = self.auditor.reader.take_peaks()
        ours = self.auditor.probes.our_resident_bytes if self.auditor.probes else 0
        record.peak_host = max(record.peak_host, host - ours)
        record.peak_cuda = max(record.peak_cuda, cuda)

    def _find_the_length(self, frame: FrameType) -> None:
        """Takes the loops' passes for steps, if the first two steps were one pass apart."""
        assert self._training
        if self.log.trainings == 1 and self._training.record.steps == 1:
            self._first_pass = loops.passes(frame)
        elif self._first_pass:  # The second step is always read.
            (done, total), self._first_pass = self._first_pass, None
            if loops.passes(frame) == (done + 1, total):
                self.log.total_steps = total - done


def _begin_a_run(record: PhaseRecord, run: Run) -> None:
    if len(record.recent) == _RECENT_RUNS:
        oldest, kept = record.recent.pop(0), record.kept_before
        left = {side: oldest.left_at(record.recent[0], side) for side in _FOLLOWED}
        record.kept_before = Levels(**{side: kept.on(side) + left[side] for side in left})
    record.recent.append(run)
    if len(record.spans) == _MOST_SPANS:
        del record.spans[1:-1:2]
    record.spans.append((time.time(), time.time()))
