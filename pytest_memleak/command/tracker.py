"""One rank of a watched job: it measures, and diagnoses growth on the job's own next steps."""

import atexit
import math
import multiprocessing.util
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from ..diagnose import wording
from ..diagnose.investigation import Investigation
from ..distributed import collectives, seat
from ..distributed.link import Link
from ..lookahead.predictor import EventPredictor
from ..measurement import environment
from ..measurement.alongside import worth_a_diagnosis
from ..measurement.guard import CAP_BYTES
from ..measurement.sampler import Sampler
from ..probes import process
from ..probes.probe_set import Probes
from ..recording import Ending, Loop, Recording, Setup
from ..settings import DEFAULT_MAX_STEPS, merge, parse
from ..signals import HANDLES
from ..support import text
from ..support.unpatched import io, json, os, read_bytes, time
from ..tracing import ownership, tracer
from ..verdict.decide import Decision, decide
from ..verdict.schedule import FEWEST_WATCHED_STEPS
from . import faults
from .journal import Journal, State

LINK = Link()  # where the digest of this process's first batches is left
_LOOK_EVERY = 1.5  # times the length at the last look
_LOOK_SECONDS = 10.0  # or this long, if that comes sooner
_UNJUDGED_BYTES = 100_000_000  # more than the steps since the last sample can hide
_MOST_DIAGNOSES = 3  # as the first growth may be a cache's; an established leak gets one more


