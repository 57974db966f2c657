"""The state that the searches share: the leak, their budget, and what they have found."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .. import signals as s
from ..lookahead.predictor import Limit
from ..probes import heap
from ..probes.collector import collector_on
from ..support import debug
from ..support.unpatched import time
from ..tracing.ownership import Place
from ..verdict.shape import STRAIGHT, Bend
from .causes import Cause
from .objects import forget_types

FurtherSteps = Generator[None, None, None]  # It yields whenever it wants one more step.

# A rate matches the leak's if it is off by no more than this share. Both are measured, and a
# search has only a few steps in which to measure its own.
RATE_TOLERANCE = 0.3

# A cause may also be one of several. These are shares of the leak's rate.
MIN_SHARE = 0.1  # A smaller cause is not worth reading about.
MIN_COUNTED_SHARE = 0.2  # A counter moves for other reasons too, so it has to show more.
MAX_SHARE = 3  # A weight above this is of something else than the growth, such as old data.
EXPLAINED_SHARE = 0.6  # Once this much is accounted for, the diagnosis ends.

SHORT_GAP = 16  # steps between two looks, for a leak that comes at every step
_LONG_GAP = 240  # and for one that may not
# Two searches that weigh the same growth agree this closely.
_SAME_GROWTH = 0.15


def matches(measured: float, expected: float) -> bool:
    """Returns True if a cause's rate or size is that of the leak, within `RATE_TOLERANCE`."""
    return abs(measured - expected) <= RATE_TOLERANCE * expected


class OutOfBudget(Exception):
    """The diagnosis must take no further step. The message completes "It stopped because"."""


class CannotTell(Exception):
    """A search could not be carried out, so it rules nothing out. The message says why."""


@dataclass(frozen=True)
class Leak:
    """What the recording says about the growth. Rates are per step."""

    signal: s.SignalSpec
    rate: float  # in bytes
    rates: dict[s.SignalSpec, float] = field(default_factory=dict)
    grown: float = 0.0  # bytes, over the whole run
    cycle: float = 0.0  # steps between stairs, or in an epoch
    stairs: bool = False  # it comes once a cycle, not at every step
    fragmented: bool = False
    within_epoch: bool = False  # the test passed, as the memory is freed once a cycle
    family: str = "cuda"
    bend: Bend = STRAIGHT
    is_reserved_ahead: bool = (
        False  # It fills blocks that double, so only resident memory shows it.
    )

    @property
    def device(self) -> str:
        return "cpu" if self.signal.device is None else f"{self.family}:{self.signal.device}"

    @property
    def in_malloc(self) -> bool:
        """Whether most of it shows in this process's malloc or Python's own allocator."""
        in_allocators = self.rate_of(s.HEAP) + self.rate_of(s.OBJECTS)
        return self.is_mostly(in_allocators) and not self.is_reserved_ahead

    @property
    def in_our_heap(self) -> bool:
        """Whether `heap.live_bytes` follows the signal that failed."""
        return self.signal == s.LIVE and self.in_malloc

    def rate_of(self, spec: s.SignalSpec) -> float:
        return self.rates.get(spec, 0.0)

    def is_mostly(self, rate: float) -> bool:
        """Returns True if a part with this rate is more than half of the leak."""
        return rate > self.rate / 2

    def may_include(self, rate: float, min_share: float = MIN_SHARE) -> bool:
        """Returns True if growth at this rate is credible as one of the leak's causes."""
        return min_share * self.rate <= rate <= MAX_SHARE * self.rate


@dataclass
class SearchBudget:
    """The time and the steps that a diagnosis may take. Every step goes through `advance`."""

    seconds: float
    steps_left: float = math.inf  # before the leak takes more memory than a diagnosis may
    step_seconds: float = 0.0
    deadline: float = math.inf
    steps_taken: int = 0

    def start_clock(self) -> None:
        self.deadline = time.monotonic() + self.seconds

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfBudget(f"its time ran out (diagnose_seconds={self.seconds:g})")

    def advance(self, steps: int) -> FurtherSteps:
        """Yields for each of so many steps, or raises OutOfBudget."""
        for _ in range(steps):
            self.check_time()
            if self.steps_left < 1:
                raise OutOfBudget("further steps would take too much memory")
            self.steps_left -= 1
            self.steps_taken += 1
            forget_types()
            yield

    def affords(self, steps: int) -> bool:
        """Returns True if these steps would leave most of the time and memory to other searches."""
        return steps * self.step_seconds < self.seconds / 6 and steps < self.steps_left / 3

    def fitting(self, steps: int, times: int) -> int:
        """Returns `steps`, or as many as can still be taken `times` times over, but at least 1."""
        in_time = 0.8 * self.steps_in(self.seconds_left())
        return max(int(min(steps, min(self.steps_left, in_time) / times)), 1)

    def steps_in(self, seconds: float) -> float:
        return seconds / max(self.step_seconds, 1e-9)


@dataclass(frozen=True)
class Terms:
    """The terms on which growth may be exempted, and what has been exempted already."""

    allow: tuple[str, ...] = ()
    max_bytes: float = 0  # that bounded holders may still take up
    limits: tuple[Limit, ...] = ()  # in the source; their steps count from the run's start
    now: int = 0  # the step at which the diagnosis starts
    steps_in_reach: float = 0  # from then on, which the run could afford to go on for
    step: Callable[[], object] | None = None  # if a forked copy may call it
    exempted: tuple[Cause, ...] = ()  # by an earlier diagnosis, and not to be found again
    overran: frozenset[str] = frozenset()  # holders that grew on past their supposed limit


