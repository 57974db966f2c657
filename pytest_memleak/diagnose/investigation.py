"""Diagnoses a leak, exempts what is allowed or bounded, and judges and diagnoses what remains."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import signals as s
from ..lookahead.predictor import Limit
from ..probes import heap
from ..probes.probe_set import ProbeSet
from ..recording import Exemption, Explanation, Recording, RunExtension, Setup
from ..settings import MB, Settings
from ..support import debug
from ..verdict import exemptions
from ..verdict.decide import Decision, decide
from ..verdict.rules import Judgement, bounded_growth
from ..verdict.schedule import Schedule
from ..verdict.shape import Moves
from . import naming, wording
from .causes import Cause, HeldGrowth
from .diagnosis import Diagnosis, FurtherSteps, Leak, SearchBudget, Terms
from .heap_diff import post_mortem
from .plan import diagnose, diagnose_without_steps
from .survivors import garbage

_MAX_ROUNDS = 4  # Each diagnoses the growth that the rounds before it have not exempted.
_MARGIN = 1.02  # on an estimate of the step at which a buffer is full
# During a diagnosis, the job may leak at most this much more.
_MAX_BYTES = 10**9
_MAX_HANDLES = 200
# A search for what each epoch keeps may take this many epochs, and this many steps besides.
_EPOCHS = 3
_FIRST_SEARCH_STEPS = 64


class _Exempted(NamedTuple):
    cause: Cause
    exemption: Exemption


class Investigation:
    """All the diagnoses of one measurement, and what follows from them.

    The measurement calls `investigate` when growth shows, and takes a step whenever that yields.
    It may do so several times. If it has no steps left, it calls `post_mortem` instead. Afterwards:

    - `exemptions` has the growth that is not to be counted, and `amended` puts it into a recording.
    - `explanation` has the causes of the growth that remains.
    - `extension` says how far the run should go on, if that would settle the verdict. A
      measurement that follows it calls `start_over`.
    """

    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        probes: ProbeSet,
        roots: Mapping[str, object],
        may_experiment: bool,
        artifact: Path | None = None,
    ) -> None:
        self.unused: tuple[str, ...] = ()  # the patterns of `allow` that matched no holder
        self.extension = RunExtension()
        self.needs_thaw = False  # Our freeze of the collector has caused the growth.
        self._settings, self._setup, self._probes, self._roots = settings, setup, probes, roots
        self._may_experiment, self._artifact = may_experiment, artifact
        self._diagnosis: Diagnosis | None = None  # of the growth that nothing exempts
        self._exempted: list[_Exempted] = []
        self._old_ids: post_mortem.Ids | None = None
        # These are the steps at which buffers will be full whose limits only a copy has shown.
        self._full_in_a_copy: list[int] = []
        self._was_extended = False

    @property
    def exemptions(self) -> list[Exemption]:
        return [exempted.exemption for exempted in self._exempted]

    @property
    def leak(self) -> Leak | None:
        """The growth that the last diagnosis was about."""
        return self._diagnosis.leak if self._diagnosis else None

    @property
    def counters(self) -> Mapping[str, Callable[[], int | None]]:
        """Functions that count the items of the last diagnosis's holders, by their names."""
        return self._diagnosis.counters if self._diagnosis else {}

    def amended(self, recording: Recording) -> Recording:
        """Returns the recording with what has been exempted."""
        return replace(recording, exemptions=tuple(self.exemptions), unused=self.unused)

    def explanation(self, root: Path) -> Explanation:
        """Returns what the last diagnosis found. Files under `root` are named relative to it."""
        if not self._diagnosis:
            return Explanation()
        return wording.explanation(self._diagnosis, root, self._setup.rank)

    def note_old_objects(self) -> None:
        """Notes which objects are from before the run, which a later thaw would hide."""
        if self._old_ids is None:
            self._old_ids = post_mortem.ids_of_frozen_objects(self._probes.thaw)

    def forget_diagnosis(self) -> None:
        self._diagnosis = None

    def close(self) -> None:
        """Lets go of the user's objects."""
        if self._diagnosis:  # On Python 3.10, one that was broken off lies in a reference cycle.
            self._diagnosis.roots, self._diagnosis.terms = {}, Terms()
        self._diagnosis, self._roots = None, {}

    def start_over(self) -> None:
        """Notes that the run is measured anew. After that, only a thaw can extend it again."""
        self._diagnosis, self.extension, self._was_extended = None, RunExtension(), True

    def investigate(
        self,
        decision: Decision,
        now: int,
        limits: Sequence[Limit],
        pace: float,
        step: Callable[[], object] | None = None,
    ) -> FurtherSteps:
        """Diagnoses on further steps. `now` steps have been taken, of `pace` seconds each.

        `step` is given if a forked copy of the process may call it.
        """
        self.extension = RunExtension()
        recording, live_before = decision.shapes.recording, heap.live_bytes()
        schedule = Schedule.of(self._settings, self._setup)
        last_step = now + self._steps_in_reach(schedule, now, pace)
        for _ in range(_MAX_ROUNDS):
            in_reach = max(last_step / _MARGIN - now, 0)
            terms = Terms(limits=tuple(limits), now=now, steps_in_reach=in_reach, step=step)
            if not (diagnosis := self._begin(decision, terms, pace)):
                break
            yield from diagnose(diagnosis)
            now += diagnosis.budget.steps_taken
            if not decision.leaks or not self._exempt(diagnosis):
                break
            decision = decide(self.amended(recording), self._settings)
            if not decision.leaks:
                self._diagnosis = None
                break
            self._drop_exempted_causes(diagnosis)  # No further round may replace it.
        if decision.leaks and schedule.adaptive and self._is_our_freeze(live_before):
            debug.log("diagnosis: our freeze of the collector kept garbage, so the run starts over")
            self.needs_thaw = True
            self.extension = RunExtension(recording.extension.period, now, restarts=True)
        else:
            self.extension = self._extension(decision, now, last_step)

    def post_mortem(self, decision: Decision) -> None:
        """Diagnoses without a further step."""
        recording, earlier = decision.shapes.recording, self._diagnosis
        if earlier and earlier.has_a_line:
            return
        terms = Terms(now=recording.steps)
        if diagnosis := self._begin(decision, terms, recording.totals.pace or 0.0):
            diagnosis.may_experiment = True  # The loop is over.
            diagnose_without_steps(diagnosis, recording.steps, self._old_ids)
            if earlier and earlier.causes and not diagnosis.causes:
                self._diagnosis = earlier
            if self._exempt(diagnosis):
                self._drop_exempted_causes(diagnosis)

    def _drop_exempted_causes(self, diagnosis: Diagnosis) -> None:
        exempted = [one.cause for one in self._exempted]
        diagnosis.causes = [cause for cause in diagnosis.causes if cause not in exempted]

    def _steps_in_reach(self, schedule: Schedule, now: int, pace: float) -> float:
        """Returns how far the run could go on, and still have the steps for a new verdict."""
        if not schedule.adaptive or self._was_extended:
            return 0.0
        settings = self._settings
        last_step = schedule.warmup + settings.max_steps if settings.max_steps else math.inf
        in_time = settings.max_seconds / max(pace, 1e-9)
        return max(min(in_time, last_step - now) - schedule.min_steps, 0)

    def _begin(self, decision: Decision, terms: Terms, pace: float) -> Diagnosis | None:
        """Replaces the last diagnosis by a new one, or by None if nothing grows."""
        self._diagnosis = None
        if leak := _growth_within_an_epoch(decision):
            steps_left = _EPOCHS * leak.cycle + _FIRST_SEARCH_STEPS
        elif decision.leaks:
            leak = _leak(decision)
            steps_left = _steps_with_room(leak, decision, self._probes)
        else:
            return None
        probes = self._probes
        self._diagnosis = Diagnosis(
            leak,
            SearchBudget(self._settings.diagnose_seconds, steps_left, pace),
            self._roots,
            self._may_experiment,
            probes.thaw,
            self._artifact,
            self._completed(terms, decision.shapes.start),
            lambda: probes.our_live_bytes,
        )
        return self._diagnosis

    def _completed(self, terms: Terms, window_start: float) -> Terms:
        """Adds the settings and the earlier exemptions to the terms."""
        exempted, overran = [], set()
        for cause, exemption in self._exempted:
            # Whatever still grows after the step at which it was to be full is a leak.
            if exemption.full_at and exemption.full_at <= window_start:
                overran.add(exemption.holder)
            else:
                exempted.append(cause)
        taken = sum(exemption.size or 0 for exemption in self.exemptions)
        return replace(
            terms,
            allow=self._settings.allow,
            max_bytes=self._settings.max_bounded_mb * MB - taken,
            exempted=tuple(exempted),
            overran=frozenset(overran),
        )

    def _exempt(self, diagnosis: Diagnosis) -> bool:
        """Exempts each cause that is allowed or bounded. Returns True if there was one."""
        if diagnosis.leak.within_epoch:
            return False
        allow, room, any_new = self._settings.allow, diagnosis.terms.max_bytes, False
        names = [*diagnosis.clues.slight_holders, *(cause.name for cause in diagnosis.causes)]
        matched = {exemption.pattern for exemption in self.exemptions}
        matched |= {naming.pattern_for(name, allow) for name in names}
        self.unused = tuple(pattern for pattern in allow if pattern not in matched)
        for cause in diagnosis.causes:
            if cause.name in diagnosis.terms.overran:
                self._withdraw_exemption(cause.name, diagnosis)
            if exemption := self._exemption(cause, diagnosis, room):
                debug.log(f"diagnosis: {exemption} is granted")
                self._exempted.append(_Exempted(cause, exemption))
                room -= exemption.size or 0
                any_new = True
        return any_new

    def _withdraw_exemption(self, holder: str, diagnosis: Diagnosis) -> None:
        debug.log(f"diagnosis: `{holder}` grew past its limit, and is no longer exempted")
        self._exempted = [one for one in self._exempted if one.exemption.holder != holder]
        diagnosis.remarks.append(
            f"The run went on past what looked like a limit of `{holder}`, and it grew on."
        )

    def _exemption(self, cause: Cause, diagnosis: Diagnosis, room: float) -> Exemption | None:
        """Returns None for a cause that counts as a leak. `room` is what a bound may take up."""
        leak, terms = diagnosis.leak, diagnosis.terms
        pattern = naming.pattern_for(cause.name, terms.allow)
        exemption = replace(cause.exemption(leak.rate), device=leak.signal.device, pattern=pattern)
        if pattern and not (exemption.rate or exemption.handles):
            diagnosis.remarks.append(
                f"`{cause.name}` is allowed, but its growth could not be weighed to subtract it."
            )
            return None
        if pattern or (isinstance(cause, HeldGrowth) and cause.belongs_to_a_test_tool):
            return exemption
        bound = cause.bound if isinstance(cause, HeldGrowth) else None
        if not bound or cause.name in terms.overran:
            return None
        if bound.frees_memory is False or bound.size > room:
            debug.log(f"diagnosis: {bound} does not exempt `{cause.name}`, with room for {room}")
            return None
        full_at = terms.now + bound.step
        if bound.shown_in_a_copy:
            self._full_in_a_copy.append(full_at)
        claim = None if bound.frees_memory else bound.limit
        return replace(exemption, size=bound.size, full_at=full_at, claim=claim)

    def _is_our_freeze(self, live_before: int) -> bool:
        """Returns True if growth that has no holder went away when the collector was thawed."""
        diagnosis = self._diagnosis
        if not diagnosis or self.needs_thaw or any(cause.holder for cause in diagnosis.causes):
            return False
        return garbage.was_frozen(diagnosis, live_before)

    def _extension(self, decision: Decision, now: int, last_step: float) -> RunExtension:
        """Returns an extension that runs past an unproven limit, or measures after a pause."""
        recording, diagnosis = decision.shapes.recording, self._diagnosis
        claims = exemptions.unproven(self.exemptions, decision.shapes.start)
        halfway = (now + last_step) / 2
        limits = [claim.full_at or 0 for claim in claims]
        limits += [step for step in self._full_in_a_copy if now < _MARGIN * step <= halfway]
        period, settles = recording.extension.period, _fragments_since(decision) is not None
        if limits and not decision.leaks:
            start = max(int(_MARGIN * max(limits)), now)
        elif diagnosis and not diagnosis.causes and (diagnosis.clues.paused or settles):
            # Fragmentation behind a full buffer soon ends.
            # A mere pause would pass in a much shorter run than the first. A run covers three
            # periods, so this period makes the second run three quarters as long.
            period, start = max(period, recording.steps // 4), now
        else:
            return RunExtension()
        debug.log(f"diagnosis: the run should go on to step {start}, and can to {last_step:.0f}")
        return (
            RunExtension(period, start, restarts=True) if 0 < start <= last_step else RunExtension()
        )


def _growth_within_an_epoch(decision: Decision) -> Leak | None:
    """Returns the growth of a run that passed, if its memory rises and falls like a sawtooth."""
    shapes = decision.shapes
    if decision.judgement is not Judgement.UNDER:
        return None
    for live in shapes.live_signals:
        if sawtooth := shapes.sawtooth(live):
            swing = np.ptp(shapes[s.CHILDREN].y) if s.CHILDREN in shapes else 0
            in_children = live == s.LIVE and swing > sawtooth.rate * sawtooth.cycle / 3
            rates = {s.CHILDREN if in_children else s.HEAP: sawtooth.rate}
            return Leak(live, sawtooth.rate, rates, cycle=sawtooth.cycle, within_epoch=True)
    return None


def _leak(decision: Decision) -> Leak:
    signal, shapes = decision.signal, decision.shapes
    in_bytes = s.LIVE if signal in s.HANDLES else signal
    shape, gross = shapes[in_bytes], shapes.gross[in_bytes]
    rate, exempted = max(shape.drift.rate, 1.0), gross.drift.rate - shape.drift.rate
    rates = {
        spec: one.drift.rate for spec, one in shapes.items() if spec not in s.HANDLES or one.steady
    }
    if (full_at := _fragments_since(decision)) is not None:
        # The buffer's new items only replace old ones now, so they are not what is looked for.
        live = (spec for spec in (s.LIVE, *s.LIVE_PARTS) if spec in shapes)
        rates |= {spec: shapes[spec].drift_since(full_at + 1).rate for spec in live}
    return Leak(
        signal,
        rate,
        rates,
        grown=float(shape.y[-1] - shape.y[1]),
        cycle=shapes[signal].drift.cycle or shapes.schedule.period or 0,
        stairs=Moves.of(gross.x, gross.y).pace - exempted < rate / 2,
        fragmented=signal.on(None) in s.CEILINGS or (signal == s.RESIDENT and shapes.fragmented),
        family=shapes.family,
        bend=shapes.gross[s.LIVE.on(signal.device)].bend,
        is_reserved_ahead=shapes.is_reserved_ahead and signal == s.LIVE,
    )


def _steps_with_room(leak: Leak, decision: Decision, probes: ProbeSet) -> float:
    """Returns the steps in which the leak takes up half of the room that it has left."""
    if leak.signal.device is None:
        room = probes.room(s.LIVE, 0)
    else:
        room = probes.cuda.free_bytes(probes.cuda.devices[leak.signal.device])
    steps = [min(room / 2, _MAX_BYTES) / leak.rate]
    if leak.rate_of(s.RAM_FILES) > 0:
        steps.append(probes.room(s.RAM_FILES, 0) / 2 / leak.rate_of(s.RAM_FILES))
    for spec in s.HANDLES:
        if leak.rate_of(spec) > 0:  # They may gain half as many again as they did in the run.
            counts = decision.shapes[spec].y
            steps.append(min(float(counts[-1] - counts[0]) / 2, _MAX_HANDLES) / leak.rate_of(spec))
    return min(steps)


def _fragments_since(decision: Decision) -> int | None:
    """Returns the step at which a buffer filled, if the heap fragments behind it."""
    shapes = decision.shapes
    if not (decision.leaks and decision.signal == s.RESIDENT and shapes.fragmented):
        return None
    bounded = bounded_growth(shapes[s.LIVE], shapes.budget(s.LIVE))
    return bounded[1] if bounded else None
