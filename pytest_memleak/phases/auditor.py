"""Takes inventories when memory has grown, within a budget of time, and says what has changed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from .. import signals as s
from ..diagnose import objects
from ..diagnose.by_line import allocation_hooks
from ..diagnose.diagnosis import Diagnosis, Leak, OutOfBudget, SearchBudget
from ..diagnose.inventory import changes, entries, unreachable
from ..diagnose.inventory.entries import Entry, Inventory
from ..diagnose.inventory.unreachable import Garbage
from ..phase_log import LEAST_GAIN_BYTES, Change, FillingBuffer, HolderGain, Levels
from ..probes import limits
from ..probes.collector import collector_on
from ..probes.levels import LevelReader
from ..probes.probe_set import ProbeSet
from ..settings import MB, Settings
from ..support import debug
from ..support.debug import suppressed
from ..support.unpatched import time
from ..tracing import tracer
from ..tracing.ownership import Place

# Inventories may take `diagnose_seconds`, and then this share of the job's time.
_TIME_SHARE = 0.002
_WALK_BYTES = 200_000_000  # With less free memory, our own walk could be what kills the job.
# Once garbage has been under this share of a gain, only one this many times as large is weighed.
_GARBAGE_SHARE, _LARGER_THAN_IN_VAIN = 0.1, 3
# Python collects its oldest objects once they have grown by this share.
_FULL_COLLECTION_SHARE = 0.25
_MOST_TRACED_HOLDERS, _MOST_TRACED_LINES, _MOST_GAINS_IN_A_TRACE = 8, 20_000, 3


@dataclass
class Audit:
    """An inventory of one side, with what else was known at that moment."""

    side: str
    inventory: Inventory
    level: int
    step: int
    trainings: int
    garbage: Garbage | None = None  # None if it was not weighed


class Auditor:
    """Reads the levels without our own memory, and audits them on request."""

    def __init__(self, settings: Settings, root: Path, roots: Mapping[str, object]) -> None:
        self.probes: ProbeSet | None = None  # of the measurement, which know what memory is ours
        self.reader = LevelReader()
        self.buffers: tuple[FillingBuffer, ...] = ()
        self._settings, self._roots = settings, roots
        self._traced: dict[str, Place] = {}
        self._wording = changes.Wording(
            root, settings.allow, settings.max_bounded_mb * MB, self._traced
        )
        self._began, self._spent = time.monotonic(), 0.0
        self._collector_is_on = True
        self._in_vain = 0.0  # the last unexplained gain that turned out not to be garbage
        self._tracing = contextlib.ExitStack()

    def levels(self) -> Levels:
        levels = self.reader.read()
        return levels._replace(
            host=levels.host - (self.probes.our_live_bytes if self.probes else 0)
        )

    def audit(
        self, side: str, level: int, step: int, trainings: int, earlier: Audit | None
    ) -> tuple[Audit, Change | None] | None:
        """Returns an audit and the change since `earlier`, or None without time or room."""
        diagnosis = self._diagnosis(side)
        if not diagnosis or allocation_hooks.are_in_place():
            return None
        if limits.host_room().free < _WALK_BYTES:
            return None
        self._collector_is_on = collector_on()  # It is off during the walk.
        with self._at_our_cost(), suppressed(OutOfBudget), objects.undisturbed():
            audit = Audit(side, entries.take(diagnosis), level, step, trainings)
            change = self._change(earlier, audit, diagnosis.leak.device) if earlier else None
            debug.log(f"step {step}: an inventory of {side} memory shows {change}")
            return audit, change
        return None

    def heavy_containers(self) -> tuple[HolderGain, ...]:
        """Returns the heaviest containers on the host, as if they had been empty before."""
        if diagnosis := self._diagnosis("host"):
            with suppressed(OutOfBudget), objects.undisturbed():
                inventory = entries.take(diagnosis)
                return changes.Comparison(inventory.emptied(), inventory, self._wording).holders()
        return ()

    def trace(self, audit: Audit, least_bytes: float, on_gain: Callable[[], None]) -> None:
        """Looks for the lines that lengthen the heavy containers, until `stop_tracing`."""
        suspects = changes.containers_of(audit.inventory, least_bytes)[:_MOST_TRACED_HOLDERS]
        lengths, lines, gains = _lengths(suspects), 0, 0

        def after_line(place: Place | None, frame: FrameType, returned: object) -> None:
            nonlocal lengths, lines, gains
            before, lengths = lengths, _lengths(suspects)
            longer = [name for name, length in lengths.items() if length > before.get(name, length)]
            if place:
                self._traced.update(dict.fromkeys(longer, place))
            lines, gains = lines + 1, gains + bool(longer)
            if longer:
                on_gain()
            if lines > _MOST_TRACED_LINES or gains >= _MOST_GAINS_IN_A_TRACE:
                self.stop_tracing()

        self.stop_tracing()
        if suspects and self._seconds_left() > 0:
            self._tracing.enter_context(tracer.lines(after_line))

    def stop_tracing(self) -> None:
        with suppressed(Exception):  # A line is only missed then.
            self._tracing.close()

    def close(self) -> None:
        self.stop_tracing()
        self._roots, self.probes = {}, None

    def _diagnosis(self, side: str) -> Diagnosis | None:
        """Returns the device, the roots and the time for a walk, or None if there is no time."""
        if (seconds := self._seconds_left()) <= 0:
            return None
        signal = s.LIVE if side == "host" else s.LIVE.on(self.reader.busiest_gpu)
        diagnosis = Diagnosis(Leak(signal, 1.0), SearchBudget(seconds), self._roots, False)
        diagnosis.budget.start_clock()
        return diagnosis

    def _seconds_left(self) -> float:
        allowed = self._settings.diagnose_seconds
        return allowed and allowed + _TIME_SHARE * (time.monotonic() - self._began) - self._spent

    @contextlib.contextmanager
    def _at_our_cost(self) -> Iterator[None]:
        began = time.monotonic()
        with self.probes.our_work() if self.probes else contextlib.nullcontext():
            yield
        self.reader.read()
        self.reader.take_peaks()
        self._spent += time.monotonic() - began

    def _change(self, earlier: Audit, audit: Audit, device: str) -> Change:
        comparison = changes.Comparison(earlier.inventory, audit.inventory, self._wording)
        gain, holders = audit.level - earlier.level, comparison.holders()
        replaced = comparison.replaced_bytes(audit.trainings != earlier.trainings)
        self.buffers = comparison.filling_buffers() or self.buffers
        unexplained = gain - replaced - sum(holder.bytes for holder in holders)
        garbage = self._gain_of_garbage(earlier, audit, unexplained, device)
        in_all = (
            audit.garbage.bytes if audit.garbage and audit.garbage is not earlier.garbage else 0
        )
        steps = earlier.step, audit.step
        reachable = audit.inventory.bytes - earlier.inventory.bytes
        return Change(audit.side, steps, gain, garbage, replaced, holders, in_all, reachable)

    def _gain_of_garbage(
        self, earlier: Audit, audit: Audit, unexplained: float, device: str
    ) -> float:
        """Returns 0 for garbage that nothing will collect before it exceeds `max_bounded_mb`."""
        least = LEAST_GAIN_BYTES / 2 if unexplained < 0 else _LARGER_THAN_IN_VAIN * self._in_vain
        if not self._collector_is_on or abs(unexplained) < max(least, LEAST_GAIN_BYTES / 2):
            audit.garbage = earlier.garbage
            return 0
        garbage = audit.garbage = unreachable.weigh(device)
        if garbage.bytes < _GARBAGE_SHARE * unexplained:
            self._in_vain = unexplained
        # The folds of a job are few, but steps go on until the collector comes.
        most = garbage.bytes
        is_one_training = audit.trainings == earlier.trainings
        if is_one_training and earlier.garbage and garbage.share > earlier.garbage.share:
            gain = garbage.bytes - earlier.garbage.bytes
            per_share = gain / (garbage.share - earlier.garbage.share)
            most = max(most, per_share * _FULL_COLLECTION_SHARE)
        if most > self._settings.max_bounded_mb * MB:
            return 0
        if earlier.garbage:
            return garbage.bytes - earlier.garbage.bytes
        return min(garbage.bytes, max(unexplained, 0))


def _lengths(containers: Sequence[Entry]) -> dict[str, int]:
    values = {entry.name: entry.holder.find() for entry in containers}
    return {name: objects.length(one) for name, one in values.items() if objects.is_container(one)}
