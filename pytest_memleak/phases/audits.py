"""Says when memory has grown enough for an inventory. A job whose memory stands still gets none."""

from ..diagnose.by_line import allocation_hooks
from ..phase_log import LEAST_GAIN_BYTES, Change, Levels, PhaseLog, PhaseRecord
from ..result import SIDES
from ..tracing import tracer
from .auditor import Audit, Auditor

_FIRST_STEPS = 4  # of a run, which build gradients, optimizer state and caches
# After this many inventories, the next waits until the job has run this many times as long.
_PROMPT_AUDITS, _LATER_BY = 8, 1.25
# It also waits for this share of what the earlier ones have seen gained.
_FURTHER_GAIN = 0.2
# Growth that goes on at its last pace, within this factor, tells little that is new. So the share
# is this large then: for growth that was kept, and for garbage or larger values.
_SAME_PACE, _FURTHER_GAIN_IF_KEPT, _FURTHER_GAIN_IF_EXCUSED = 1.5, 4.0, 0.6
# Once a run beside the training has its holders, they are counted again only after this much more.
_FURTHER_BYTES_OF_A_RUN = 50_000_000
_MOST_CHANGES = 64
# An array may be filling if this much is allocated but not resident, and this much has become so.
_UNTOUCHED_BYTES, _NEWLY_RESIDENT_BYTES = 64_000_000, 4_000_000
_TRACED_STEPS = 3


class DuringSteps:
    """Audits the loops whose steps are measured, and adds the changes to the log."""

    def __init__(self, log: PhaseLog, auditor: Auditor) -> None:
        self._log, self._auditor = log, auditor
        self._last: dict[str, Audit] = {}
        self._first: Levels | None = None
        self._lowest: dict[str, int] = {}  # since the last audit, by side
        self._resident, self._audits = 0, 0

    def within(self, levels: Levels, step: int, steps_of_the_run: int) -> list[Change]:
        """Returns the changes that it has added."""
        if steps_of_the_run < _FIRST_STEPS or tracer.at_work() or allocation_hooks.are_in_place():
            return []
        if not self._first:
            self._first, self._resident = levels, levels.resident
        found = []
        for side in SIDES:
            level, last = levels.on(side), self._last.get(side)
            lowest = self._lowest[side] = min(self._lowest.get(side, level), level)
            share = self._further_gain(last, level, step) if last else _FURTHER_GAIN
            least = max(LEAST_GAIN_BYTES, share * (lowest - self._first.on(side)))
            is_early = self._audits < _PROMPT_AUDITS or not last or step >= _LATER_BY * last.step
            if is_early and (level - lowest >= least or (side == "host" and self._fills(levels))):
                found.append(self._audit(side, levels, step))
        return [change for change in found if change]

    def at_the_end(self, levels: Levels, step: int) -> None:
        """Brings the counts of a growing holder up to date, if the job still has it."""
        for side, last in list(self._last.items()):
            changes = self._log.changes_on(side)
            if changes and changes[-1].holders and levels.on(side) - last.level >= LEAST_GAIN_BYTES:
                self._audit(side, levels, step)

    def _further_gain(self, last: Audit, level: int, step: int) -> float:
        changes = self._log.changes_on(last.side)[-2:]
        if len(changes) <= 1 or last.trainings != self._log.trainings:
            return _FURTHER_GAIN
        paces = [change.gain / max(change.steps[1] - change.steps[0], 1) for change in changes]
        paces.append((level - last.level) / max(step - last.step, 1))
        if max(paces) > _SAME_PACE * min(paces):
            return _FURTHER_GAIN
        is_kept = all(change.kept > change.gain / 2 for change in changes)
        return _FURTHER_GAIN_IF_KEPT if is_kept else _FURTHER_GAIN_IF_EXCUSED

    def _fills(self, levels: Levels) -> bool:
        assert self._first
        least = max(_NEWLY_RESIDENT_BYTES, self._resident - self._first.resident)
        has_room = levels.host - levels.resident > _UNTOUCHED_BYTES
        return has_room and levels.resident - self._resident > least

    def _audit(self, side: str, levels: Levels, step: int) -> Change | None:
        log, level = self._log, levels.on(side)
        found = self._auditor.audit(side, level, step, log.trainings, self._last.get(side))
        log.is_complete = found is not None
        if not found:
            return None
        self._last[side], change = found
        self._lowest[side], self._resident, self._audits = level, levels.resident, self._audits + 1
        if change:
            log.changes = [*log.changes, change][-_MOST_CHANGES:]
        return change


