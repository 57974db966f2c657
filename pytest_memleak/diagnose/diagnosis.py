"""What a diagnosis is told about a leak, the limits it works under, and what it has found."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import signals as s
from ..lookahead.predictor import Limit
from ..probes.probe_set import Probes
from ..support.unpatched import time
from ..tracing.ownership import Place
from ..verdict.decide import Decision
from ..verdict.rules import Judgement
from ..verdict.shape import STRAIGHT, Bend, Moves
from .looking import forget_types

Search = Generator[None, None, None]

# Growth that accounts for less of the leak than this is not worth reading about.
LEAST_SHARE = 0.1
# Once this much is accounted for, the search ends.
EXPLAINS = 0.6
_SAME_RATE = 0.15
_MOST_BYTES = 10**9
_MOST_HANDLES = 200
_EPOCHS = 3  # to look for what one epoch keeps, beyond the steps of a first search


class OutOfBudget(Exception):
    """Its argument is the limit: "time" or "memory"."""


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
    within_epoch: bool = False  # the test passed: it is freed once a cycle
    family: str = "cuda"
    bend: Bend = STRAIGHT

    @property
    def device(self) -> str:
        return "cpu" if self.signal.device is None else f"{self.family}:{self.signal.device}"

    @property
    def in_our_heap(self) -> bool:
        ours = self.rate_of(s.HEAP) + self.rate_of(s.OBJECTS)
        return self.signal == s.LIVE and ours > self.rate / 2

    def rate_of(self, spec: s.SignalSpec) -> float:
        return self.rates.get(spec, 0.0)


@dataclass(frozen=True)
class Bound:
    """Where a holder's growth would end."""

    size: float  # bytes
    step: int  # counted from the start of the diagnosis
    limit: str  # as in "`maxlen=100`"
    shown: bool | None = None  # that this frees memory; False if it was shown not to
    rehearsed: bool = False  # it was shown in a copy, which going on to the limit would better


@dataclass(frozen=True)
class Terms:
    """On which growth may be excused."""

    allow: tuple[str, ...] = ()
    most_bytes: float = 0
    limits: tuple[Limit, ...] = ()  # in the source; their steps count from the run's start
    now: int = 0  # the step at which the diagnosis starts
    reachable: float = 0  # steps from then, which the run could afford to go on for
    step: Callable[[], object] | None = None  # if a forked copy may call it


@dataclass(frozen=True)
class Growth:
    """What a search found. `wording` has the sentences for each cause."""

    cause: str
    place: Place | None
    rate: float | None  # the bytes a step that it accounts for, if they are known
    path: str | None = None  # to the holder
    facts: dict[str, Any] = field(default_factory=dict)
    bound: Bound | None = None

    @property
    def source(self) -> str:
        return linecache.getline(*self.place).strip()[:200] if self.place else ""


