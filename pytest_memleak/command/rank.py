"""One rank of a watched job, as seen from inside: a measurement that writes a journal."""

import sys
from pathlib import Path

from ..distributed import position
from ..distributed.link import Link
from ..measurement import out_of_memory
from ..measurement.inputs import Context, Policy, Workload
from ..measurement.measurement import Measurement, Stage
from ..phase_log import Levels
from ..probes import process
from ..support.unpatched import io, os, time
from ..verdict import baseline, ongoing, phase_rules
from ..verdict.conclude import final_decision
from .journal import Instructions, Journal, RankState, Status

# The phases are saved when another begins or memory has moved by this much, within a share of the
# time, and in any case after this long.
_MOVED_BYTES, _SAVING_SHARE, _FIRST_SAVING_SECONDS, _SAVE_SECONDS = 8_000_000, 0.001, 0.2, 5.0
_WAIT_TIMES_AS_LONG = 4  # as the steps that the verdict took
_CHANGES = 3  # between inventories, which show what a loop keeps in each pass


class WatchedRank:
    """Is made when a process first takes a step, and gets a `tick` for each step from then on.

    Each sample goes to its journal at once, and the rest whenever it changes. So the watcher has a
    verdict however the process ends. `exit` completes the journal of one that ends in order.
    """

    def __init__(
        self,
        folder: str,
        script: str,
        workload: Workload,
        link: Link,
        start_bytes: int | None,
    ) -> None:
        """`start_bytes` were resident before the job built anything, if that is known."""
        self.step_is = workload.step_is
        instructions, place = Instructions.read(folder), position.of_a_watched_process()
        settings = instructions.adopted_settings()
        link.rank, link.world_size = place.rank or 0, place.world_size
        link.local_size = position.ranks_on_this_machine(place)
        io.open(f"{folder}/rank-{os.getpid()}", "wb").close()
        self._journal = Journal(folder, f"{os.getpid()}-{time.time_ns()}")
        context = Context(
            script,
            link,
            fresh=True,
            start_bytes=start_bytes or process.quick_sample()[1],
            root=Path(instructions.root),
            baseline=baseline.of_rank(instructions.baseline, link.rank, settings),
            is_rank=lambda pid: os.path.exists(f"{folder}/rank-{pid}"),
            on_sample=self._journal.add,
            on_change=self._save,
        )
        policy = Policy.for_a_command(instructions.stop, settings)
        self._measurement = Measurement(settings, policy, context, workload)
        self._patience = ongoing.patience(settings)
        self._ticks, self._is_tentative = 0, False
        assert workload.phases
        self._phases = workload.phases
        self._saved_phase: tuple[object, Levels, float] = (None, Levels(), 0.0)
        self._saving_seconds, self._saved_cuda_peak = 0.0, 0
        self._grows_by_a_guessed_step = False
        self._done_at: tuple[int, float] | None = None  # a tick, and a time
        self._state = RankState(
            pid=os.getpid(),
            script=script,
            began=time.time(),
            rank=place.rank,
            world_size=place.world_size,
            local_size=place.local_size,
            environment=self._measurement.environment(),
        )
        self._state.launch, self._state.attempt = position.torchrun_attempt()
        self._measurement.start()

    def tick(self, is_tentative: bool) -> None:
        """Counts a step. After `max_steps` tentative ones, they count like any other."""
        self._ticks += 1
        was_tentative = self._is_tentative
        self._is_tentative = is_tentative and self._ticks < self._patience
        self._measurement.tick(self._is_tentative)
        is_waiting = self._done_at is not None and self._state.status is not Status.DECIDED
        if (was_tentative and not self._is_tentative) or (is_waiting and not self._waits()):
            self._save()

    def save_the_phases(self) -> None:
        """Call it after each of their readings."""
        began, log = time.monotonic(), self._phases.log
        assert log.last_phase
        place, levels = (log.current, log.last_phase.runs), log.last_phase.recent[-1].latest
        saved_place, saved_levels, saved_at = self._saved_phase
        moved = max(abs(now - then) for now, then in zip(levels, saved_levels, strict=True))
        allowed = _FIRST_SAVING_SECONDS + _SAVING_SHARE * (began - self._measurement.began)
        has_news = (place != saved_place or moved > _MOVED_BYTES) and self._saving_seconds < allowed
        if has_news or began > saved_at + _SAVE_SECONDS:
            # The recording has the log itself, but the GPU's peak only as of when it was read.
            if (peak := max(phase.peak_cuda for phase in log.phases)) > self._saved_cuda_peak:
                self._state.recording, self._saved_cuda_peak = self._measurement.recording(), peak
            self._journal.save(self._state)
            self._saved_phase = place, levels, time.monotonic()
            self._saving_seconds += time.monotonic() - began

    def stop_tracing(self) -> None:
        self._measurement.stop_tracing()

    def discard(self) -> None:
        """Takes back all that it has measured, as when an optimizer takes its first step."""
        self._measurement.close()
        self._journal.discard()
        del self._measurement  # It refers back to us, so its table would be freed in a later step.

    def exit(self) -> None:
        error = uncaught_error()
        if error:
            self._state.notes = (f"This process ended with an uncaught {type(error).__name__}.",)
            self._state.failure = f"ended with an uncaught {type(error).__name__}"
        self._measurement.end(error or out_of_memory_error())
        self._state.exited = True
        self._save()

    def _save(self) -> None:
        self._state.recording, self._state.status = self._measurement.recording(), self._status()
        self._journal.save(self._state)

    def _waits(self) -> bool:
        """Whether the job should run on after its verdict, to show if a gain comes again."""
        assert self._done_at
        ticks, then = self._done_at
        has_time = time.monotonic() < then + self._measurement.settings.max_seconds
        is_near = self._ticks < _WAIT_TIMES_AS_LONG * ticks
        may_be_diluted = self._grows_by_a_guessed_step and len(self._phases.log.changes) < _CHANGES
        return has_time and (may_be_diluted or (is_near and self._phases.awaits_another_gain))

    def _status(self) -> Status:
        measurement = self._measurement
        if measurement.stage is Stage.DONE and not self._is_tentative:
            if not self._done_at:
                self._done_at = self._ticks, time.monotonic()
                shapes = final_decision(self._state.recording, measurement.settings).shapes
                self._grows_by_a_guessed_step = phase_rules.may_be_diluted(shapes)
            if not self._waits():
                return Status.DECIDED
        # A leak is announced with its cause, so a diagnosis that has begun is waited for.
        is_searching = measurement.stage in (Stage.SAMPLING_AND_DIAGNOSING, Stage.DIAGNOSING)
        if measurement.leak_is_established and (
            not is_searching or self._state.status is Status.LEAKING
        ):
            return Status.LEAKING
        return Status.MEASURING


def uncaught_error() -> Exception | None:
    """Returns the error that is ending this process, if one is."""
    # pytest and IPython note errors in the same place, but those never reached the top frame.
    error, trace = (getattr(sys, name, None) for name in ("last_value", "last_traceback"))
    is_top = trace is not None and trace.tb_frame.f_back is None
    return error if is_top and isinstance(error, Exception) else None


def out_of_memory_error() -> BaseException | None:
    """Returns the out-of-memory error that is ending this process, if one is."""
    error = uncaught_error() or sys.exc_info()[1]
    if isinstance(error, SystemExit):  # torch's `spawn` catches a rank's error, and then exits.
        error = error.__context__
    return error if error and out_of_memory.is_one(error) else None
