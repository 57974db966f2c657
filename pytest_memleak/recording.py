"""Everything that one rank has measured and found, as a plain value.

A `Recording` can be saved, and judged later by a process that has neither torch nor the job.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .phase_log import PhaseLog, SourceLine
from .result import Finding, PeakPart, StepPeak
from .signals import SignalSpec, with_derived

Array = NDArray[np.float64]
UNLIMITED = 2**60  # stands for a limit that the system does not have
# The two kinds of step that are found without the user's help. Each completes "A step is ...".
BY_OPTIMIZER = "an optimizer step, with all the batches accumulated for it"
BY_MODULE = "an outermost call of a module"
BY_TRANSFORM = "a call of a module by a dataset"  # only until any other module is called
GUESSED_STEPS = (BY_MODULE, BY_TRANSFORM)


class Loop(enum.Enum):
    """Says who ends the loop that takes the steps."""

    OURS = "ours"  # We end it.
    EITHER = "either"  # We end it, unless the user's loop runs out first.
    THEIRS = "theirs"  # The user's code ends it.


class Ending(enum.Enum):
    """Says why the sampling ended."""

    NONE = "none"  # It has not ended.
    LENGTH = "length"  # The run has had all its steps, or its loop has run out.
    CLOCK = "clock"  # `max_seconds` ran out.
    CAP = "cap"  # Going on would have endangered the process.


class Room(NamedTuple):
    """A limit on memory or on handles, and how much of it is still free."""

    free: int
    limit: int


class Gpu(NamedTuple):
    """A device that the rank has used. Sizes are in bytes."""

    number: int
    uuid: str
    total: int
    peak: int | None  # None if nothing sees its memory
    family: str = "cuda"
    unread_because: str = ""  # why the driver does not report this process's memory


class Copying(NamedTuple):
    """What copy-on-write costs in a loader's workers, scaled up from the one that was read."""

    bytes_per_step: float
    copied: int
    bound: int
    workers: int


@dataclass(frozen=True)
class Event:
    """Something that the code will do at a later step, such as an evaluation."""

    file: str
    line: int
    source: str
    first: int  # the step at which it first happens
    period: int | None = None  # in steps, if it recurs
    seconds: float | None = None  # if the clock sets it off; its steps are then estimates
    by_chance: bool = False  # A random number or an uneven sum sets it off.
    perhaps_the_end: bool = False  # The name of its limit suggests that it ends the job.


class RunExtension(NamedTuple):
    """Says how a run is made longer, so that it covers events or runs past a limit."""

    period: int = 0  # The run must cover several periods of this many steps.
    start: int = 0  # The steps up to this one are warm-up.
    restarts: bool = False  # The run is measured anew from `start`, with `max_steps` to go again.


@dataclass(frozen=True)
class Exemption:
    """Growth that is subtracted before the verdict, because it is allowed or has a bound."""

    holder: str
    rate: float  # bytes a step
    device: int | None = None
    pattern: str | None = None  # the one in `allow` that matches the holder
    handles: dict[str, float] = field(default_factory=dict)  # how many a step, of each kind
    size: float | None = None  # bytes, when it is full
    full_at: int | None = None  # a step
    claim: str | None = None  # the line with a limit that has not been shown to work


@dataclass(frozen=True)
class Setup:
    """What is known before the first step."""

    rank: int = 0
    loop: Loop = Loop.OURS
    epoch: int | None = None  # the length of the data
    fresh: bool = True  # No earlier test has used this process's heap.
    misses_live_bytes: bool = False  # The allocators' statistics miss some live bytes.
    start_bytes: int = 0  # resident, before the test or the job built anything
    local_ranks: int = 1  # ranks on this machine
    sparse: bool = False  # A real job pays for each sample, so it takes fewer.
    world_size: int = 1
    began: float = 0.0  # when the job or the measurement did, in seconds since 1970


