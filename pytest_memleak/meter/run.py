"""One measurement from its first step to its result."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .. import health, text
from ..diagnose.case import Case
from ..lazy import refuse_unrun
from ..probes import process
from ..ranks import collectives
from ..ranks.link import Ballot, Link, PeerLeft
from ..ranks.merge import Facts, RankReport, gather
from ..result import Check, RankResult, Result
from ..settings import Settings
from ..trend.judge import Ending
from ..trend.plan import Plan
from ..unpatched import os, time
from . import environment, messages, oom, summary
from .meter import Meter

A_CALL = "a call of the given function"


@dataclass
class Surroundings:
    """Where a measurement runs, and what the harness around it wants."""

    name: str
    link: Link = field(default_factory=Link)
    fresh: bool = False
    start_bytes: int = field(default_factory=process.resident_total)
    root: Path = field(default_factory=Path.cwd)  # findings name files relative to this
    artifacts: Path | None = None  # a folder for what a diagnosis saves
    # Entered for the length of the run. What it yields is called after each step.
    harness: Callable[[], contextlib.AbstractContextManager[Callable[[Run], None]]] = lambda: (
        contextlib.nullcontext(lambda run: None)
    )
    review: Callable[[Result], Result] = lambda result: result  # applied once, on rank 0


@dataclass
class Work:
    """What is known about the step beyond how to call it."""

    step_is: str = ""  # completes "A step is ..."
    roots: dict[str, object] = field(default_factory=dict)  # where to look for holders, by name
    epoch: int | None = None
    parts: Callable[[], dict[str, int]] = dict  # known pieces of the peak
    communicates: bool = True  # whether ranks are expected to use their group
    observed: bool = False  # the loop is the user's, and runs for as long as they choose
    watched: bool = False  # the loop is the user's, and may end before the verdict


class Run:
    """Iterate over `steps`, doing one step each time round, then call `end`."""

    def __init__(self, settings: Settings, around: Surroundings, work: Work) -> None:
        self.settings, self.around, self.work = settings, around, work
        self.diagnosing = False
        self.calls = 0  # steps finished, those of a diagnosis included
        self.nothing_counted = "the loop never finished a step."
        self._link = around.link
        # Ranks that only observe may take different numbers of steps, so they do not vote.
        self._vote = Link().vote if work.observed else self._link.vote
        self.meter = Meter(
            settings,
            Plan.of(settings, work.epoch, work.observed),
            fresh=around.fresh,
            sharers=self._link.local_size,
            sole_ender=self._link.world_size == 1 and not work.watched,
            vote=self._vote,
        )
        self._reading: RankResult | None = None
        self._case: Case | None = None
        self._facts = Facts()
        self._collectives = 0
        self._checks: tuple[Check, ...] = ()
        self._within_epoch = ""
        self._started = False
        self._may_diagnose = settings.diagnose_seconds > 0
        self.steps = self._steps()

    @property
    def judged(self) -> bool:
        """Whether the meter itself ended the run, so that nothing later can change the verdict."""
        return self._reading is not None and self.diagnosing

    def _steps(self) -> Generator[int, None, None]:
        meter = self.meter
        with contextlib.closing(meter), self.around.harness() as after_step:
            collectives.fill_flight_recorder()
            self._collectives = collectives.started()
            meter.start()
            self._started = True
            try:
                while True:
                    yield self.calls
                    self.calls += 1
                    after_step(self)
                    if meter.tick():
                        break
            except GeneratorExit:  # the user's loop ended, or its body raised
                meter.release_reserve()
                meter.ending = Ending.LENGTH
                if self._judge(goes_on=False):
                    self._diagnose_at_rest()
                raise
            leaks = self._judge(goes_on=meter.in_step)
            self.diagnosing = True
            after_step(self)
            if not meter.in_step:
                if leaks:
                    self._diagnose_at_rest()
                return
            with contextlib.closing(self._diagnosis(leaks)) as diagnosis:
                for _ in diagnosis:
                    yield self.calls
                    self.calls += 1
                    after_step(self)

    def drive(self, step: Callable[[], object]) -> None:
        """Call `step` until the run is over."""
        __tracebackhide__ = True
        for _ in self.steps:
            refuse_unrun(step())

    def _figures(self) -> RankResult:
        return summary.figures(
            self.meter, self._link.rank, self.around.start_bytes, self.work.parts()
        )

    def _judge(self, goes_on: bool) -> bool:
        """Fix the verdict. True if there is growth to diagnose."""
        meter = self.meter
        self._reading, leaking = summary.conclude(meter, self.settings, self._figures())
        expected = self.work.communicates and self.settings.ranks
        self._facts = Facts(
            host=socket.gethostname(),
            used_group=not expected or collectives.started() > self._collectives,
            batches=self._link.batches,
            **health.gpu_facts(meter.cuda),
        )
        self._checks = tuple(health.of_rank(meter, self.work.epoch))
        if leaking and self._may_diagnose:
            self._case = Case.of(meter, leaking, self.work.roots, self.settings, self.around)
        if self._reading.verdict == "pass" and "grows-within-epoch" not in self.settings.ignore:
            # A run of a fixed length takes no further steps unless it has failed.
            self._check_epochs(goes_on and self._may_diagnose and meter.plan.adaptive)
        return self._case is not None

    def _check_epochs(self, diagnose: bool) -> None:
        meter = self.meter
        if not (found := summary.sawtooth(meter)):
            return
        signal, tooth = found
        if meter.plan.period and 0.7 < tooth.cycle / meter.plan.period < 1.4:
            tooth = tooth._replace(cycle=meter.plan.period)
        series = meter.trends().series
        swing = np.ptp(series["children"]) if signal == "live" and "children" in series else 0
        in_children = bool(swing > tooth.rate * tooth.cycle / 3)
        self._within_epoch = messages.within_epoch(tooth, signal, in_children, meter.room(signal))
        if diagnose:
            self._case = Case.of(meter, signal, self.work.roots, self.settings, self.around)
            self._case.narrow_to_teeth(tooth.rate, tooth.cycle, in_children)

    def _diagnose_at_rest(self) -> None:
        from ..diagnose.inquiry import diagnose_at_rest

        assert self._case
        diagnose_at_rest(self._case, self.meter.steps)

    def _diagnosis(self, leaks: bool) -> Generator[None, None, None]:
        """Further steps, for as long as any rank wants them."""
        mine: Generator[None, None, None] = (None for _ in ())
        if leaks and self._case:
            from ..diagnose.inquiry import diagnose

            mine = diagnose(self._case)
        with contextlib.closing(mine), contextlib.suppress(PeerLeft):
            while self._vote(Ballot(more=next(mine, False) is None)).more:
                yield

    def abandon(self) -> None:
        """Put everything back, with no result."""
        self._may_diagnose = False
        self.steps.close()
        self._release()

    def _release(self) -> None:
        self.meter.close()
        self.meter.cuda.close()
        self.work = Work()  # a failed test's leak must not live on through this object
        self._case = None

    def end(self, error: BaseException | None = None) -> Result:
        """Put everything back and merge the ranks' results. Notes the step on an `error`."""
        if error is not None and not self.judged:
            self._link.fault()
            self._may_diagnose = False
        step_is = self.work.step_is
        try:
            self.steps.close()
            report = self._report(error)
        finally:
            self._release()
        seconds = round(time.monotonic() - self.meter.began, 3)
        base = Result(
            self.around.name,
            "error",
            isolated=self.around.fresh,
            seconds=seconds,
            settings=self.settings.to_json(),
            environment=environment.describe(self.meter),
            step_is=step_is,
        )
        return gather(self._link, base, report, self.settings.ignore, self.around.review)

    def _report(self, error: BaseException | None) -> RankReport:
        rank = self._link.rank
        reading = self._reading or RankResult(rank)
        if not self.calls:
            message = f"Nothing was measured on rank {rank}: {self.nothing_counted}"
            reading = replace(reading, message=message)
        if error is not None and not self.judged:
            fault = None if self._link.stranded else self._link.ticket
            return RankReport(self._failed(reading, error), fault=fault)
        notes = list(self._case.notes) if self._case else []
        if error is not None:
            notes.append(f"The diagnosis ended early, as a further step raised {error!r:.200}.")
        findings = tuple(replace(f, rank=rank) for f in self._case.findings) if self._case else ()
        if self._within_epoch:
            check = health.within_epoch(self._within_epoch, self.work.step_is, findings)
            return RankReport(reading, (), (*self._checks, check), self._facts)
        return RankReport(reading, findings, self._checks, self._facts, tuple(notes))

    def _failed(self, reading: RankResult, error: BaseException) -> RankResult:
        leaks = False
        where = f" on rank {reading.rank}" if self._link.world_size > 1 else ""
        note = f"Raised in step {self.calls + 1:,} of the memory test{where}."
        message = f"{type(error).__name__} in step {self.calls + 1:,}{where}: "
        message += text.printable(f"{error!s:.300}")
        if self._started and oom.side(error):
            peers = set(self._link.pids) - {os.getpid()}
            leaks, note = oom.explain(error, self.meter, reading, peers, self._link.world_size)
            message = note
            note += f"\n  {text.step_sentence(self.work.step_is)}" * bool(self.work.step_is)
        elif self._link.stranded:
            note = message = self._link.stranded
        # Python 3.10 has no add_note, but pytest shows the attribute there too.
        vars(error).setdefault("__notes__", []).append(note)
        verdict = "leak" if leaks else "error"
        return replace(reading, verdict=verdict, confirmed=leaks, message=message)
