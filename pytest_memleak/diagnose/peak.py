"""Measures how far a step rises above its start, and which lines and modules take it there."""

import collections
import contextlib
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
from ..tracing import ownership, source, tracer
from ..tracing.ownership import Place
from .naming import HIDDEN, Names


class _Origin(NamedTuple):
    """Where memory was allocated: the user's line, and the innermost module that was running."""

    place: Place | None
    module: str


class _Readings(NamedTuple):
    """How many readings of the peak are taken.

    Where shapes vary, so many readings all lie above another run's by chance less than once in
    1,500 comparisons.
    """

    usually: int
    to_believe_a_rise: int


_OF_STEPS = _Readings(2, 57)
_OF_PERIODS = _Readings(3, 19)  # Each of these is the highest step of a period.
_STANDS_OUT = 5 * MB  # This is half of the least change that is a regression.
_MAX_PARTS, _MIN_PART_BYTES = 12, 100_000
_NOISE_BYTES = 10_000  # A smaller change is not charged to any line.
_SAME_SIZE = 1 / 20  # A block that is freed was one that was allocated, if they are this close.
_MAX_EVENTS = 20_000  # in a step; each one costs a reading
_LAYER_NUMBER = re.compile(r"\.\d+(?=\.)")
_KEY_MARK = "\0"  # stands before a key of a ModuleDict, which may be a value of the run
_KEY = re.compile(_KEY_MARK + r"([^.]*)")


def most_steps(period: int, may_rise: bool) -> int:
    """Returns how many steps `measure` can ask for."""
    steps, periods = (
        readings.to_believe_a_rise if may_rise else readings.usually
        for readings in (_OF_STEPS, _OF_PERIODS)
    )
    return 1 + period + max(steps - 1, periods * period if period > 1 else 0)


def measure(
    reader: PeakReader, roots: Mapping[str, object], suspect_mb: float, period: int
) -> Generator[None, None, StepPeak]:
    """Yields for each step, and takes more of them while each rises by over `suspect_mb`.

    If one step of each `period` stands out, only the highest of a period counts.
    """
    recorder = _RiseRecorder(reader, roots)
    with reader.at_work():
        yield from recorder.steps(1)  # The allocator settles in this one.
        rises = yield from recorder.steps(period, traced=0)
        if max(rises) - min(rises) < _STANDS_OUT:
            period, rises = 1, rises[:1]
        else:  # The rare step has had its first turn, in which it also loaded code.
            rises = [max((yield from recorder.steps(period, traced=rises.index(max(rises)))))]
        usually, to_believe_a_rise = _OF_STEPS if period == 1 else _OF_PERIODS
        while len(rises) < (to_believe_a_rise if min(rises) > suspect_mb * MB else usually):
            rises.append(max((yield from recorder.steps(period))))
    parts = (
        PeakPart(_mb(size), place[0] if place else None, place[1] if place else None, "", module)
        for (place, module), size in recorder.parts.most_common(_MAX_PARTS)
        if size > _MIN_PART_BYTES
    )
    return StepPeak(reader.side, _mb(min(rises)), _mb(max(rises)), tuple(parts))


def with_sources(peak: StepPeak, root: Path) -> StepPeak:
    """Adds each part's line of source. `measure` cannot, as a sealed copy can read no file."""
    names = Names()

    def completed(part: PeakPart) -> PeakPart:
        part = replace(part, module=_KEY.sub(lambda m: names.shown(m[1]) or HIDDEN, part.module))
        if not (part.file and part.line):
            return part
        line = source.line(part.file, part.line)
        return replace(part, file=source.shown_name(part.file, root), source=line)

    return replace(peak, parts=tuple(map(completed, peak.parts)))


class _RiseRecorder:
    """Follows memory through a step, and notes which origins held it when it was highest."""

    def __init__(self, reader: PeakReader, roots: Mapping[str, object]) -> None:
        self.parts = collections.Counter[_Origin]()  # at the peak of the last traced step
        self._reader, self._modules = reader, _ModuleNames(roots)
        self._module = ""  # the one that is running

    def steps(self, count: int, traced: int | None = None) -> Generator[None, None, list[int]]:
        """Yields for each step, and returns their rises. One of them may be traced by line."""
        rises = []
        for step in range(count):
            self._begin_a_step()
            tracing = tracer.lines(self._after_a_line, "forward") if step == traced else None
            with tracing or contextlib.nullcontext():
                yield
            self._charge(_Origin(ownership.user_place(sys._getframe()), ""))
            rises.append(self._rise)
            if tracing:
                self.parts = self._at_the_peak
        return rises

    def _begin_a_step(self) -> None:
        self._reader.before_a_step()
        self._rise, self._events = 0, 0
        self._at_the_peak = collections.Counter[_Origin]()
        self._held: list[tuple[_Origin, int]] = []  # what was added and is not freed yet
        self._start = self._level = self._reader.read()[0]

    def _after_a_line(self, place: Place | None, frame: FrameType, returned: object) -> None:
        self._events += 1
        if self._events < _MAX_EVENTS:
            self._charge(_Origin(place, self._module))
            running = frame.f_back if tracer.is_leaving(frame) else frame
            self._module = self._modules.innermost(running)

    def _charge(self, origin: _Origin) -> None:
        """Charges what has changed since the last reading to `origin`."""
        before, (self._level, highest) = self._level, self._reader.read()
        if highest - self._start > self._rise:
            self._rise, self._at_the_peak = highest - self._start, collections.Counter()
            for holder, size in (*self._held, (origin, highest - before)):
                self._at_the_peak[holder] += size
        if self._level - before > _NOISE_BYTES:
            self._held.append((origin, self._level - before))
        else:
            self._release(before - self._level)

    def _release(self, freed: int) -> None:
        """Takes freed bytes off an entry of that size, or else off the latest entries."""
        while freed > _NOISE_BYTES and self._held:
            sizes = enumerate(size for _, size in self._held)
            if alike := [at for at, size in sizes if abs(size - freed) < _SAME_SIZE * freed]:
                del self._held[alike[-1]]
                return
            origin, size = self._held.pop()
            if size > freed:
                self._held.append((origin, size - freed))
            freed -= size


class _ModuleNames:
    """Names modules by their path in a model. The layers of a stack share one name."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._names: dict[int, str] = {}  # by id
        for name, root in roots.items():
            if is_torch(type(root), "nn.Module"):
                self._learn(root, name)

    def innermost(self, frame: FrameType | None) -> str:
        """Returns the name of the innermost module whose `forward` is running."""
        running: list[Any] = []
        for outer in frames.stack(frame):
            if outer.f_code.co_name == "forward":
                module = frames.variables(outer).get("self")
                if id(module) in self._names and not running:
                    return self._names[id(module)]
                if is_torch(type(module), "nn.Module"):
                    running.append(module)
        for module in reversed(running):
            if id(module) not in self._names:
                self._learn(module, type(module).__name__)
        return self._names[id(running[0])] if running else ""

    def _learn(self, top: Any, name: str) -> None:
        self._names.setdefault(id(top), _LAYER_NUMBER.sub(".*", name))
        mark = _KEY_MARK if is_torch(type(top), "nn.ModuleDict") else ""
        for key, child in top.named_children():
            if id(child) not in self._names:
                self._learn(child, f"{name}.{mark}{key}")


def _mb(count: float) -> float:
    return round(count / MB, 2)