class BesideTraining:
    """Audits a phase such as a validation, and adds the changes to its runs.

    If its last run has left a gain, this one is audited from its entry, and its lines are traced.
    Otherwise it is audited from the moment at which it has gained something itself.
    """

    def __init__(self, record: PhaseRecord) -> None:
        self._record = record
        self._first: dict[str, Audit] = {}  # of this run, by side
        self._audited: dict[str, int] = {}  # the levels at the last audits
        self._left_over: dict[str, int] = {}  # by the run before, and still there at this entry
        self._next_run = 0  # that may be audited

    @property
    def has_gained_once(self) -> bool:
        first, *later = self._record.recent
        has_run_again = any(run.exit for run in later)
        return not has_run_again and any(first.gain(side) >= LEAST_GAIN_BYTES for side in SIDES)

    @property
    def is_at_its_last_step(self) -> bool:
        """Whether this run is now as long as the one before."""
        runs = self._record.recent
        return len(runs) > 1 and runs[-1].steps == runs[-2].steps

    def at_the_entry(self, auditor: Auditor, levels: Levels, step: int, trainings: int) -> None:
        self._first, self._left_over = {}, {}
        self._audited = {side: levels.on(side) for side in SIDES}
        if len(self._record.recent) == 1:
            return
        before = self._record.recent[-2]
        for side in SIDES:
            left = before.left_at(self._record.recent[-1], side)
            if left >= LEAST_GAIN_BYTES and self._record.runs >= self._next_run:
                self._left_over[side] = left
                self._audit(auditor, side, levels, step, trainings)
        if self._left_over and self._record.runs > _PROMPT_AUDITS:
            self._next_run = int(_LATER_BY * self._record.runs)
        self._trace(auditor, step, trainings, audits_a_gain=False)

    def within(self, auditor: Auditor, levels: Levels, step: int, trainings: int) -> None:
        run = self._record.recent[-1]
        if run.steps > _TRACED_STEPS:
            auditor.stop_tracing()
        # A phase that frees what it collects is audited in its first run alone.
        for side in SIDES if self._record.runs == 1 else self._left_over:
            gained = self._audited[side] - run.entry.on(side)
            least: float = LEAST_GAIN_BYTES
            if side in run.changes or side in self._left_over:
                least = max(_FURTHER_GAIN * gained, _FURTHER_BYTES_OF_A_RUN)
            if levels.on(side) - self._audited[side] >= least and run.steps > _FIRST_STEPS:
                is_the_first = side not in self._first
                self._audit(auditor, side, levels, step, trainings)
                if is_the_first and side in self._first:
                    auditor.trace(self._first[side], LEAST_GAIN_BYTES / 2, lambda: None)
        if self.is_at_its_last_step:
            # A function may keep the results after its loop and then return, which ends the job.
            self._trace(auditor, step, trainings, audits_a_gain=True)

    def at_the_exit(self, auditor: Auditor, levels: Levels, step: int, trainings: int) -> None:
        run = self._record.recent[-1]
        for side in list(self._first):
            # A gain without a holder may be the loop's results, which a variable holds by now.
            is_open = side in run.changes and not run.changes[side].holders
            since = run.entry.on(side) if is_open else self._audited[side]
            if levels.on(side) - since >= LEAST_GAIN_BYTES / 2:
                self._audit(auditor, side, levels, step, trainings)
        self._first = {}

    def _trace(self, auditor: Auditor, step: int, trainings: int, audits_a_gain: bool) -> None:
        side = next((side for side in self._left_over if side in self._first), None)
        if side is None:
            return

        def on_gain() -> None:
            if audits_a_gain:
                levels = self._record.recent[-1].latest = auditor.levels()
                self._audit(auditor, side, levels, step, trainings)

        auditor.trace(self._first[side], self._left_over[side] / 2, on_gain)

    def _audit(
        self, auditor: Auditor, side: str, levels: Levels, step: int, trainings: int
    ) -> None:
        level, run = levels.on(side), self._record.recent[-1]
        self._audited[side] = level
        if found := auditor.audit(side, level, step, trainings, self._first.get(side)):
            audit, change = found
            self._first.setdefault(side, audit)
            # An inventory after the function has returned must not erase what it was seen to keep.
            if change and (
                change.holders or side not in run.changes or not run.changes[side].holders
            ):
                run.changes[side] = change
