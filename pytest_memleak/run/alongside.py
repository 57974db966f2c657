"""Diagnose growth while it is measured, where steps or time would be lacking afterwards."""

from collections.abc import Callable
from dataclasses import replace

from ..diagnose import at_rest, tracing
from ..diagnose.case import Search
from ..meter.meter import Meter
from ..probes.rank import Probes
from ..recording import Ending, Reach
from ..settings import Settings
from ..verdict.decide import Decision, decide
from ..verdict.plan import FEWEST_WATCHED_STEPS
from ..verdict.rules import Call
from .examination import Examination

_LOOK_EVERY = 1.5  # times the length at the last look
_MOST_SEARCHES = 3  # as the first growth may be a cache's
_WORTH_BYTES, _WORTH_STEPS = 1_000_000, 128
_AGREES = 1.25  # the fitted rate is at most this many times that of the proven holders


def worth_a_diagnosis(decision: Decision) -> bool:
    """A loop may end at any time, so this is as soon as growth is more than a start-up's."""
    shapes = decision.shapes
    return shapes[decision.signal].growth >= _WORTH_BYTES or shapes.recording.steps >= _WORTH_STEPS


class Alongside:
    """In a loop that its user ends it searches for the cause, and among slow steps for a proof."""

    def __init__(
        self,
        settings: Settings,
        meter: Meter,
        probes: Probes,
        examination: Examination,
        open_ended: bool,
    ) -> None:
        self._settings, self._meter, self._probes = settings, meter, probes
        self._examination, self._open_ended = examination, open_ended
        self._look_at = (settings.warmup or 0) + FEWEST_WATCHED_STEPS
        self._searches_left = _MOST_SEARCHES * (settings.diagnose_seconds > 0)
        self._search: Search | None = None

    def tick(self) -> bool:
        """In place of the meter's."""
        meter = self._meter
        if not self._search and meter.steps + 1 < self._look_at:
            return meter.tick()
        if self._search:
            meter.pause_looking()
            if next(self._search, False) is False:
                self._search = None
        if self._open_ended and tracing.at_work():
            meter.steps += 1  # what a sample allocates would be charged to the user's line
            return False
        over = meter.tick(tracing.at_work())
        if not (over or self._search) and meter.steps >= self._look_at:
            self._look_at = int(meter.steps * _LOOK_EVERY)
            (self._look_for_a_cause if self._open_ended else self._look_for_a_proof)()
        return over

    def close(self) -> None:
        if self._search:
            self._search.close()

    def _look_for_a_cause(self) -> None:
        examination, meter = self._examination, self._meter
        if not self._searches_left:
            return
        decision = decide(meter.recording().as_if_over(), self._settings)
        if not decision.leaks:
            examination.case = None
        elif worth_a_diagnosis(decision) and not (examination.case and examination.case.growths):
            self._begin(decision, lambda: self._cause(decision))

    def _cause(self, decision: Decision) -> Search:
        examination, meter = self._examination, self._meter
        if examination.old_ids is None:  # the loop may end before this search does
            examination.old_ids = at_rest.frozen(self._probes.thaw)
        yield from examination.search(decision, meter.steps, (), meter.pace)

    def _look_for_a_proof(self) -> None:
        examination, meter = self._examination, self._meter
        if not (meter.grows and meter.is_slow and (self._searches_left or examination.proof)):
            return
        settings = replace(self._settings, min_steps=None, period=None)
        recording = meter.recording().as_if_over()
        recording = replace(recording, setup=replace(recording.setup, epoch=None), reach=Reach())
        decision = decide(recording, settings)
        if not decision.leaks or decision.signal not in decision.shapes.lives:
            return
        if not examination.proof:
            terms = meter.steps, meter.limits, meter.pace
            self._begin(decision, lambda: examination.seek_proof(decision, *terms))
            return
        start, self._look_at = decision.shapes.start, meter.steps + meter.steps // 8
        ended = decide(replace(recording, ending=Ending.PROOF, runaway_from=start), settings)
        if ended.call is Call.OVER and examination.accounts_for(ended, _AGREES):
            meter.prove(start)

    def _begin(self, decision: Decision, search: Callable[[], Search]) -> None:
        self._searches_left -= 1
        self._search = self._apart(decision, search)

    def _apart(self, decision: Decision, search: Callable[[], Search]) -> Search:
        meter, examination = self._meter, self._examination
        self._probes.begin_diagnosis(meter.steps, decision.shapes.gross_rates)
        try:
            yield from search()
        finally:
            self._probes.end_diagnosis(meter.steps + 1)
            meter.amend(excuses=tuple(examination.excuses), unused=examination.unused)
        self._look_at = 0 if examination.proof else max(self._look_at, 2 * meter.steps)
