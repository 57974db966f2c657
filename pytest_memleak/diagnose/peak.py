"""Measure how far a step rises above its start, and which lines and modules take it there."""

import collections
import contextlib
import linecache
import re
import sys
from collections.abc import Generator, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ..compat import frames
from ..compat.torch_private import is_torch
from ..probes.peak_readers import PeakReader
from ..result import PeakPart, StepPeak
from ..settings import MB
from ..tracing import ownership, tracer
from ..tracing.ownership import Place
from .naming import HIDDEN, Names
from .wording import file_name

Spot = tuple[Place | None, str]  # and the innermost module


class _Readings(NamedTuple):
    """Where shapes vary, those of one run all exceed another's under once in 1,500 comparisons."""

    fewest: int
    to_believe_a_rise: int


_OF_STEPS = _Readings(2, 57)  # which a passing test waits least for
_OF_PERIODS = _Readings(3, 19)
_STANDS_OUT = 5 * MB  # half of the least change that is a regression
_PARTS = 12
_LAYER = re.compile(r"\.\d+(?=\.)")
_KEY_MARK = "\0"  # before a key of a ModuleDict, which may be a value of the run
_KEY = re.compile(_KEY_MARK + r"([^.]*)")
_MOST_EVENTS = 20_000
_LEAST_BYTES = 100_000


def most_steps(period: int, may_rise: bool) -> int:
    steps, periods = (
        readings.to_believe_a_rise if may_rise else readings.fewest
        for readings in (_OF_STEPS, _OF_PERIODS)
    )
    return 1 + period + max(steps - 1, periods * period * (period > 1))


def measure(
    reader: PeakReader, roots: Mapping[str, object], suspect_mb: float, period: int
) -> Generator[None, None, StepPeak]:
    """It yields for each step, and takes more of them if each rises by over `suspect_mb`.

    If one step of each `period` stands out, only the highest of a period counts.
    """
    ledger, held = _Ledger(reader, roots), collections.Counter[Spot]()

    def steps(count: int, traced: int = -1) -> Generator[None, None, list[int]]:
        nonlocal held
        rises = []
        for step in range(count):
            reader.before_a_step()
            ledger.begin()
            tracing = tracer.lines(ledger.observe, "forward") if step == traced else None
            with tracing or contextlib.nullcontext():
                yield
            ledger.close(None)
            rises.append(ledger.rise)
            held = ledger.at_peak if tracing else held
        return rises

    with reader.at_work():
        yield from steps(1)  # to settle
        rises = yield from steps(period, traced=0)
        if max(rises) - min(rises) < _STANDS_OUT:
            period, rises = 1, rises[:1]
        else:  # the rare step has had its first turn, in which it also loaded code
            rises = [max((yield from steps(period, rises.index(max(rises)))))]
        fewest, convincing = _OF_STEPS if period == 1 else _OF_PERIODS
        while len(rises) < (convincing if min(rises) > suspect_mb * MB else fewest):
            rises.append(max((yield from steps(period))))
    parts = (
        PeakPart(_mb(size), place[0] if place else None, place[1] if place else None, "", module)
        for (place, module), size in held.most_common(_PARTS)
        if size > _LEAST_BYTES
    )
    return StepPeak(reader.side, _mb(min(rises)), _mb(max(rises)), tuple(parts))


class _Ledger:
    """What each stretch of a step has added, less what later ones have freed."""

    def __init__(self, reader: PeakReader, roots: Mapping[str, object]) -> None:
        self._reader = reader
        self._names: dict[int, str] = {}
        self._module = ""
        for name, root in roots.items():
            if is_torch(type(root), "nn.Module"):
                self._learn(root, name)

    def begin(self) -> None:
        self.rise, self._events = 0, 0
        self.at_peak: collections.Counter[Spot] = collections.Counter()
        self._added: list[tuple[Spot, int]] = []
        self._start = self._level = self._reader.read()[0]

    def observe(self, place: Place | None, frame: FrameType, returned: object) -> None:
        self._events += 1
        if self._events < _MOST_EVENTS:
            self.close((place, self._module))
            self._module = self._innermost(frame.f_back if tracer.is_leaving(frame) else frame)

    def close(self, spot: Spot | None) -> None:
        spot = spot or (ownership.user_place(sys._getframe()), "")
        before, (self._level, highest) = self._level, self._reader.read()
        if highest - self._start > self.rise:
            self.rise, self.at_peak = highest - self._start, collections.Counter()
            for earlier, size in (*self._added, (spot, highest - before)):
                self.at_peak[earlier] += size
        if self._level - before > _LEAST_BYTES / 10:
            self._added.append((spot, self._level - before))
        else:
            self._free(before - self._level)

    def _free(self, freed: int) -> None:
        """An entry of that size, or else the latest ones."""
        while freed > _LEAST_BYTES / 10 and self._added:
            alike = [i for i, (_, size) in enumerate(self._added) if abs(size - freed) < freed / 20]
            spot, size = self._added.pop(alike[-1] if alike else -1)
            self._added += [(spot, size - freed)] * (size > freed and not alike)
            freed = 0 if alike else freed - size

    def _innermost(self, frame: FrameType | None) -> str:
        modules: list[Any] = []
        while frame:
            if frame.f_code.co_name == "forward":
                module = frames.variables(frame).get("self")
                if id(module) in self._names and not modules:
                    return self._names[id(module)]
                modules += [module] * is_torch(type(module), "nn.Module")
            frame = frame.f_back
        for module in (module for module in reversed(modules) if id(module) not in self._names):
            self._learn(module, type(module).__name__)
        return self._names[id(modules[0])] if modules else ""

    def _learn(self, top: Any, name: str) -> None:
        """The layers of a stack count as one."""
        self._names.setdefault(id(top), _LAYER.sub(".*", name))
        has_keys = is_torch(type(top), "nn.ModuleDict")
        for key, child in top.named_children():
            if id(child) not in self._names:
                self._learn(child, f"{name}.{_KEY_MARK * has_keys}{key}")


def with_sources(peak: StepPeak, root: Path) -> StepPeak:
    """Apart from the steps, since a sealed copy of the process can read no file."""

    names = Names()

    def completed(part: PeakPart) -> PeakPart:
        module = _KEY.sub(lambda key: names.shown(key[1]) or HIDDEN, part.module)
        part = replace(part, module=module)
        if not (part.file and part.line):
            return part
        source = linecache.getline(part.file, part.line).strip()[:200]
        return replace(part, file=file_name(part.file, root), source=source)

    return replace(peak, parts=tuple(map(completed, peak.parts)))


def _mb(count: float) -> float:
    return round(count / MB, 2)
