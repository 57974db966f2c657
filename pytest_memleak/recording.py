"""One rank's measurement as a plain value, to be saved and judged without torch or a process."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .result import Finding
from .signals import SignalSpec, with_derived
from .support import codec

Array = NDArray[np.float64]
UNLIMITED = 2**60
# Two of the things that a step can be.
BY_OPTIMIZER = "an optimizer step, with all the batches accumulated for it"
BY_MODULE = "an outermost call of a module"


class Loop(enum.Enum):
    """Who ends it."""

    OURS = "ours"
    SHARED = "shared"  # we do, unless the user's loop runs out first
    USERS = "users"


class Ending(enum.Enum):
    NONE = "none"  # the run could go on
    LENGTH = "length"  # it has had all its steps
    CLOCK = "clock"
    CAP = "cap"  # going on would endanger the process


class Room(NamedTuple):
    free: int
    limit: int


class Gpu(NamedTuple):
    number: int
    uuid: str
    total: int
    peak: int | None  # None if nothing sees its memory
    family: str = "cuda"
    unread_because: str = ""  # why the driver does not report this process's memory


class Copying(NamedTuple):
    """Copy-on-write in the workers, scaled up from the one that was read."""

    bytes_per_step: float
    copied: int
    bound: int
    workers: int


@dataclass(frozen=True)
class Event:
    """Something that the code will do later."""

    file: str
    line: int
    source: str
    first: int  # step
    period: int | None = None  # if it recurs
    seconds: float | None = None  # if the clock sets it off; its steps are then estimates
    by_chance: bool = False  # so are they if a random number or an uneven sum does
    perhaps_the_end: bool = False  # of the job, going by the name of its limit


class RunExtension(NamedTuple):
    """How a run is laid out to cover events."""

    period: int = 0
    start: int = 0  # the steps up to here are warm-up
    beyond: bool = False  # they do not count against the greatest length


@dataclass(frozen=True)
class Exemption:
    """Growth that is subtracted, as it is allowed or has a bound."""

    holder: str
    rate: float  # bytes a step
    device: int | None = None
    pattern: str | None = None  # of `allow`
    handles: dict[str, float] = field(default_factory=dict)  # how many a step, of each kind
    size: float | None = None  # when it is full
    full_at: int | None = None  # step
    claim: str | None = None  # the line with a limit that has not been shown to work


@dataclass(frozen=True)
class Setup:
    """What is known before the first step."""

    rank: int = 0
    loop: Loop = Loop.OURS
    epoch: int | None = None  # the length of the data
    fresh: bool = True  # no earlier test has used this process's heap
    misses_live_bytes: bool = False  # the allocators' statistics miss some live bytes
    start_bytes: int = 0
    local_ranks: int = 1  # ranks on this machine
    sparse: bool = False  # a real job pays for each sample, so it takes fewer


@dataclass(frozen=True)
class Totals:
    """What is read once, when a verdict is wanted."""

    peak_resident: int | None = None  # the kernel's record, if it is this run's
    host_room: Room = Room(UNLIMITED, UNLIMITED)  # noqa: RUF009 - a tuple
    descriptor_limit: int = UNLIMITED
    gpus: tuple[Gpu, ...] = ()  # those in use, the one that the steps work on first
    visible_gpus: int = 0
    growing_children: tuple[str, ...] = ()
    copying: Copying | None = None
    notes: tuple[str, ...] = ()  # what could not be measured
    parts: dict[str, int] = field(default_factory=dict)  # known pieces of the peak
    step_seconds: float | None = None  # of a watched job
    pace: float | None = None  # seconds a step, with the sampling
    others_rate: float = 0.0  # bytes a step that the other ranks on this machine leak
    unseen_ranks: int = 0  # on this machine, but watched by another watcher
    host: str = ""
    used_group: bool = True
    batches: str = ""  # a digest of the first ones from a loader


@dataclass(frozen=True)
class Explanation:
    """What a diagnosis has found, in the words of a report."""

    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()  # what was ruled out or went wrong
    is_current: bool = False  # it explains the growth that goes on now
    within_epoch: bool = False  # it explains memory that is freed again at each epoch's end


@dataclass(frozen=True, eq=False)
class Recording:
    setup: Setup
    specs: tuple[SignalSpec, ...]
    table: Any  # an array: the sampled steps, then a row for each spec, NaN where it was not read
    steps: int  # finished
    ending: Ending = Ending.NONE
    passed: bool = False  # at an earlier look; it went on for the sake of other ranks
    runaway_from: float | None = None  # the step from which growth ran into a cap
    totals: Totals = field(default_factory=Totals)
    looked: bool = False  # ahead
    events: tuple[Event, ...] = ()
    extension: RunExtension = RunExtension()  # noqa: RUF009 - a tuple
    exemptions: tuple[Exemption, ...] = ()
    unused: tuple[str, ...] = ()  # patterns of `allow` that matched none of its holders

    def series(self, since: int = 0) -> tuple[Array, dict[SignalSpec, Array]]:
        """Steps from `since` on, and each signal that was read, the derived ones included."""
        x, *rows = self.table[:, int(np.searchsorted(self.table[0], since)) :]
        series = {}
        for spec, values in zip(self.specs, rows, strict=True):
            missing = np.isnan(values)
            lost = spec.device is not None and missing[-1:].any()  # NVML failed midway
            if not missing.all() and not lost:
                series[spec] = np.nan_to_num(values) if missing.any() else values
        return x, with_derived(series) if series else {}

    def as_if_over(self) -> "Recording":
        """For a verdict on the steps so far, as on a loop that its user has ended."""
        return replace(self, ending=Ending.LENGTH, setup=replace(self.setup, loop=Loop.USERS))

    def to_json(self) -> Any:
        table = [[None if np.isnan(cell) else int(cell) for cell in row] for row in self.table]
        return codec.encode(vars(self) | {"table": table})

    @staticmethod
    def from_json(data: Any) -> "Recording":
        table = codec.decode(list[list[float | None]], data["table"])
        return codec.decode(Recording, data | {"table": np.array(table, dtype=float)})