@dataclass
class Diagnosis:
    leak: Leak
    seconds: float
    roots: Mapping[str, object]
    steps_left: float = math.inf  # before the leak takes more than a diagnosis may
    step_seconds: float = 0.0
    thaw: Callable[[], None] = lambda: None
    artifact: Path | None = None  # where a CUDA snapshot goes
    deadline: float = math.inf
    steps_taken: int = 0
    gentle: bool = False  # it may change neither the job's numbers nor when it collects garbage
    paused: bool = False  # the growth was not there when it was looked for
    buffered: bool = False  # something grew like the leak, but is emptied now and then
    growths: list[Growth] = field(default_factory=list)
    remarks: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    terms: Terms = Terms()
    slight: set[str] = field(default_factory=set)  # holders that grow too little to be reported
    overran: set[str] = field(default_factory=set)  # holders whose limit the run has gone past
    exempted: list[Growth] = field(
        default_factory=list
    )  # by an earlier search, and not found again

    @classmethod
    def of(
        cls, decision: Decision, probes: Probes, roots: Mapping[str, object], step_seconds: float
    ) -> Diagnosis | None:
        """For a leak, or for the teeth of a run that passed."""
        call, spec, shapes = decision
        seconds, thaw = shapes.settings.diagnose_seconds, probes.thaw
        for live in shapes.lives if call is Judgement.UNDER else ():
            if sawtooth := shapes.sawtooth(live):
                swing = np.ptp(shapes[s.CHILDREN].y) if s.CHILDREN in shapes else 0
                outside = live == s.LIVE and swing > sawtooth.rate * sawtooth.cycle / 3
                rates = {s.CHILDREN if outside else s.HEAP: sawtooth.rate}
                leak = Leak(live, sawtooth.rate, rates, cycle=sawtooth.cycle, within_epoch=True)
                return cls(leak, seconds, roots, _EPOCHS * sawtooth.cycle + 64, step_seconds, thaw)
        if not decision.leaks:
            return None
        weighed = s.LIVE if spec in s.HANDLES else spec
        shape, gross = shapes[weighed], shapes.gross[weighed]
        rate, exempted = max(shape.drift.rate, 1.0), gross.drift.rate - shape.drift.rate
        rates = {k: v.drift.rate * (k not in s.HANDLES or v.steady) for k, v in shapes.items()}
        leak = Leak(
            spec,
            rate,
            rates,
            grown=float(shape.y[-1] - shape.y[1]),
            cycle=shapes[spec].drift.cycle or shapes.schedule.period or 0,
            stairs=Moves.of(gross.x, gross.y).pace - exempted < rate / 2,
            fragmented=spec.on(None) in s.CEILINGS or (spec == s.RESIDENT and shapes.fragmented),
            family=shapes.family,
            bend=shapes.gross[s.LIVE.on(spec.device)].bend,
        )
        room = probes.room(s.LIVE, 0)
        if spec.device is not None:
            room = probes.cuda.free_bytes(probes.cuda.devices[spec.device])
        limits = [min(room / 2, _MOST_BYTES) / rate]
        for other in (other for other in (*s.HANDLES, s.RAM_FILES) if leak.rate_of(other) > 0):
            gained = min((shapes[other].y[-1] - shapes[other].y[0]) / 2, _MOST_HANDLES)
            spare = gained if other in s.HANDLES else probes.room(other, 0) / 2
            limits.append(float(spare) / rates[other])
        return cls(leak, seconds, roots, min(limits), step_seconds, thaw)

    @property
    def explained(self) -> bool:
        whole = self.leak.fragmented or self.leak.signal in s.HANDLES
        shares = (g.facts.get("whole") or (g.rate or 0) / self.leak.rate for g in self.growths)
        return bool(self.growths) and (whole or sum(shares) >= EXPLAINS)

    def found(
        self,
        cause: str,
        place: Place | None,
        rate: float | None,
        path: str | None = None,
        bound: Bound | None = None,
        **facts: Any,
    ) -> None:
        """The fact `whole` says that it accounts for everything, though its bytes are unknown."""
        if path is None:
            known = any(place and g.place == place for g in (*self.growths, *self.exempted))
            # A count of bytes also finds the line that makes what an excused holder keeps.
            rates = (g.rate for g in self.exempted if g.path and g.rate and g.place != place)
            known |= any(math.isclose(rate or 0, theirs, rel_tol=_SAME_RATE) for theirs in rates)
        else:  # one line may feed several holders
            known = any(g.path == path for g in (*self.growths, *self.exempted))
        if not known:
            self.growths.append(Growth(cause, place, rate, path, facts, bound))

    def remark(self, about: str, **facts: Any) -> None:
        self.remarks.append((about, facts))

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfBudget("time")

    def advance(self, steps: int) -> Search:
        for _ in range(steps):
            self.check_time()
            if self.steps_left < 1:
                raise OutOfBudget("memory")
            self.steps_left -= 1
            self.steps_taken += 1
            forget_types()
            yield

    def affords(self, steps: int) -> bool:
        """Whether these steps would leave most of the time and memory to other searches."""
        return steps * self.step_seconds < self.seconds / 6 and steps < self.steps_left / 3

    def fitting(self, steps: int, times: int) -> int:
        """At most `steps`, but few enough to be taken `times` times over."""
        in_time = (self.deadline - time.monotonic()) / max(self.step_seconds, 1e-9)
        return max(int(min(steps, min(self.steps_left, 0.8 * in_time) / times)), 1)
