"""Diagnose a leak, excuse what is allowed or bounded, and judge and diagnose what remains."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

from .. import signals as s
from ..ahead.scout import Limit
from ..diagnose import allowed, garbage
from ..diagnose.case import Case, Growth, Terms
from ..diagnose.inquiry import diagnose, diagnose_at_rest
from ..probes import heap
from ..recording import Excuse, Reach, Recording, Setup
from ..settings import MB, Settings
from ..verdict import excuses
from ..verdict.decide import Decision, decide
from ..verdict.plan import Plan
from ..verdict.rules import bounded_growth

_MOST_ROUNDS = 4
_MARGIN = 1.02  # on an estimate of the step at which a buffer is full


class Examination:
    def __init__(
        self, settings: Settings, setup: Setup, open_case: Callable[[Decision], Case | None]
    ) -> None:
        self.case: Case | None = None  # of the growth that nothing excuses
        self.old_ids: object = None  # of the objects from before the run, once those are thawed
        self.excuses: list[Excuse] = []
        self.unused: tuple[str, ...] = ()
        self.reach = Reach()  # to go on for, if that would settle it
        self.needs_thaw = False  # our freeze of the collector made the growth
        self._settings, self._setup, self._open_case = settings, setup, open_case
        self._excused: list[Growth] = []
        self._rehearsed: list[int] = []  # steps at which buffers are full that only a copy filled
        self._went_on = False

    def amended(self, recording: Recording) -> Recording:
        return replace(recording, excuses=tuple(self.excuses), unused=self.unused)

    def goes_on(self) -> None:
        """The run is measured anew, which it may be once for a limit, and once for a thaw."""
        self.case, self.reach, self._went_on = None, Reach(), True

    def at_rest(self, decision: Decision) -> Decision:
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
                case.growths = [g for g in case.growths if g not in self._excused]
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
        settings, recording, self.reach = self._settings, decision.shapes.recording, Reach()
        reachable = 0.0
        if (plan := Plan.of(settings, self._setup)).adaptive and not self._went_on:
            most = plan.warmup + settings.max_steps if settings.max_steps else float("inf")
            reachable = max(min(settings.max_seconds / max(pace, 1e-9), most - now) - plan.least, 0)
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
        suspect = unheld and decision.leaks and plan.adaptive and not self.needs_thaw
        if suspect and self.case and garbage.was_frozen(self.case, live):
            self.needs_thaw, self.reach = True, Reach(recording.reach.period, now, beyond=True)
        else:
            self._go_on(decision, now, reach)

    def _begin(self, decision: Decision, terms: Terms) -> Case | None:
        self.case = self._open_case(decision)
        if self.case:
            taken = sum(excuse.size or 0 for excuse in self.excuses)
            most = self._settings.max_bounded_mb * MB - taken
            self.case.terms = replace(terms, allow=self._settings.allow, most_bytes=most)
            # Whatever still grows after the step at which it was to be full is a leak.
            over = [e for e in self.excuses if e.full_at and e.full_at <= decision.shapes.start]
            self.case.excused = [
                g for g, e in zip(self._excused, self.excuses, strict=True) if e not in over
            ]
            self.case.overran = {excuse.holder for excuse in over}
        return self.case

    def _excuse(self, case: Case) -> bool:
        """Whether anything new is excused."""
        new, room, device = False, case.terms.most_bytes, case.leak.signal.device
        matched = {excuse.pattern for excuse in self.excuses}
        matched |= {allowed.pattern_for(name, self._settings.allow) for name in case.slight}
        for growth in case.growths if not case.leak.within_epoch else ():
            name, bound = growth.path or growth.source, growth.bound
            pattern = allowed.pattern_for(name, self._settings.allow) if name else None
            handles = growth.facts.get("handles", {})
            whole = case.leak.rate if growth.facts.get("whole") else None
            rate = growth.rate or growth.facts.get("weight", whole)
            excuse = Excuse(name, rate or 0, device, pattern, handles)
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
                excuse = replace(excuse, size=bound.size, full_at=full_at, claim=claim)
                self._rehearsed += [full_at] * bound.rehearsed
            self.excuses.append(excuse)
            self._excused.append(growth)
            new = True
        if not case.leak.within_epoch:
            self.unused = tuple(p for p in self._settings.allow if p not in matched)
        return new

    def _forget(self, holder: str) -> None:
        at = [excuse.holder for excuse in self.excuses].index(holder)
        del self.excuses[at], self._excused[at]

    def _go_on(self, decision: Decision, now: int, reach: float) -> None:
        """To a limit that is only claimed, or past growth that has just come to its end."""
        recording = decision.shapes.recording
        claims = excuses.unproven(self.excuses, decision.shapes.start)
        limits = [claim.full_at or 0 for claim in claims]
        limits += [step for step in self._rehearsed if now < _MARGIN * step <= (now + reach) / 2]
        period, start = recording.reach.period, 0
        if limits and not decision.leaks:
            start = max(int(_MARGIN * max(limits)), now)
        elif self.case and not self.case.growths and (self.case.paused or _settles(decision)):
            period, start = max(period, recording.steps // 4), now  # or a pause would pass
        if 0 < start <= reach:
            self.reach = Reach(period, start, beyond=True)


def _settles(decision: Decision) -> bool:
    """Once a buffer is full, the heap fragments for a few of its turns, and then no more."""
    shapes = decision.shapes
    fragments = decision.leaks and decision.signal == s.RESIDENT and shapes.fragmented
    return fragments and bounded_growth(shapes[s.LIVE], shapes.budget(s.LIVE)) is not None
