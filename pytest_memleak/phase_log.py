"""What one rank has seen of its job's phases, as plain values. It is a part of a `Recording`.

A *phase* is a loop of the job, and a *run* is one pass through that loop from its start to its end.
An *inventory* lists the heavy objects that the user's code can reach at one moment.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .result import Finding

TRAIN, EVAL, OTHER = "train", "eval", "other"
# The memory of DataLoader workers is followed like a side, but no inventory can list it.
WORKERS = "workers"
# Live memory moves by less than this for reasons of its own, such as a library's caches.
LEAST_GAIN_BYTES = 1_000_000


class SourceLine(NamedTuple):
    """A line of code, as a report shows it."""

    file: str
    line: int
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Levels(NamedTuple):
    """The bytes that a process has at one moment."""

    host: int = 0  # live
    cuda: int = 0  # allocated by torch, on all devices
    resident: int = 0
    workers: int = 0  # live, and gained by its running DataLoader workers since they started

    def on(self, side: str) -> int:
        return int(getattr(self, side))


@dataclass(frozen=True)
class HolderGain:
    """What one object has gained between two inventories."""

    finding: Finding
    bytes: float
    items: int  # 0 if it is no container
    total: float  # all that it holds now, in bytes
    has_graph: bool = False
    is_limited: bool = False  # Its code keeps it to a length that is within `max_bounded_mb`.
    is_allowed: bool = False


@dataclass(frozen=True)
class Change:
    """How the live bytes of one side have moved between two inventories, and why."""

    side: str
    steps: tuple[int, int]  # of the measurement, at the two inventories
    gain: float
    garbage: float = 0.0  # the part of the gain that the collector will free
    replaced: float = 0.0  # the part that is in variables which were given larger values
    holders: tuple[HolderGain, ...] = ()
    garbage_in_all: float = 0.0  # at the second inventory, if it was weighed then
    reachable: float = 0.0  # the part of the gain that is in any listed object, old or new

    @property
    def kept(self) -> float:
        return self.gain - self.garbage - self.replaced

    @property
    def out_of_reach(self) -> float:
        """The part of the gain that is neither garbage nor in a listed object: a native leak's."""
        return self.gain - self.garbage - self.reachable


@dataclass(frozen=True)
class FillingBuffer:
    """An array that was allocated whole, and becomes resident as it is written to."""

    finding: Finding
    size: int
    resident: int


@dataclass
class Run:
    """One run of a phase."""

    first_step: int  # of the measurement, as is the next
    last_step: int
    entry: Levels
    latest: Levels  # at its last reading
    halfway: Levels  # at a reading between half and three quarters of its steps
    exit: Levels | None = None  # as the next phase began, or as the process ended
    ends_the_job: bool = False
    steps: int = 0  # its own
    steps_read: int = 0  # at its last reading
    halfway_step: int = 1
    changes: dict[str, Change] = field(default_factory=dict)  # the last within it, by side

    def gain(self, side: str) -> int:
        return (self.exit or self.latest).on(side) - self.entry.on(side)

    def left_at(self, later: "Run", side: str) -> int:
        """Returns how much of its gain was still there when a later run began."""
        return min(self.gain(side), max(later.entry.on(side) - self.entry.on(side), 0))

    def is_read_after_its_loop(self, side: str) -> bool:
        """Whether `exit` is a reading from after the loop, and no copy of the last one in it."""
        if self.exit is None:
            return False
        return not self.ends_the_job or self.exit.on(side) > self.latest.on(side)

    def gain_in_the_loop(self, side: str) -> int:
        return self.latest.on(side) - self.entry.on(side)


@dataclass
class PhaseRecord:
    """All runs of one loop. Each fold or trial of a training has its own."""

    kind: str
    line: SourceLine | None  # where it steps its optimizer or calls its model
    loop: int = 0  # a number that the folds of one loop share
    is_nested: bool = False  # Its model is called in a loop within a loop, or at several lines.
    first_step: int = 0  # of the measurement
    steps: int = 0
    runs: int = 0
    kept_before: Levels = Levels()  # noqa: RUF009 - a tuple; by the runs that `recent` has dropped
    peak_host: int = 0
    peak_cuda: int = 0
    spans: list[tuple[float, float]] = field(default_factory=list)  # in seconds since 1970
    recent: list[Run] = field(default_factory=list)  # its last few runs

    def kept(self, side: str) -> int:
        """Returns the bytes that its runs have gained, and that were not freed before the next."""
        return max(self.kept_before.on(side) + sum(self.kept_by_each_run(side)), 0)

    def kept_by_each_run(self, side: str) -> list[int]:
        """Returns what each recent run has kept.

        If the job has ended with the last one, its gain may be results that were freed unseen. It
        is then taken to keep no more for each step than the one before.
        """
        if not self.recent:
            return []
        kept = [run.left_at(later, side) for run, later in itertools.pairwise(self.recent)]
        last, most = self.recent[-1], math.inf
        if kept and last.ends_the_job and not last.is_read_after_its_loop(side):
            most = max(kept[-1], 0) * max(last.steps / max(self.recent[-2].steps, 1), 1)
        return [*kept, round(min(last.gain(side), most))]


@dataclass
class PhaseLog:
    """The phases in the order of their first runs, and what the inventories have shown."""

    phases: list[PhaseRecord] = field(default_factory=list)
    current: int | None = None  # the index of the phase that ran last
    trainings: int = 0  # how many optimizers have taken their turn, as in folds or trials
    changes: list[Change] = field(default_factory=list)  # between the measured steps, oldest first
    is_complete: bool = True  # No inventory was left out for lack of time.
    buffers: tuple[FillingBuffer, ...] = ()
    total_steps: int | None = None  # of the whole job, as far as its loops show

    @property
    def last_phase(self) -> PhaseRecord | None:
        return None if self.current is None else self.phases[self.current]

    def gain_after(self, step: int, side: str) -> int:
        """Returns what the phases beside the training have kept since a step of the measurement."""
        return sum(
            kept
            for phase in self.phases
            for run, kept in zip(phase.recent, phase.kept_by_each_run(side), strict=True)
            if phase.kind != TRAIN and run.first_step >= step
        )

    def between(self, first: int, last: int) -> "PhaseLog":
        """Returns the log of one training, whose changes count their steps from `first`."""
        changes = [
            replace(change, steps=(change.steps[0] - first, change.steps[1] - first))
            for change in self.changes
            if first <= change.steps[0] and change.steps[1] <= last
        ]
        return replace(self, changes=changes, trainings=1)

    def changes_on(self, side: str) -> list[Change]:
        return [change for change in self.changes if change.side == side]
