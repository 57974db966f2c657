"""The state machine behind every way in."""

import contextlib
import enum
from dataclasses import replace

from ..diagnose.diagnosis import FurtherSteps
from ..diagnose.sandbox import is_a_copy
from ..distributed import collectives
from ..distributed.link import Ballot, Link, PeerLeft
from ..lookahead.predictor import EventPredictor
from ..phase_log import PhaseLog
from ..probes.probe_set import ProbeSet
from ..recording import Ending, OutOfMemory, Recording, RunExtension, Setup
from ..settings import Settings
from ..support import debug
from ..support.debug import suppressed
from ..support.unpatched import time
from ..tracing import tracer
from ..tracing.ownership import running_user_frames
from ..verdict.decide import Decision, decide
from ..verdict.ongoing import GrowthSoFar
from ..verdict.schedule import Schedule
from . import environment, nearby, out_of_memory
from .explainer import Explainer, wants_a_step
from .inputs import Context, Policy, Workload
from .sampler import Sampler


class Stage(enum.Enum):
    """What a measurement does with the next step."""

    NEW = enum.auto()  # It has not started.
    SAMPLING = enum.auto()  # It takes samples, and judges them.
    SAMPLING_AND_DIAGNOSING = enum.auto()  # It also looks for the cause of the growth so far.
    DIAGNOSING = enum.auto()  # The sampling has ended, and it looks for the cause of what it saw.
    DONE = enum.auto()  # It wants no more steps.
    CUT_SHORT = enum.auto()  # The loop ended first, so the verdict rests on the steps taken.


_WANTS_STEPS = (Stage.SAMPLING, Stage.SAMPLING_AND_DIAGNOSING, Stage.DIAGNOSING)
_RECOUNTS = 2000  # The items of a holder that was found are counted at least this often in a run.