class Tracker:
    def __init__(self, folder: str, script: str, step_is: str) -> None:
        job = json.loads(read_bytes(f"{folder}/job"))
        self.step_is = step_is
        self._folder, self._root, self._stops = folder, Path(job["root"]), job["stop"]
        self._settings = merge(parse(job["settings"]))
        self._long = self._settings.max_steps or DEFAULT_MAX_STEPS  # steps, as a test would wait
        place = seat.seat()
        local_ranks = seat.ranks_on_this_machine(place)
        io.open(f"{folder}/rank-{os.getpid()}", "wb").close()
        self._journal = Journal(folder, f"{os.getpid()}-{time.time_ns()}")
        self._probes = Probes(
            fresh=True,
            may_collect=False,
            local_ranks=local_ranks,
            exact_peak=False,
            is_rank=lambda pid: os.path.exists(f"{folder}/rank-{pid}"),
        )
        setup = Setup(
            loop=Loop.SHARED if self._stops else Loop.USERS,
            misses_live_bytes=self._probes.host.misses_live_bytes,
            start_bytes=process.quick_sample()[1],
            local_ranks=local_ranks,
            sparse=True,
        )
        # A job that runs to its end shows all that it does.
        looks = self._stops and self._settings.look_ahead
        self._predictor = (
            EventPredictor(self._root, again=self._settings.steps is None) if looks else None
        )
        self._meter = Sampler(
            self._settings,
            setup,
            self._probes,
            on_sample=self._journal.add,
            guarded=self._stops,
            predictor=self._predictor,
        )
        self._investigation = Investigation(self._settings, setup, self._probes, {}, False)
        bare = self._meter.recording()
        self._state = State(bare, os.getpid(), script, step_is, time.time(), *place)
        self._state.launch, self._state.attempt = seat.attempt()
        ownership.adopt_the_trainer(sys._getframe())
        self._collectives, self._used_group = collectives.started(), False
        self._diagnosis: Generator[None, None, None] | None = None
        self._calls = self._diagnoses = self._timed_steps = 0
        self._seconds = 0.0
        self._growing_since: tuple[int, float] | None = None  # a step, and its time
        self._measuring = self._owned = True
        self._tentative = False
        self._state.environment = environment.describe(self._probes)
        self._meter.start()
        self._save()
        self._stepped_at = time.monotonic()
        self._look_at, self._look_by = FEWEST_WATCHED_STEPS, self._stepped_at + _LOOK_SECONDS
        atexit.register(self.exit)
        multiprocessing.util.Finalize(None, self.exit, exitpriority=0)  # a fork skips atexit

    def tick(self, tentative: bool) -> None:
        """`tentative` steps settle nothing while the job runs, unless they go on for long."""
        meter, before, self._stepped_at = self._meter, self._stepped_at, time.monotonic()
        if not self._diagnosis:  # which slows the steps
            self._timed_steps += 1
            self._seconds += self._stepped_at - before
        self._calls += 1
        meter.pause_looking()  # before a diagnosis can begin to trace
        self._tentative = tentative and self._calls < self._long
        if self._diagnosis and next(self._diagnosis, False) is False:
            self._diagnosis = None
            self._save()
        if self._measuring and tracer.at_work():
            meter.steps += 1  # what a sample allocates would be charged to the job's line
        elif self._measuring and meter.tick():
            self._measuring = False
            self._diagnose(decide(self._recording(), self._settings))
            self._save()
        elif self._measuring and (meter.steps >= self._look_at or self._stepped_at > self._look_by):
            self._look()
            self._save()
        elif not (self._measuring or self._state.decided or self._diagnosis or self._tentative):
            self._save()

    def discard(self) -> None:
        self.disown()
        self._probes.close()
        self._journal.discard()

    def disown(self) -> None:
        """Write no more, as in a forked child, and stop tracing."""
        self._owned = False
        self._meter.stop_looking()
        if self._diagnosis:
            self._diagnosis.close()

    def exit(self) -> None:
        if self._owned:
            with faults.kept_from_the_job(self._folder):
                self._meter.stop_looking()
                if self._diagnosis:
                    self._diagnosis.close()
                self._state.exited, self._diagnosis = True, None
                self._state.notes = tuple(self._last_words())
                if error := _uncaught():
                    self._state.failure = f"ended with an uncaught {type(error).__name__}"
                self._save()
        self._owned = False

    def _last_words(self) -> Iterator[str]:
        if error := _uncaught():
            yield f"This process ended with an uncaught {type(error).__name__}."
        seen = self._probes.peak_at_last_sample
        if seen and (gained := self._probes.keep_peak() - seen) > _UNJUDGED_BYTES:
            yield f"Its peak rose by {text.size(gained)} after its last sample, unjudged."

    def _look(self) -> None:
        steps, now, settings = self._meter.steps, time.monotonic(), self._settings
        self._look_at = min(int(steps * _LOOK_EVERY) + 1, steps + self._long // 4 + steps // 64)
        self._look_by = now + _LOOK_SECONDS
        decision = decide(self._recording().as_if_over(), settings)
        if not decision.leaks or self._tentative:
            self._growing_since, self._state.established = None, False
            self._state.diagnosed = False
            return
        shape, room = decision.shapes[decision.signal], decision.shapes.room(decision.signal)
        step, then = self._growing_since = self._growing_since or (int(shape.start), now)
        large = shape.growth >= min(
            math.inf if decision.signal in HANDLES else CAP_BYTES, room.free
        )
        waited = steps >= decision.shapes.schedule.min_steps and now - then >= settings.max_seconds
        self._state.established = bool(large or waited or steps - step >= self._long)
        if large or worth_a_diagnosis(decision):
            self._diagnose(decision)

    def _diagnose(self, decision: Decision) -> None:
        settled = self._state.established or not self._measuring
        allowed = self._settings.diagnose_seconds and self._diagnoses < _MOST_DIAGNOSES + settled
        if allowed and decision.leaks and not (self._diagnosis or self._state.diagnosed):
            self._diagnoses += 1
            self._diagnosis = self._searching(decision)

    def _searching(self, decision: Decision) -> Generator[None, None, None]:
        investigation, meter, state = self._investigation, self._meter, self._state
        self._probes.begin_diagnosis(meter.steps, decision.shapes.gross_rates)
        limits = self._predictor.limits if self._predictor else ()
        try:
            yield from investigation.search(decision, self._calls, limits, self._step_seconds)
        finally:
            if self._owned:
                case, investigation.case = investigation.case, None
                state.findings = wording.findings(case, self._root, 0) if case else ()
                state.remarks = wording.remarks(case) if case else ()
                state.diagnosed = bool(case and not case.paused)
                del case
                self._probes.end_diagnosis(meter.steps)
                meter.amend(exemptions=tuple(investigation.exemptions))
        claimed = any(exemption.claim for exemption in investigation.exemptions)
        if investigation.extension.start and (claimed or not self._measuring):
            meter.resume(self._calls - 1, investigation.extension)
            investigation.start_over()
            self._measuring = True

    @property
    def _step_seconds(self) -> float:
        return self._seconds / max(self._timed_steps, 1)

    def _recording(self) -> Recording:
        self._used_group |= collectives.started() > self._collectives
        totals = self._probes.totals(self._meter.steps)
        totals = replace(totals, used_group=self._used_group, batches=LINK.batches)
        pace, notes = (
            self._step_seconds,
            totals.notes + (self._predictor.notes if self._predictor else ()),
        )
        return replace(
            self._meter.recording(),
            totals=replace(totals, step_seconds=pace, pace=pace, notes=notes),
        )

    def _save(self) -> None:
        state = self._state
        if self._measuring or state.recording.ending is Ending.NONE:
            state.recording = self._recording()
        state.recording = self._investigation.amended(state.recording)
        state.diagnosing = self._diagnosis is not None
        state.decided = not (self._measuring or self._diagnosis or self._tentative)
        self._journal.save(state)


def _uncaught() -> Exception | None:
    """pytest and IPython note errors in the same place, but those never reached the top frame."""
    error, trace = (getattr(sys, name, None) for name in ("last_value", "last_traceback"))
    is_top = trace is not None and trace.tb_frame.f_back is None
    return error if is_top and isinstance(error, Exception) else None