class Gauge(NamedTuple):
    """A number that rises while a cause takes hold of memory. It shows which call does that."""

    read: Callable[[], float]
    rate: float | None = None  # the bytes by which it should rise in a step, if it counts bytes
    is_coarse: bool = False  # It moves by pages, and not with each argument and result.

    @classmethod
    def of_live_bytes(cls, rate: float) -> Gauge:
        return cls(heap.exact_live_bytes, rate)


@dataclass
class Clues:
    """What searches have learned short of a cause. The conditions of later searches read it."""

    paused: bool = False  # the growth was not there when it was looked for
    buffered: bool = False  # something grew like the leak, but is emptied now and then
    is_even: bool = False  # every short stretch of steps gained at the leak's rate
    long_gaps_tried: set[int] = field(default_factory=set)
    suspects: list[Cause] = field(default_factory=list)  # reported if nothing better is found
    slight_holders: set[str] = field(default_factory=set)  # they grow too little to be reported
    # The lines whose objects survive only because a later line takes them. None if not looked for.
    only_make: set[Place | None] | None = None


@dataclass
class Diagnosis:
    """One attempt to explain one leak.

    `Investigation` makes it from a decision, and `plan.diagnose` passes it to each search in turn.
    A search takes its steps from `budget`, and calls `add` for each cause that it finds. The
    diagnosis is over once the leak is `explained`, a search calls `stop`, or the budget is spent.
    `wording` can put it into words at any moment.
    """

    leak: Leak
    budget: SearchBudget
    roots: Mapping[str, object]  # the objects that the caller gave us, by name
    # If not, it changes neither the job's numbers nor when it collects garbage, and never forks.
    may_experiment: bool = True
    thaw: Callable[[], None] = lambda: None  # undoes our freeze of the collector
    artifact: Path | None = None  # where a CUDA snapshot goes
    terms: Terms = field(default_factory=Terms)
    our_live_bytes: Callable[[], int] = lambda: 0  # what searches and inventories have allocated
    clues: Clues = field(default_factory=Clues)
    causes: list[Cause] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # sentences for the report
    ruled_out: list[str] = field(default_factory=list)  # what was looked for
    stopped: bool = False
    # For each container that was found, by its name: a function that counts its items anew.
    counters: dict[str, Callable[[], int | None]] = field(default_factory=dict)
    gauges: dict[Cause, Gauge] = field(default_factory=dict)

    @property
    def explained(self) -> bool:
        if not self.causes:
            return False
        if self.leak.fragmented or self.leak.signal in s.HANDLES:  # It has no bytes to add up.
            return True
        if any(cause.explains_all for cause in self.causes):
            return True
        return sum(cause.rate or 0 for cause in self.causes) >= EXPLAINED_SHARE * self.leak.rate

    @property
    def has_a_line(self) -> bool:
        return any(cause.place for cause in self.causes)

    @property
    def short_gap(self) -> int:
        """The steps between two looks. Stairs show only in a gap that holds one."""
        return math.ceil(self.leak.cycle) if self.leak.cycle and self.leak.stairs else SHORT_GAP

    @functools.cached_property
    def gap(self) -> int:
        """The steps for a search to follow. It is chosen once, once `evenness` has been checked."""
        gap = self.short_gap
        if not self.clues.is_even and gap < _LONG_GAP and self.budget.affords(4 * _LONG_GAP):
            return gap * math.ceil(_LONG_GAP / gap)
        return gap

    @property
    def garbage_piles_up(self) -> bool:
        """Whether the job has turned the collector off, and we may not run it either."""
        return not (collector_on() or self.may_experiment)

    def add(self, cause: Cause, gauge: Gauge | None = None) -> None:
        """Adds a cause, unless it has been found before. With a gauge, its call is looked for."""
        if self._is_known(cause):
            debug.log(f"diagnosis: the {cause.kind} at {cause.place} is known already")
            return
        self.causes.append(cause)
        if gauge:
            self.gauges[cause] = gauge

    def gauge_if_its_maker_keeps_it(self, place: Place, rate: float) -> Gauge | None:
        """Returns None if a line may have made objects that something else keeps."""
        only_make = self.clues.only_make
        return None if only_make is None or place in only_make else Gauge.of_live_bytes(rate)

    def accept_suspects(self) -> None:
        """Adds the causes for which the evidence is weak, if the leak is still unexplained."""
        suspects, self.clues.suspects = self.clues.suspects, []
        if not self.explained:
            for suspect in suspects:
                self.add(suspect)

    def stop(self, reason: str) -> None:
        """Says that no further search is worth running."""
        debug.log(f"diagnosis: no further search runs, as {reason}")
        self.stopped = True

    def _is_known(self, cause: Cause) -> bool:
        known = (*self.causes, *self.terms.exempted)
        if cause.holder is not None:  # One line may feed several holders.
            return any(other.holder == cause.holder for other in known)
        if cause.place and any(other.place == cause.place for other in known):
            return True
        # A count of bytes also finds the line that makes what an exempted holder keeps.
        return any(
            math.isclose(cause.rate or 0, other.rate, rel_tol=_SAME_GROWTH)
            for other in self.terms.exempted
            if other.holder and other.rate and other.place != cause.place
        )
