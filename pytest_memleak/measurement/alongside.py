"""Diagnose growth while it is measured, in a loop that its user may end at any step."""

from ..diagnose.diagnosis import Search
from ..diagnose.investigation import Investigation
from ..probes.probe_set import Probes
from ..settings import Settings
from ..tracing import tracer
from ..verdict.decide import Decision, decide
from ..verdict.schedule import FEWEST_WATCHED_STEPS
from .sampler import Sampler

_LOOK_EVERY = 1.5  # times the length at the last look
_MOST_SEARCHES = 3  # as the first growth may be a cache's
_WORTH_BYTES, _WORTH_STEPS = 1_000_000, 128


def worth_a_diagnosis(decision: Decision) -> bool:
    """A loop may end at any time, so this is as soon as growth is more than a start-up's."""
    shapes = decision.shapes
    return shapes[decision.signal].growth >= _WORTH_BYTES or shapes.recording.steps >= _WORTH_STEPS


class Alongside:
    """Drives the meter, and searches for the cause of any growth on the loop's own next steps."""

    def __init__(
        self, settings: Settings, meter: Sampler, probes: Probes, investigation: Investigation
    ) -> None:
        self._settings, self._meter, self._probes = settings, meter, probes
        self._investigation = investigation
        self._look_at = (settings.warmup or 0) + FEWEST_WATCHED_STEPS
        self._searches_left = _MOST_SEARCHES * (settings.diagnose_seconds > 0)
        self._search: Search | None = None

    def tick(self) -> bool:
        """Counts one step and advances any running diagnosis. Returns True when the run is over."""
        meter = self._meter
        if self._search:
            meter.pause_looking()
            if next(self._search, False) is False:
                self._search = None
        if tracer.at_work():
            meter.steps += 1  # what a sample allocates would be charged to the user's line
            return False
        over = meter.tick()
        if not (over or self._search) and meter.steps >= self._look_at and self._searches_left:
            self._look_at = int(meter.steps * _LOOK_EVERY)
            self._look()
        return over

    def close(self) -> None:
        if self._search:
            self._search.close()

    def _look(self) -> None:
        investigation = self._investigation
        decision = decide(self._meter.recording().as_if_over(), self._settings)
        if not decision.leaks:
            investigation.case = None
        elif worth_a_diagnosis(decision) and not (
            investigation.case and investigation.case.growths
        ):
            self._searches_left -= 1
            self._search = self._diagnose(decision)

    def _diagnose(self, decision: Decision) -> Search:
        meter, investigation = self._meter, self._investigation
        self._probes.begin_diagnosis(meter.steps, decision.shapes.gross_rates)
        try:
            if investigation.old_ids is None:  # the loop may end before this search does
                investigation.note_old_objects()
            yield from investigation.search(decision, meter.steps, (), meter.pace)
        finally:
            self._probes.end_diagnosis(meter.steps + 1)
            meter.amend(exemptions=tuple(investigation.exemptions), unused=investigation.unused)
        self._look_at = max(self._look_at, 2 * meter.steps)