class Measurement:
    """One rank's measurement. Call `start`, then `tick` after each step, `end`, and `close`.

    It moves through these stages:

        NEW -> SAMPLING -> DIAGNOSING -> DONE

    A clean run has nothing to diagnose, and goes through DIAGNOSING within one tick. There are
    three other moves:

    - If the loop may end at any time, the policy is to diagnose early. Growth then leads from
      SAMPLING to SAMPLING_AND_DIAGNOSING. That leads back once the diagnosis is over, or on to
      DIAGNOSING if the sampling is over first.
    - DIAGNOSING leads back to SAMPLING if measuring anew would settle the verdict: the growth has
      a limit that the run can get past, or has paused, or came from our freeze of the collector.
    - If the loop ends during the sampling, `end` leads to CUT_SHORT.

    In any stage after NEW, `recording` returns all that is known so far, and `verdict.conclude`
    makes a result of that.
    """

    def __init__(
        self, settings: Settings, policy: Policy, context: Context, workload: Workload
    ) -> None:
        self.settings, self.policy = settings, policy
        self.context, self.workload = context, workload
        self.stage = Stage.NEW
        self.steps = 0  # how many were finished, those for an explanation included
        self._ticks = 0  # with those after it has all that it wants
        self.began = time.monotonic()
        link = context.link
        self._probes = ProbeSet(
            fresh=context.fresh,
            may_collect=policy.may_collect,
            local_ranks=link.local_size,
            exact_peak=settings.max_peak_host_mb is not None,
            may_estimate=policy.is_a_real_job,
            votes=lambda: link.votes_cast,
            is_rank=context.is_rank,
        )
        setup = Setup(
            rank=link.rank,
            loop=policy.loop,
            epoch=workload.epoch,
            fresh=context.fresh,
            misses_live_bytes=self._probes.misses_live_bytes,
            start_bytes=context.start_bytes,
            local_ranks=link.local_size,
            sparse=policy.is_a_real_job,
            world_size=link.world_size,
            began=time.time(),
        )
        schedule = Schedule.of(settings, setup)
        has_voters = policy.ranks_vote and link.world_size > 1
        self._vote = (link if has_voters else Link()).vote
        self._sampler = Sampler(
            settings,
            setup,
            self._probes,
            vote=self._vote if has_voters else None,
            may_stop=policy.may_stop,
            predictor=EventPredictor(context.root, schedule.adaptive)
            if policy.looks_ahead
            else None,
            on_sample=context.on_sample,
            phases=workload.phases.log if workload.phases else PhaseLog(),
        )
        self._explainer = Explainer(settings, setup, self._probes, policy, context, workload)
        self._growth = GrowthSoFar(settings, self.began)
        self._further_steps: FurtherSteps | None = None  # of a diagnosis that is under way
        self._final: Recording | None = None  # once the sampling has ended
        self._out_of_memory: OutOfMemory | None = None
        self._collectives_before, self._most_collectives = 0, 0
        self._harness = contextlib.ExitStack()

    @property
    def wants_steps(self) -> bool:
        return self.stage in _WANTS_STEPS

    @property
    def sampling_has_ended(self) -> bool:
        """Whether the sampling has come to its own end, so that further steps only diagnose."""
        return self.stage in (Stage.DIAGNOSING, Stage.DONE)

    @property
    def ending(self) -> Ending:
        """Why the sampling has ended."""
        return self._final.ending if self._final else Ending.NONE

    @property
    def leak_is_established(self) -> bool:
        """Whether memory has grown for as long as a test would have waited, and still does."""
        return self._growth.is_established

    @property
    def only_looks_ahead(self) -> bool:
        """Whether it has passed, and went on only to cover something that the code does later."""
        return self._sampler.only_looks_ahead

    def start(self) -> None:
        """Takes the first sample. Call it before the first step."""
        self._after_step = self._harness.enter_context(self.context.harness())
        self._collectives_before = collectives.started()
        self._explainer.note_other_threads()
        if self.workload.model.is_empty and not self.policy.is_a_real_job:
            nearby.note_models(
                self.workload.model, self.workload.roots.values(), running_user_frames()
            )
        self._sampler.start()
        if phases := self.workload.phases:
            phases.restart(lambda: self._ticks, self._probes)
        self._enter(Stage.SAMPLING)

    def tick(self, is_tentative: bool = False) -> None:
        """Counts a finished step, and does with it what the stage says.

        A step is tentative if it is a call of a module in a job whose optimizer has yet to step.
        This measurement will then likely be discarded, so growth is not diagnosed early.
        """
        self._ticks += 1
        if self.stage not in _WANTS_STEPS:
            return
        self.steps += 1
        if self._after_step and not is_a_copy():
            self._after_step(self.steps, self._sampler.mb_per_1k, self.sampling_has_ended)
        if self.stage is Stage.SAMPLING:
            self._sample(is_tentative)
        elif self.stage is Stage.SAMPLING_AND_DIAGNOSING:
            self._sample_and_diagnose()
        else:
            self._diagnose()

    def end(self, error: BaseException | None = None) -> None:
        """Notes that the loop takes no more steps, because of `error` if one is given."""
        self._probes.release_reserve()
        is_early = self.stage is Stage.SAMPLING_AND_DIAGNOSING
        with self._probes.our_work() if is_early else contextlib.nullcontext():
            self.stop_tracing()  # A diagnosis that is under way frees its memory here.
        self._explainer.recount()
        if self.workload.phases:
            self.workload.phases.end()
        if self.stage is Stage.DIAGNOSING:
            self._explainer.keep_findings()
            self._enter(Stage.DONE)
        elif self.wants_steps:
            if is_early:
                self._end_early_diagnosis()
            self._sampler.cut_short()
            self._final = self._read_recording()
            if error is None:
                self._explainer.explain_without_steps(self._decide())
            self._enter(Stage.CUT_SHORT)
        if error is not None:
            self._out_of_memory = out_of_memory.read(
                error, self.steps + 1, self._probes.cuda, self.context, self.workload.model
            )

    def stop_tracing(self) -> None:
        """Removes our tracer, and reads nothing. A forked child may therefore call it."""
        self._sampler.stop_looking_ahead()
        if self.workload.phases:
            self.workload.phases.auditor.stop_tracing()
        if self._further_steps:
            self._further_steps.close()
            self._further_steps = None

    def close(self) -> None:
        """Removes every hook, and lets go of the user's objects. It may be called in any stage."""
        with self._harness, contextlib.closing(self._probes), contextlib.closing(self._explainer):
            self.stop_tracing()
        self.workload = Workload(self.workload.step_is)
        if self.wants_steps:
            self.stage = Stage.CUT_SHORT

    def recording(self) -> Recording:
        """Returns all that is known so far."""
        recording = self._explainer.add_findings(self._final or self._read_recording())
        return replace(
            recording,
            step_is=self.workload.step_is,
            out_of_memory=self._out_of_memory,
        )

    def environment(self) -> dict[str, object]:
        """Returns the versions and variables that a report states."""
        return environment.describe(self._probes)

    def _sample(self, is_tentative: bool) -> None:
        if self.steps % (1 + self.steps // _RECOUNTS) == 0:
            self._explainer.recount()
        if self._sampler.tick():
            self._end_sampling()
        elif self.policy.diagnoses_early and self._growth.is_due(self.steps, self._sampler.now):
            self._judge_growth_so_far(is_tentative)

    def _judge_growth_so_far(self, is_tentative: bool) -> None:
        decision = decide(self.recording().as_if_over(), self.settings)
        self._growth.update(decision, self._sampler.now, is_tentative)
        self._sampler.is_growing = decision.leaks
        debug.log(f"step {self.steps}: so far {decision.judgement.name} on {decision.signal.name}")
        if not is_tentative:
            self._further_steps = self._explainer.explain_early(
                decision, self.leak_is_established, self._sampler
            )
        if self._further_steps:
            rates = decision.shapes.gross_rates
            if decision.leaks and not decision.signal.exact:  # Live bytes may only have jumped.
                rates = {spec: one.lasting_rate for spec, one in decision.shapes.gross.items()}
            jumps = {spec: one.largest_jump for spec, one in decision.shapes.gross.items()}
            self._probes.begin_diagnosis(self.steps, rates, jumps)
            self._enter(Stage.SAMPLING_AND_DIAGNOSING)
        else:
            self.context.on_change()

    def _sample_and_diagnose(self) -> None:
        self._sampler.pause_looking_ahead()
        with self._probes.our_work():
            goes_on = wants_a_step(self._further_steps)
        if not goes_on:
            self._end_early_diagnosis()
            if self._explainer.must_run_past_a_limit:
                self._resume(self._explainer.extension)
            else:
                self._sampler.skip()
                self._enter(Stage.SAMPLING)
        elif tracer.at_work():
            self._sampler.skip()  # What a sample allocates would be charged to the user's line.
        elif self._sampler.tick(is_slowed=True):
            self._end_sampling()

    def _end_early_diagnosis(self) -> None:
        self._further_steps = None
        self._explainer.keep_findings()
        self._probes.end_diagnosis(self.steps)
        self._sampler.exemptions = self._explainer.exemptions

    def _end_sampling(self) -> None:
        self._final = self._read_recording()
        decision = self._decide()
        debug.log(
            f"step {self.steps}: sampling ended ({self._final.ending.value}) with "
            f"{decision.judgement.name} on {decision.signal.name}"
        )
        if not self._sampler.ranks_are_in_step:
            self._explainer.explain_without_steps(decision)
            self._enter(Stage.DONE)
            return
        self._further_steps = self._explainer.explain(
            self._final, self.steps, self._sampler, unfinished=self._further_steps
        )
        self._enter(Stage.DIAGNOSING)
        self._diagnose()

    def _diagnose(self) -> None:
        """Goes on for as long as any rank wants further steps."""
        extension = RunExtension()
        with suppressed(PeerLeft):
            if self._vote(Ballot(more=wants_a_step(self._further_steps))).more:
                return
            wish = self._explainer.extension
            agreed = self._vote(Ballot(period=wish.period, start=wish.start))
            extension = RunExtension(agreed.period, agreed.start, restarts=True)
        if extension.start:
            self._resume(extension)
        else:
            self.stop_tracing()
            self._explainer.keep_findings()
            self._enter(Stage.DONE)

    def _resume(self, extension: RunExtension) -> None:
        debug.log(f"step {self.steps}: measuring anew, from step {extension.start}")
        self._final = self._further_steps = None
        self._probes.end_diagnosis(self.steps)  # An early one may have outlasted the sampling.
        self._explainer.start_over()
        self._sampler.exemptions = self._explainer.exemptions
        self._sampler.resume(self.steps, extension)
        self._enter(Stage.SAMPLING)

    def _enter(self, stage: Stage) -> None:
        debug.log(f"step {self.steps}: {self.context.name} is {stage.name}")
        self.stage = stage
        if not self.wants_steps:
            self._harness.close()
        elif stage is Stage.DIAGNOSING and self._after_step:
            self._after_step(self.steps, self._sampler.mb_per_1k, True)
        self.context.on_change()

    def _decide(self) -> Decision:
        return decide(self.recording(), self.settings)

    def _read_recording(self) -> Recording:
        sampler = self._sampler
        # The count falls again when the job destroys its group.
        self._most_collectives = max(self._most_collectives, collectives.started())
        communicated = self._most_collectives > self._collectives_before
        totals = self._probes.totals(sampler.steps)
        totals = replace(
            totals,
            model=self.workload.model.sizes(),
            used_group=communicated or not self.workload.communicates,
            batches=self.context.link.batches,
            notes=(*totals.notes, *sampler.notes),
            pace=sampler.pace,
            step_seconds=sampler.pace if self.policy.is_a_real_job else None,
            unseen_ranks=self.context.link.local_size - 1 if self.workload.phases else 0,
        )
        return replace(sampler.recording(), totals=totals)
