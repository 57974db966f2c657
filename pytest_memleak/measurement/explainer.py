"""Takes further steps to find what causes some growth, or what makes up a step's peak."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from .. import signals as s
from ..diagnose import peak, wording
from ..diagnose.diagnosis import FurtherSteps, Leak, matches
from ..diagnose.investigation import Investigation
from ..diagnose.sandbox import in_a_copy
from ..probes import heap
from ..probes.peak_readers import CudaPeakReader, HostPeakReader, PassiveHostPeakReader, PeakReader
from ..probes.probe_set import ProbeSet
from ..recording import Ending, Exemption, Explanation, Recording, RunExtension, Setup
from ..result import StepPeak
from ..settings import MB, Settings
from ..support import debug
from ..tracing import threads
from ..verdict import baseline, ongoing
from ..verdict.decide import Decision, Shapes, decide
from ..verdict.rules import Judgement
from ..verdict.schedule import Schedule
from .inputs import Context, Policy, Workload
from .sampler import Sampler

_MOST_EARLY_DIAGNOSES = 3  # The first growth may be a cache's. An established leak gets one more.
_LONGEST_PERIOD = 1 / 8  # of the run; the peak of a longer one would take too many further steps
_COPY_START_SECONDS = 5
_COPY_SLOWDOWN = 4  # A copy has one thread, and must copy each page that it writes to.
_MOST_NAME_CHARACTERS = 120  # in the name of a file


def wants_a_step(further_steps: FurtherSteps | None) -> bool:
    """Runs the generator until it asks for a step, and returns False if it ends instead."""
    return further_steps is not None and next(further_steps, False) is None


class Explainer:
    """Decides what a measurement needs explained, and keeps what was found.

    Growth goes to an `Investigation`, and a peak to `diagnose.peak`. Both need further steps.
    `explain_early` and `explain` give those. Once they have ended or have been closed,
    `keep_findings` keeps what was found, and `add_findings` puts that in a recording.
    """

    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        probes: ProbeSet,
        policy: Policy,
        context: Context,
        workload: Workload,
    ) -> None:
        self._settings, self._probes = settings, probes
        self._policy, self._context, self._workload = policy, context, workload
        self._is_open_ended = Schedule.of(settings, setup).open_ended
        self._may_diagnose = settings.diagnose_seconds > 0
        self._investigation = Investigation(
            settings, setup, probes, workload.roots, policy.may_experiment, _artifact(context)
        )
        self.extension = RunExtension()  # a longer run that would settle what is left open
        self._explanation = Explanation()
        self._explained: Leak | None = None  # the growth that its findings are about
        self._counters: Mapping[str, Callable[[], int | None]] = {}
        self._counts: dict[str, int] = {}  # of the items of its holders, when last counted
        self._was_diagnosed = False
        self._step_peak: StepPeak | None = None
        self._early_diagnoses = 0
        self._retry_at_step = 0  # after a diagnosis that has found nothing
        self._threads_time: list[object] = []
        self._copies = contextlib.ExitStack()  # waits for sealed copies to end

    @property
    def exemptions(self) -> tuple[Exemption, ...]:
        return tuple(self._investigation.exemptions)

    @property
    def must_run_past_a_limit(self) -> bool:
        """Whether growth was exempted for a limit that only a longer run can show to work."""
        return bool(self.extension.start) and any(one.claim for one in self.exemptions)

    def note_other_threads(self) -> None:
        """Call it before the first step, to learn later whether other threads share the work."""
        if self._policy.may_experiment:
            self._threads_time = threads.time_of_other_threads()

    def explain_early(
        self, decision: Decision, is_established: bool, sampler: Sampler
    ) -> FurtherSteps | None:
        """Returns a diagnosis of the steps so far, or None if they need none."""
        suspect = ongoing.suspect(decision, self._context.baseline)
        if not suspect:
            self._investigation.forget_diagnosis()
            # The findings stay, as they may name what each epoch keeps until it ends.
            self._explanation = replace(self._explanation, is_current=False, remarks=())
        if not self._may_diagnose:
            return None
        may_retry = not self._explanation.findings and sampler.steps >= self._retry_at_step
        is_wanted = may_retry or not self._explanation.is_current
        has_a_turn = self._early_diagnoses < _MOST_EARLY_DIAGNOSES + is_established
        if suspect and is_wanted and has_a_turn and ongoing.is_worth_a_diagnosis(suspect):
            self._early_diagnoses += 1
            return self._find_cause(suspect, sampler.steps + 1, sampler)
        if not self._step_peak and self._peak_has_failed(decision):
            reader = self._peak_reader(decision.shapes, has_failed=True, job_goes_on=True)
            return self._find_peak(reader, decision.shapes, has_failed=True) if reader else None
        return None

    def explain(
        self, recording: Recording, steps: int, sampler: Sampler, unfinished: FurtherSteps | None
    ) -> FurtherSteps:
        """Explains the verdict on a recording, after an `unfinished` early diagnosis if any."""
        self._probes.keep_peak()
        self.extension = RunExtension()
        if unfinished:
            with contextlib.closing(unfinished):
                while True:  # It has asked for the next step already.
                    yield
                    steps += 1
                    if not wants_a_step(unfinished):
                        break
            self.keep_findings()
        decision = decide(self.add_findings(recording), self._settings)
        suspect = ongoing.suspect(decision, self._context.baseline)
        # A pass is searched for what each epoch keeps, unless its length is fixed.
        within_epoch = (
            not self._settings.steps and "grows-within-epoch" not in self._settings.ignore
        )
        is_wanted = not self._explanation.is_current if suspect else within_epoch
        if self._may_diagnose and is_wanted and not self.extension.start:
            yield from self._find_cause(suspect or decision, steps, sampler)
            if self.exemptions:
                decision = decide(self.add_findings(recording), self._settings)
        has_failed = self._peak_has_failed(decision)
        is_compared = self._context.is_recorded and self._context.fresh
        is_wanted = has_failed or (is_compared and decision.judgement is Judgement.UNDER)
        if not is_wanted or self.extension.start:
            return
        job_goes_on = self._is_open_ended or not self._policy.may_stop
        if reader := self._peak_reader(decision.shapes, has_failed, job_goes_on):
            yield from self._find_peak(reader, decision.shapes, has_failed)

    def explain_without_steps(self, decision: Decision) -> None:
        """Looks for a leak's holder in the heap as it is, when no step is left to take."""
        if self._may_diagnose and self._policy.may_collect and decision.leaks:
            self._investigation.post_mortem(decision)
            self.keep_findings()

    def keep_findings(self) -> None:
        """Keeps what the last diagnosis has found, whether it was finished or not."""
        explanation = self._investigation.explanation(self._context.root)
        leak = self._investigation.leak
        if explanation.findings:
            self._explained, self._counters, self._counts = leak, self._investigation.counters, {}
        elif self._explanation.findings and _is_the_same_growth(leak, self._explained):
            # The loop may have ended this diagnosis early, so what an earlier one found stands.
            explanation = replace(self._explanation, is_current=True)
        if explanation != Explanation() or self._explanation.is_current:
            self._explanation = explanation
        self.recount()

    def recount(self) -> None:
        """Counts the holders' items anew, since a loop goes on after its diagnosis."""
        for name, count in self._counters.items():
            if (items := count()) is not None:
                self._counts[name] = items

    def add_findings(self, recording: Recording) -> Recording:
        return replace(
            self._investigation.amended(recording),
            explanation=wording.with_counts(self._explanation, self._counts),
            was_diagnosed=self._was_diagnosed,
            step_peak=self._step_peak,
        )

    def start_over(self) -> None:
        """Forgets all but the exemptions, since the run is measured anew."""
        if self._investigation.needs_thaw:
            self._probes.stop_freezing()
        self._investigation.start_over()
        self._explanation, self.extension = Explanation(), RunExtension()

    def close(self) -> None:
        """Lets go of the user's objects, so that a failed test's leak does not live on in us."""
        self._investigation.close()
        self._workload, self._counters = Workload(), {}
        self._copies.close()

    def _find_cause(self, suspect: Decision, steps: int, sampler: Sampler) -> FurtherSteps:
        debug.log(f"step {steps}: looking for the cause of growth in {suspect.signal.name}")
        limits, step, self._was_diagnosed = sampler.limits, None, True
        if self._is_open_ended:
            limits = []  # The loop cannot be made to reach them.
            if self._policy.may_collect:
                self._investigation.note_old_objects()  # The loop may end before the search does.
        elif self._may_fork(suspect.shapes):
            step = self._workload.step
        yield from self._investigation.investigate(suspect, steps, limits, sampler.pace, step)
        self.extension, self._retry_at_step = self._investigation.extension, 2 * sampler.steps

    def _may_fork(self, shapes: Shapes) -> bool:
        """Returns True if a forked copy could take the steps just as this process does.

        It would lack any other thread that works, and would share the other ranks and the workers.
        """
        if not self._policy.may_experiment or self._context.link.world_size > 1:
            return False
        if any(spec in shapes and shapes[spec].y.any() for spec in (s.PROCESSES, s.SHARED)):
            return False
        others_were_idle = threads.time_of_other_threads() == self._threads_time
        return others_were_idle and not threads.other_threads_run_user_code()

    def _peak_has_failed(self, decision: Decision) -> bool:
        return self._may_diagnose and ongoing.is_over_peak(decision)

    def _peak_reader(
        self, shapes: Shapes, has_failed: bool, job_goes_on: bool
    ) -> PeakReader | None:
        """Returns a reader of the memory that has failed, or else of the GPU's if one is used."""
        recording = shapes.recording
        if recording.ending is Ending.CAP:
            return None
        gpu = next((gpu for gpu in recording.totals.gpus if gpu.peak), None)
        if gpu and not (has_failed and self._settings.max_peak_cuda_mb is None):
            is_counted = gpu.family == "cuda" and s.ALLOCATED.on(gpu.number) in shapes
            return CudaPeakReader(gpu.number) if is_counted else None
        if job_goes_on:
            return PassiveHostPeakReader() if PassiveHostPeakReader.works() else None
        return HostPeakReader() if recording.setup.fresh and HostPeakReader.works() else None

    def _find_peak(self, reader: PeakReader, shapes: Shapes, has_failed: bool) -> FurtherSteps:
        recording, schedule, on_host = shapes.recording, shapes.schedule, reader.side == "host"
        live = heap.live_bytes() - max(shapes.gross[s.LIVE].drift.rate, 0) * recording.steps
        before = self._context.baseline and self._context.baseline.step_peak
        tolerances = baseline.Tolerances.of(self._settings.to_json())
        suspect_mb = baseline.highest_alike(before, tolerances) if before and on_host else math.inf
        period = _period_of_peaks(shapes)
        most_steps = peak.most_steps(period, may_rise=suspect_mb < math.inf)
        search = peak.measure(
            reader, self._workload.roots, self._workload.model, suspect_mb, period
        )
        found = None
        # A copy takes the steps if it can, so that a test which passes takes none beyond its own.
        if not has_failed and isinstance(reader, HostPeakReader) and self._may_fork(shapes):
            seconds = _COPY_START_SECONDS + _COPY_SLOWDOWN * most_steps * (
                recording.totals.pace or 0
            )
            found = yield from in_a_copy(StepPeak, search, seconds, reader.open, self._copies)
        has_room = schedule.adaptive and shapes.measured + most_steps <= schedule.max_steps
        if not found and (has_failed or has_room):
            found = yield from search
        if found:
            found = peak.with_sources(found, self._context.root)
            self._step_peak = self._with_levels(found, shapes, live) if on_host else found

    def _with_levels(self, found: StepPeak, shapes: Shapes, live: float) -> StepPeak:
        """Adds what the host holds between steps, which a comparison with a baseline needs."""
        idle = float(shapes[s.FREE_HEAP].y.max()) if s.FREE_HEAP in shapes else 0
        return replace(
            found,
            live_mb=round(live / MB, 2),
            kept_mb=round((live - self._context.start_live) / MB, 2),
            idle_mb=round(idle / MB, 2),
        )


def _is_the_same_growth(one: Leak | None, other: Leak | None) -> bool:
    if not (one and other) or one.within_epoch or other.within_epoch:
        return False
    return one.signal == other.signal and matches(one.rate, other.rate)


def _period_of_peaks(shapes: Shapes) -> int:
    """Returns the longest cycle of steps that is short enough to be taken a few more times."""
    recording = shapes.recording
    periods = (shapes.schedule.period, *(e.period for e in recording.events if not e.seconds))
    return max((p for p in periods if p and p <= _LONGEST_PERIOD * recording.steps), default=1)


def _artifact(context: Context) -> Path | None:
    """Returns the file for this rank's snapshot of CUDA memory."""
    stem = "".join(c if c.isalnum() else "-" for c in context.name)[-_MOST_NAME_CHARACTERS:]
    return context.artifacts and context.artifacts / f"{stem}-rank{context.link.rank}.pickle"
