"""Diagnose a leak, excuse what is allowed or bounded, and judge and diagnose what remains."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .. import signals as s
from ..lookahead.predictor import Limit
from ..probes import heap
from ..probes.probe_set import Probes
from ..recording import Exemption, Explanation, Recording, RunExtension, Setup
from ..settings import MB, Settings
from ..verdict import exemptions
from ..verdict.decide import Decision, decide
from ..verdict.rules import bounded_growth
from ..verdict.schedule import Schedule
from . import allowed, garbage, post_mortem, wording
from .diagnosis import Diagnosis, Growth, Terms
from .plan import diagnose, diagnose_at_rest

_MOST_ROUNDS = 4
_MARGIN = 1.02  # on an estimate of the step at which a buffer is full


class Investigation:
    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        probes: Probes,
        roots: Mapping[str, object],
        may_experiment: bool,
        artifact: Path | None = None,
    ) -> None:
        self._probes, self._roots = probes, roots
        self._may_experiment, self._artifact = may_experiment, artifact
        self.case: Diagnosis | None = None  # of the growth that nothing excuses
        self.old_ids: object = None  # of the objects from before the run, once those are thawed
        self.exemptions: list[Exemption] = []
        self.unused: tuple[str, ...] = ()
        self.extension = RunExtension()  # to go on for, if that would settle it
        self.needs_thaw = False  # our freeze of the collector made the growth
        self._settings, self._setup = settings, setup
        self._exempted: list[Growth] = []
        self._rehearsed: list[int] = []  # steps at which buffers are full that only a copy filled
        self._went_on = False

    def amended(self, recording: Recording) -> Recording:
        return replace(recording, exemptions=tuple(self.exemptions), unused=self.unused)

    def explanation(self, root: Path) -> Explanation:
        """Returns what the last diagnosis found. Files under `root` are named relative to it."""
        if not (case := self.case):
            return Explanation()
        findings, remarks = wording.findings(case, root, self._setup.rank), wording.remarks(case)
        return Explanation(findings, remarks, not case.paused, case.leak.within_epoch)

    def note_old_objects(self) -> None:
        """Notes which objects are from before the run, which a later thaw would hide."""
        if self.old_ids is None:
            self.old_ids = post_mortem.frozen(self._probes.thaw)

    def forget_diagnosis(self) -> None:
        self.case = None

    def start_over(self) -> None:
        """The run is measured anew, which it may be once for a limit, and once for a thaw."""
        self.case, self.extension, self._went_on = None, RunExtension(), True

    def post_mortem(self, decision: Decision) -> Decision:
        """When there are no steps left to take."""
        steps, earlier = decision.shapes.recording.steps, self.case
        if earlier and any(growth.place for growth in earlier.growths):
            return decision
        if case := self._begin(decision, Terms(now=steps)):
            case.gentle = False
            diagnose_at_rest(case, steps, self.old_ids)
            if earlier and earlier.growths and not case.growths:
                self.case = earlier
            if self._excuse(case):
                case.growths = [g for g in case.growths if g not in self._exempted]
        return decide(self.amended(decision.shapes.recording), self._settings)

    def search(
        self,
        decision: Decision,
        now: int,
        limits: Sequence[Limit],
        pace: float,
        step: Callable[[], object] | None = None,
    ) -> Generator[None, None, None]:
        """It yields for each further step. `now` steps have been taken, of `pace` seconds each."""
        settings, recording, self.extension = (
            self._settings,
            decision.shapes.recording,
            RunExtension(),
        )
        reachable = 0.0
        if (schedule := Schedule.of(settings, self._setup)).adaptive and not self._went_on:
            most = schedule.warmup + settings.max_steps if settings.max_steps else float("inf")
            reachable = max(
                min(settings.max_seconds / max(pace, 1e-9), most - now) - schedule.min_steps, 0
            )
        reach, live = now + reachable, heap.live_bytes()
        for _ in range(_MOST_ROUNDS):
            left = max(reach / _MARGIN - now, 0)
            terms = Terms(limits=tuple(limits), now=now, reachable=left, step=step)
            if not (case := self._begin(decision, terms)):
                break
            case.step_seconds = pace
            yield from diagnose(case)
            now += case.steps_taken
            if not decision.leaks or not self._excuse(case):
                break
            decision = decide(self.amended(recording), settings)
            if not decision.leaks:
                self.case = None
                break
        unheld = self.case and not any(growth.path for growth in self.case.growths)
        suspect = unheld and decision.leaks and schedule.adaptive and not self.needs_thaw
        if suspect and self.case and garbage.was_frozen(self.case, live):
            self.needs_thaw, self.extension = (
                True,
                RunExtension(recording.extension.period, now, beyond=True),
            )
        else:
            self._go_on(decision, now, reach)

    def _begin(self, decision: Decision, terms: Terms) -> Diagnosis | None:
        pace = decision.shapes.recording.totals.pace or 0.0
        self.case = Diagnosis.of(decision, self._probes, self._roots, pace)
        if self.case:
            self.case.gentle, self.case.artifact = not self._may_experiment, self._artifact
            taken = sum(exemption.size or 0 for exemption in self.exemptions)
            most = self._settings.max_bounded_mb * MB - taken
            self.case.terms = replace(terms, allow=self._settings.allow, most_bytes=most)
            # Whatever still grows after the step at which it was to be full is a leak.
            over = [e for e in self.exemptions if e.full_at and e.full_at <= decision.shapes.start]
            self.case.exempted = [
                g for g, e in zip(self._exempted, self.exemptions, strict=True) if e not in over
            ]
            self.case.overran = {exemption.holder for exemption in over}
        return self.case

    def _excuse(self, case: Diagnosis) -> bool:
        """Whether anything new is excused."""
        new, room, device = False, case.terms.most_bytes, case.leak.signal.device
        matched = {exemption.pattern for exemption in self.exemptions}
        matched |= {allowed.pattern_for(name, self._settings.allow) for name in case.slight}
        for growth in case.growths if not case.leak.within_epoch else ():
            name, bound = growth.path or growth.source, growth.bound
            pattern = allowed.pattern_for(name, self._settings.allow) if name else None
            handles = growth.facts.get("handles", {})
            whole = case.leak.rate if growth.facts.get("whole") else None
            rate = growth.rate or growth.facts.get("weight", whole)
            exemption = Exemption(name, rate or 0, device, pattern, handles)
            matched.add(pattern)
            if name in case.overran:
                self._forget(name)
                case.remark("overran", holder=name)
                bound = None
            if pattern and not (rate or handles):
                case.remark("unweighed", holder=name)
                continue
            if not (pattern or growth.facts.get("of_a_test_tool")):
                if not bound or bound.shown is False or bound.size > room:
                    continue
                room -= bound.size
                claim = None if bound.shown else bound.limit
                full_at = case.terms.now + bound.step
                exemption = replace(exemption, size=bound.size, full_at=full_at, claim=claim)
                self._rehearsed += [full_at] * bound.rehearsed
            self.exemptions.append(exemption)
            self._exempted.append(growth)
            new = True
        if not case.leak.within_epoch:
            self.unused = tuple(p for p in self._settings.allow if p not in matched)
        return new

    def _forget(self, holder: str) -> None:
        at = [exemption.holder for exemption in self.exemptions].index(holder)
        del self.exemptions[at], self._exempted[at]

    def _go_on(self, decision: Decision, now: int, reach: float) -> None:
        """To a limit that is only claimed, or past growth that has just come to its end."""
        recording = decision.shapes.recording
        claims = exemptions.unproven(self.exemptions, decision.shapes.start)
        limits = [claim.full_at or 0 for claim in claims]
        limits += [step for step in self._rehearsed if now < _MARGIN * step <= (now + reach) / 2]
        period, start = recording.extension.period, 0
        if limits and not decision.leaks:
            start = max(int(_MARGIN * max(limits)), now)
        elif self.case and not self.case.growths and (self.case.paused or _settles(decision)):
            period, start = max(period, recording.steps // 4), now  # or a pause would pass
        if 0 < start <= reach:
            self.extension = RunExtension(period, start, beyond=True)


def _settles(decision: Decision) -> bool:
    """Once a buffer is full, the heap fragments for a few of its turns, and then no more."""
    shapes = decision.shapes
    fragments = decision.leaks and decision.signal == s.RESIDENT and shapes.fragmented
    return fragments and bounded_growth(shapes[s.LIVE], shapes.budget(s.LIVE)) is not None
