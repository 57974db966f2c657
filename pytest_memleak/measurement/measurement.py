"""One measurement from its first step to its result: measure, decide, diagnose, merge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import signals as s
from ..diagnose import wording
from ..diagnose.investigation import Investigation
from ..diagnose.sandbox import is_a_copy
from ..distributed import collectives
from ..distributed.link import Ballot, Link, PeerLeft
from ..lookahead.predictor import EventPredictor
from ..probes import process
from ..probes.probe_set import Probes
from ..recording import Ending, Loop, RunExtension, Setup
from ..result import RankResult, Result, StepPeak
from ..settings import Settings
from ..steps.refusals import refuse_unrun
from ..support import text
from ..support.debug import suppressed
from ..support.unpatched import os, time
from ..tracing import threads
from ..verdict import baseline, health, peak_findings, summary
from ..verdict.decide import Decision, decide
from ..verdict.gate import gated
from ..verdict.health import RankReport
from ..verdict.merge import merge
from ..verdict.rules import Judgement
from ..verdict.schedule import Schedule
from . import environment, oom, peaks
from .alongside import Alongside
from .sampler import Sampler

A_CALL = "a call of the given function"
_LENGTHENED = (
    "The run had gone on to cover something that the code does later. If the step cannot be "
    "taken that often, lower `max_steps`."
)


@dataclass
class Context:
    """Where a measurement runs, and what the harness around it wants."""

    name: str
    link: Link = field(default_factory=Link)
    fresh: bool = False
    start_bytes: int = field(default_factory=lambda: process.quick_sample()[1])
    root: Path = field(default_factory=Path.cwd)  # findings name files relative to this
    artifacts: Path | None = None  # a folder for what a diagnosis saves
    # Entered for the length of the run. What it yields is called after each step.
    harness: Callable[[], contextlib.AbstractContextManager[Callable[[int, float, bool], None]]] = (
        lambda: contextlib.nullcontext(lambda *progress: None)
    )
    progress: Callable[[int], None] = lambda steps: None  # of a watched command
    earlier: Result | None = None  # in the baseline
    recorded: bool = False  # the result is compared, now or later
    start_live: int = 0
    review: Callable[[Result], Result] = gated  # applied once, on rank 0


@dataclass
class Workload:
    """What is known about the step beyond how to call it."""

    step_is: str = ""  # completes "A step is ..."
    roots: Mapping[str, object] = field(default_factory=dict)  # where to look for holders, by name
    epoch: int | None = None
    parts: Callable[[], dict[str, int]] = dict  # known pieces of the peak
    communicates: bool = True  # whether ranks are expected to use their group
    loop: Loop = Loop.OURS
    nothing_counted: str = "the loop never finished a step."


class Run:
    """Iterate over `steps`, doing one step each time round, then call `end`."""

    def __init__(self, settings: Settings, around: Context, work: Workload) -> None:
        self.work = work
        self.calls = 0  # steps finished, those of a diagnosis included
        self.judged = False  # the meter itself ended the run, so nothing can change the verdict
        self.decision: Decision | None = None
        self._settings, self._around, self._link = settings, around, around.link
        link, self._began = around.link, time.monotonic()
        # Ranks that only observe may take different numbers of steps, so they do not vote.
        self._vote = (Link() if work.loop is Loop.USERS else link).vote
        exact_peak = settings.max_peak_host_mb is not None
        self._probes = Probes(
            fresh=around.fresh,
            may_collect=True,
            local_ranks=link.local_size,
            exact_peak=exact_peak,
            votes=lambda: link.votes_cast,
        )
        blind, _ = (
            self._probes.host.misses_live_bytes,
            link.world_size == 1 and work.loop is Loop.OURS,
        )
        setup = Setup(
            link.rank,
            work.loop,
            work.epoch,
            around.fresh,
            blind,
            around.start_bytes,
            link.local_size,
        )
        self._schedule = schedule = Schedule.of(settings, setup)
        self._predictor = (
            EventPredictor(around.root, schedule.adaptive) if settings.look_ahead else None
        )
        self.meter = Sampler(settings, setup, self._probes, self._vote, predictor=self._predictor)
        stem = "".join(c if c.isalnum() else "-" for c in around.name)[-120:]
        artifact = around.artifacts and around.artifacts / f"{stem}-rank{link.rank}.pickle"
        self._investigation = Investigation(
            settings, setup, self._probes, work.roots, not schedule.open_ended, artifact
        )
        self._alongside = Alongside(settings, self.meter, self._probes, self._investigation)
        self._tick = self._alongside.tick if schedule.open_ended else self.meter.tick
        self._step_peak: StepPeak | None = None
        self._step: Callable[[], object] | None = None
        self._afterwards = contextlib.ExitStack()
        self._threads_time: list[object] = []
        self._may_diagnose = settings.diagnose_seconds > 0
        self.steps = self._steps()

    def drive(self, step: Callable[[], object]) -> Exception | None:
        """Call `step` until the run is over. An error that `is_incidental` is returned."""
        __tracebackhide__ = True
        self._step = step
        try:
            for _ in self.steps:
                refuse_unrun(step())
        except Exception as error:
            if not self.is_incidental(error):
                raise
            return error
        return None

    def is_incidental(self, error: BaseException) -> bool:
        """Whether this came in a step that was taken only to explain a failure, which stands."""
        if not (self.judged and self.decision and isinstance(error, Exception)):
            return False
        self.steps.close()  # which settles what the diagnosis has excused so far
        reading = summary.conclude(self.decision)
        return reading.verdict != "pass" or bool(self._regressed(reading))

    def _steps(self) -> Generator[int, None, None]:
        with self._around.harness() as after_step:
            before = collectives.started()
            self._threads_time = threads.time_of_other_threads()
            self.meter.start()
            while True:
                yield from self._measure(after_step, before)
                self.judged = True
                after_step(self.calls, self.meter.rate, self.judged)
                with contextlib.closing(self._examine()) as investigation:
                    for _ in investigation:
                        yield self.calls
                        self.calls += 1
                        if not is_a_copy():
                            after_step(self.calls, self.meter.rate, self.judged)
                if not self._resumes():
                    return

    def _measure(
        self, after_step: Callable[[int, float, bool], None], before: int
    ) -> Generator[int, None, None]:
        try:
            while True:
                yield self.calls
                self.calls += 1
                after_step(self.calls, self.meter.rate, self.judged)
                if self._tick():
                    break
        except GeneratorExit:  # the user's loop ended, or its body raised
            self._probes.release_reserve()
            self._alongside.close()
            self.meter.end(Ending.LENGTH, together=False)
            self._decide(before)
            raise
        finally:
            self._alongside.close()
            self.meter.stop_looking()
        self._decide(before)

    def _decide(self, collectives_before: int) -> None:
        settings, meter = self._settings, self.meter
        expected = self.work.communicates and settings.ranks
        totals = self._probes.totals(meter.steps)
        totals = replace(
            totals,
            parts=self.work.parts(),
            used_group=not expected or collectives.started() > collectives_before,
            batches=self._link.batches,
            notes=(*totals.notes, *(self._predictor.notes if self._predictor else ())),
            pace=meter.pace,
        )
        self.decision = decide(replace(meter.recording(), totals=totals), settings)
        if self._may_diagnose and self.decision.leaks and not meter.together:
            self.decision = self._investigation.post_mortem(self.decision)

    def _examine(self) -> Generator[None, None, None]:
        """Further steps, for as long as any rank wants them."""
        settings, decision, investigation = self._settings, self.decision, self._investigation
        if not self.meter.together or decision is None:
            return
        recording = decision.shapes.recording
        try:
            with contextlib.closing(self._searches(decision)) as mine:
                while self._vote(Ballot(more=next(mine, False) is None)).more:
                    yield
        except PeerLeft:
            self.meter.together = False
        finally:
            amended = investigation.amended(recording)
            if amended.exemptions or amended.unused or recording.exemptions:
                self.decision = decide(amended, settings)

    def _searches(self, decision: Decision) -> Generator[None, None, None]:
        settings, around, investigation = self._settings, self._around, self._investigation
        shapes, recording = decision.shapes, decision.shapes.recording
        self._probes.keep_peak()
        # A forked copy would lack the threads at work, and share the peers and the workers.
        company = any(spec in shapes and shapes[spec].y.any() for spec in (s.PROCESSES, s.SHARED))
        company |= threads.other_threads() or threads.time_of_other_threads() != self._threads_time
        alone = self._link.world_size == 1 and not company
        step, suspect = self._step if alone else None, decision
        passes = decision.judgement is Judgement.UNDER
        if passes and self._earlier and (side := self._regressed(summary.conclude(decision))):
            spec = max(shapes.lives[1:], key=shapes.rate) if side == "cuda" else s.LIVE
            suspect = Decision(Judgement.LIKELY, spec, shapes)
        # A run of a fixed length takes no further steps unless it has failed.
        sawtooth = settings.steps is None and "grows-within-epoch" not in settings.ignore
        if self._may_diagnose and (suspect.leaks or sawtooth):
            limits, pace = self.meter.limits, recording.totals.pace or 0
            yield from investigation.search(suspect, self.calls, limits, pace, step)
        if investigation.exemptions:
            decision = decide(investigation.amended(recording), settings)
        budgeted = settings.peak_budget and self._may_diagnose
        over = budgeted and summary.conclude(decision).verdict == "over_peak"
        wanted = around.recorded and around.fresh and decision.judgement is Judgement.UNDER
        if (over or wanted) and not investigation.extension.start:
            self._step_peak = yield from peaks.step_peak(
                decision,
                over,
                self._earlier,
                alone,
                self.work.roots,
                around.root,
                around.start_live,
                self._afterwards,
            )

    @property
    def _earlier(self) -> RankResult | None:
        ranks = (
            self._around.earlier.ranks if self._around.earlier and self._settings.compare else ()
        )
        return next((rank for rank in ranks if rank.rank == self._link.rank), None)

    def _regressed(self, reading: RankResult) -> str:
        """The side whose rate has, if any."""
        return next(iter(baseline.worse_rates(self._earlier, reading)), "") if self._earlier else ""

    def _resumes(self) -> bool:
        """Whether any rank wants to go on to a limit."""
        wish = self._investigation.extension
        with suppressed(PeerLeft):
            agreed = self.meter.together and self._vote(
                Ballot(period=wish.period, start=wish.start)
            )
            if agreed and agreed.start:
                self.meter.amend(exemptions=tuple(self._investigation.exemptions))
                if self._investigation.needs_thaw:
                    self._probes.stop_freezing()
                self.meter.resume(
                    self.calls, RunExtension(agreed.period, agreed.start, beyond=True)
                )
                self._investigation.start_over()
                self.judged = False
        return not self.judged

    def abandon(self) -> None:
        """Put everything back, with no result."""
        self._may_diagnose = False
        with self._afterwards:
            self.steps.close()
            self._release()

    def _release(self) -> None:
        self._probes.close()
        # A failed test's leak must not live on through us.
        self.work, self._step, self._investigation.case = Workload(), None, None

    def end(self, error: BaseException | None = None) -> Result:
        """Put everything back and merge the ranks' results. Notes the step on an `error`."""
        with self._afterwards:
            return self._end(error)

    def _end(self, error: BaseException | None) -> Result:
        around, failed = self._around, error is not None and not self.is_incidental(error)
        if failed:
            self._link.fault()
            self._may_diagnose = False
        try:
            self.steps.close()
            report = self._failure(error) if error is not None and failed else self._report(error)
            base = Result(
                around.name,
                "error",
                isolated=around.fresh,
                seconds=round(time.monotonic() - self._began, 3),
                settings=self._settings.to_json(),
                environment=environment.describe(self._probes),
                step_is=self.work.step_is,
            )
        finally:
            self._release()
        ignore = self._settings.ignore
        return self._link.gather(report, lambda given: around.review(merge(base, given, ignore)))

    def _reading(self) -> RankResult:
        reading = summary.conclude(self.decision) if self.decision else RankResult(self._link.rank)
        nothing = f"Nothing was measured on rank {reading.rank}: {self.work.nothing_counted}"
        reading = replace(reading, step_peak=self._step_peak)
        return reading if self.calls else replace(reading, message=nothing)

    def _report(self, error: BaseException | None) -> RankReport:
        reading, case = self._reading(), self._investigation.case
        if self.decision is None:
            return RankReport(reading)
        shapes = self.decision.shapes
        checks, totals = tuple(health.of_rank(shapes)), shapes.recording.totals
        if case and error is not None:
            case.remark("step-raised", error=f"{error!r:.200}")
        findings = wording.findings(case, self._around.root, reading.rank) if case else ()
        if reading.verdict == "over_peak":
            return RankReport(reading, peak_findings.of(reading), checks, totals)
        if self.decision.judgement is Judgement.UNDER:
            regressed = case is not None and not case.leak.within_epoch and self._regressed(reading)
            checks += tuple(health.within_epoch(shapes, self.work.step_is, findings))
            return RankReport(reading, findings if regressed else (), checks, totals)
        return RankReport(reading, findings, checks, totals, wording.remarks(case) if case else ())

    def _failure(self, error: BaseException) -> RankReport:
        link, reading, leaks = self._link, self._reading(), False
        step, where = f"step {self.calls + 1:,}", f" on rank {link.rank}" * (link.world_size > 1)
        note = f"Raised in {step} of the memory test{where}."
        if self.meter.only_looks_ahead:
            note += f" {_LENGTHENED}"
        message = text.printable(f"{type(error).__name__} in {step}{where}: {error!s:.300}")
        if self.decision and oom.side(error):
            peers = set(link.pids) - {os.getpid()}
            leaks, message = oom.explain(
                error, self.decision.shapes, reading, self._probes.cuda, peers, link.world_size
            )
            note = f"{message}\n  {text.step_sentence(self.work.step_is)}"
        elif link.stranded:
            note = message = link.stranded
        # Python 3.10 has no add_note, but pytest shows the attribute there too.
        vars(error).setdefault("__notes__", []).append(note)
        verdict = "leak" if leaks else "error"
        reading = replace(reading, verdict=verdict, confirmed=leaks, message=message)
        return RankReport(reading, fault=None if link.stranded else link.ticket)