@dataclass(frozen=True)
class ModelSizes:
    """The state of a job's models and optimizers, in bytes."""

    parameters: int = 0  # with the buffers
    gradients: int = 0  # once all have been computed
    optimizer_state: int = 0
    buckets: int = 0  # of DDP
    state_to_come: int = 0  # of an optimizer that has not stepped yet
    present_gradients: int = 0
    in_float32: int = 0  # of the parameters
    is_sharded: bool = False
    is_on_the_host: bool = True

    @property
    def total(self) -> int:
        state = self.optimizer_state + self.state_to_come
        return self.parameters + self.gradients + state + self.buckets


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
    model: ModelSizes = field(default_factory=ModelSizes)
    step_seconds: float | None = None  # of a watched job
    pace: float | None = None  # seconds a step, with the sampling
    others_rate: float = 0.0  # resident bytes a step that the job's other processes gain
    job_resident: int | None = None  # of all the job's processes on this machine, if they were read
    job_peak: int | None = None  # the most that they have had together
    family_peak: int = 0  # of the rank with its children, as read from outside
    libraries: int = 0  # the resident bytes of its code
    unseen_ranks: int = 0  # on this machine, but watched by another watcher
    host: str = ""
    used_group: bool = True  # The steps communicated with the other ranks, or did not have to.
    batches: str = ""  # a digest of the first ones from a loader


@dataclass(frozen=True)
class Explanation:
    """What a diagnosis has found, in the words of a report."""

    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()  # what was ruled out or went wrong
    is_current: bool = False  # It explains the growth that goes on now.
    within_epoch: bool = False  # It explains memory that is freed again at each epoch's end.
    bounded_at: float | None = None  # the bytes at which the growth would end, if all of it would


@dataclass(frozen=True)
class FullGpu:
    """Who held a GPU's memory when a request for more failed. Sizes are in bytes."""

    number: int
    name: str
    total: int
    free: int
    allowed: float  # by `set_per_process_memory_fraction`
    allocated: float  # by this process's tensors
    reserved: int  # by its allocator
    own: int | None  # all that this process holds, if the driver tells
    of_other_ranks: int


@dataclass(frozen=True)
class OutOfMemory:
    """What was known at the moment that a step ran out of memory."""

    step: int
    on_cuda: bool
    request: float | None = None  # bytes, if the error states them
    gpu: FullGpu | None = None
    line: SourceLine | None = None  # of the user's, which was running
    is_in_the_optimizer: bool = False
    model: ModelSizes = field(default_factory=ModelSizes)
    holders: tuple[PeakPart, ...] = ()  # of the GPU's blocks, if their stacks were recorded


@dataclass(frozen=True, eq=False)
class Recording:
    """One rank's samples, with all else that `verdict.conclude` needs to make its result."""

    setup: Setup
    specs: tuple[SignalSpec, ...]
    table: Any  # an array: the sampled steps, then a row for each spec, NaN where it was not read
    steps: int  # how many were finished
    ending: Ending = Ending.NONE
    passed: bool = False  # It passed at an earlier look, and went on for other ranks or an event.
    runaway_from: float | None = None  # the step from which growth ran into a cap
    totals: Totals = field(default_factory=Totals)
    looked: bool = False  # The code was searched for later events.
    events: tuple[Event, ...] = ()
    extension: RunExtension = RunExtension()  # noqa: RUF009 - a tuple
    exemptions: tuple[Exemption, ...] = ()
    unused: tuple[str, ...] = ()  # patterns of `allow` that matched none of its holders
    step_is: str = ""  # completes "A step is ..."
    explanation: Explanation = field(default_factory=Explanation)
    was_diagnosed: bool = False  # A diagnosis has run during the steps, with memory of its own.
    step_peak: StepPeak | None = None
    out_of_memory: OutOfMemory | None = None
    phases: PhaseLog = field(default_factory=PhaseLog)  # of a loop that is watched

    def series(self, since: int = 0) -> tuple[Array, dict[SignalSpec, Array]]:
        """Returns the steps from `since` on, and each signal's values, derived ones included."""
        x, *rows = self.table[:, int(np.searchsorted(self.table[0], since)) :]
        series = {}
        for spec, values in zip(self.specs, rows, strict=True):
            missing = np.isnan(values)
            lost = spec.device is not None and missing[-1:].any()  # NVML failed midway
            if not missing.all() and not lost:
                series[spec] = np.nan_to_num(values) if missing.any() else values
        return x, with_derived(series) if series else {}

    def between(self, first: int, last: int) -> "Recording":
        """Returns the steps from `first` to `last`, as if they were a whole loop of the user's."""
        table = self.table[:, (self.table[0] >= first) & (self.table[0] <= last)].copy()
        table[0] -= first
        setup = replace(self.setup, loop=Loop.THEIRS)
        part = Recording(setup, self.specs, table, last - first, Ending.LENGTH, totals=self.totals)
        return replace(part, phases=self.phases.between(first, last))

    def as_if_over(self) -> "Recording":
        """Returns the recording as it would be if its user had just ended the loop."""
        return replace(self, ending=Ending.LENGTH, setup=replace(self.setup, loop=Loop.THEIRS))
