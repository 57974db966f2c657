"""What a diagnosis is told about a leak, the limits it works under, and what it has found."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .. import text
from ..probes import limits
from ..result import Finding
from ..trend.trace import HANDLES
from ..unpatched import time

if TYPE_CHECKING:
    from ..meter.meter import Meter
    from ..meter.run import Surroundings
    from ..settings import Settings

Place = tuple[str, int]
Search = Generator[None, None, None]

# A finding that accounts for less of the growth than this is not worth reading.
LEAST_SHARE = 0.1
# Findings that account for this much end the search.
EXPLAINS = 0.6
_MOST_BYTES = 10**9
_MOST_HANDLES = 200


class OutOfBudget(Exception):
    """The message names the limit."""


@dataclass
class Case:
    signal: str  # the one that failed
    rate: float  # bytes a step
    seconds: float
    roots: dict[str, object]
    rates: dict[str, float] = field(default_factory=dict)  # of every signal, per step
    grown: float = 0.0  # bytes, over the whole run
    cycle: float | None = None  # steps between stairs, or in an epoch
    stairs: bool = False  # the growth comes once a cycle, not at every step
    even: bool = False  # it was seen to come at every step, so a short look will do
    within_epoch: bool = False  # the test passed: the growth is freed once a cycle
    buffered: bool = False  # something grew like the leak, but is emptied now and then
    steps_left: float = math.inf  # before the leak takes more than a diagnosis may
    fragmented: bool = False
    root: Path | None = None  # files under it are named relative to it
    artifact: Path | None = None  # where a CUDA snapshot goes
    thaw: Callable[[], None] = lambda: None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    deadline: float = math.inf
    steps_taken: int = 0
    step_seconds: float = 0.0
    likelier_fix: str = ""  # put before the fix of a later finding that has no holder
    settled: bool = False  # a finding accounts for it all, though its bytes are unknown

    @classmethod
    def of(
        cls,
        meter: Meter,
        signal: str,
        roots: dict[str, object],
        settings: Settings,
        around: Surroundings,
    ) -> Case:
        from ..meter.messages import is_fragmentation

        trends = meter.trends()
        rates = {name: trends[name].fit.rate for name in trends.series}
        trend = trends["live" if signal in HANDLES else signal]
        rate = max(trend.fit.rate, 1.0)
        steps_left = min(meter.room(signal) / 2, _MOST_BYTES) / rate
        if rates.get("ram_files", 0) > 0:
            steps_left = min(steps_left, limits.shared_room() / 2 / rates["ram_files"])
        for name in HANDLES:
            if name in trends and not trends[name].steady:
                rates[name] = 0.0
            elif rates.get(name, 0) > 0:
                gained = trends[name].y[-1] - trends[name].y[0]
                steps_left = min(steps_left, min(gained / 2, _MOST_HANDLES) / rates[name])
        stem = "".join(c if c.isalnum() else "-" for c in around.name)[-120:]
        return cls(
            signal,
            rate,
            settings.diagnose_seconds,
            roots,
            rates,
            grown=float(trend.y[-1] - trend.y[1]),
            cycle=trends[signal].fit.cycle or meter.plan.period,
            stairs=bool(np.median(np.diff(trend.y) / np.diff(trend.x)) < rate / 2),
            steps_left=float(steps_left),
            step_seconds=(time.monotonic() - meter.began) / meter.steps,
            fragmented=signal.endswith("reserved")
            or (signal == "resident" and is_fragmentation(trends)),
            root=around.root,
            artifact=around.artifacts
            and around.artifacts / f"{stem}-rank{around.link.rank}.pickle",
            thaw=meter.collector.thaw,
        )

    def narrow_to_teeth(self, rate: float, cycle: float, in_children: bool) -> None:
        self.within_epoch, self.stairs, self.artifact = True, False, None
        self.rate, self.cycle, self.grown = rate, cycle, 0.0
        self.rates = {"children" if in_children else "heap": rate}
        self.steps_left = 3 * cycle + 64

    @property
    def device(self) -> str:
        """Where the leaked bytes lie."""
        return self.signal.split()[0] if self.signal.startswith("cuda") else "cpu"

    @property
    def explained(self) -> bool:
        whole = self.settled or self.fragmented or self.signal in HANDLES
        return bool(self.findings) and (
            whole or sum(f.share or 0 for f in self.findings) >= EXPLAINS
        )

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfBudget(f"its time ran out (diagnose_seconds={self.seconds:g})")

    def advance(self, steps: int) -> Search:
        for _ in range(steps):
            self.check_time()
            if self.steps_left < 1:
                raise OutOfBudget("further steps would take too much memory")
            self.steps_left -= 1
            self.steps_taken += 1
            yield

    def affords(self, steps: int) -> bool:
        """Whether these steps would leave most of the time and memory to other searches."""
        return steps * self.step_seconds < self.seconds / 6 and steps < self.steps_left / 3

    def fitting(self, steps: int, times: int) -> int:
        """At most `steps`, but few enough to be taken `times` times over."""
        in_time = (self.deadline - time.monotonic()) / max(self.step_seconds, 1e-9)
        return max(int(min(steps, min(self.steps_left, 0.8 * in_time) / times)), 1)

    def add(
        self,
        kind: str,
        place: Place | None,
        holds: str,
        fix: str,
        *,
        holder: str | None = None,
        rate: float | None = None,
    ) -> None:
        """`rate` is the bytes a step that this finding accounts for."""
        file, line, source = None, None, ""
        if place:
            path, line = Path(place[0]), place[1]
            if self.root and path.is_relative_to(self.root):
                path = path.relative_to(self.root)
            file = path.as_posix()
            source = linecache.getline(*place).strip()[:200]
        share = None if rate is None or self.fragmented else round(min(rate / self.rate, 1.0), 2)
        fix = fix if holder else self.likelier_fix + fix
        holder, holds, fix = holder and text.printable(holder), *map(text.printable, (holds, fix))
        if not any(file and (f.file, f.line) == (file, line) for f in self.findings):
            self.findings.append(Finding(kind, file, line, source, holder, holds, fix, share))
