"""Measures how far a step rises above its start, and which lines and modules take it there."""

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
from ..probes.model_state import ModelState
from ..probes.peak_readers import PeakReader
from ..result import PeakPart, StepPeak
from ..settings import MB
from ..tracing import ownership, source, tracer
from ..tracing.ownership import Place
from .naming import HIDDEN, Names
from .peak_curve import OPTIMIZER, Origin, Reading, curve, holders_at_the_peak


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
_MAX_PARTS, _MIN_PART_BYTES = 32, 100_000
_MAX_EVENTS = 20_000  # in a step; each one costs a reading
_ALSO = ("forward", "backward", "step", "zero_grad")  # the functions of libraries that are read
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
    reader: PeakReader,
    roots: Mapping[str, object],
    model: ModelState,
    suspect_mb: float,
    period: int,
) -> Generator[None, None, StepPeak]:
    """Yields for each step, and takes more of them while each rises by over `suspect_mb`.

    If one step of each `period` stands out, only the highest of a period counts.
    """
    recorder = _RiseRecorder(reader, roots, model)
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
        for (place, module), size in holders_at_the_peak(recorder.traced).most_common(_MAX_PARTS)
        if size > _MIN_PART_BYTES
    )
    low, high = _mb(min(rises)), _mb(max(rises))
    return StepPeak(reader.side, low, high, tuple(parts), curve=curve(recorder.traced))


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
    """Reads memory at the ends of a step, or after each of its lines and modules."""

    def __init__(self, reader: PeakReader, roots: Mapping[str, object], model: ModelState) -> None:
        self.traced: list[Reading] = []  # of the last step that was traced
        self._reader, self._modules, self._model = reader, _ModuleNames(roots), model
        self._readings: list[Reading] = []
        self._module = ""  # the one that is running

    def steps(self, count: int, traced: int | None = None) -> Generator[None, None, list[int]]:
        """Yields for each step, and returns their rises. One of them may be traced by line."""
        rises = []
        for step in range(count):
            self._reader.before_a_step()
            self._readings, self._module = [], ""
            self._read(Origin(None, ""), weighs_gradients=step == traced)
            tracing = tracer.lines(self._after_a_line, _ALSO) if step == traced else None
            with tracing or contextlib.nullcontext():
                yield
            self._read(Origin(ownership.user_place(sys._getframe()), ""), step == traced)
            first, *others = readings = self._with_exact_highs()
            rises.append(max(0, *(one.highest - first.level for one in others)))
            if tracing:
                self.traced = readings
        return rises

    def _after_a_line(self, place: Place | None, frame: FrameType, returned: object) -> None:
        if len(self._readings) < _MAX_EVENTS:
            ended = self._module
            running = frame.f_back if tracer.is_leaving(frame) else frame
            self._read(Origin(place, ended), weighs_gradients=ended in ("", OPTIMIZER))
            self._module = self._modules.innermost(running)

    def _read(self, origin: Origin, weighs_gradients: bool) -> None:
        level, highest = self._reader.read()
        last = self._readings[-1] if self._readings else None
        gradients = last.gradients if last else 0
        has_moved = not last or max(highest, last.level) - min(level, last.level) > _MIN_PART_BYTES
        if weighs_gradients and has_moved:
            gradients = self._model.gradient_bytes()
        self._readings.append(Reading(origin, level, highest, gradients))

    def _with_exact_highs(self) -> list[Reading]:
        highs = self._reader.exact_highs([one.highest for one in self._readings])
        return [one._replace(highest=high) for one, high in zip(self._readings, highs, strict=True)]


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
            if outer.f_code.co_name == "backward" and not running:
                return ""  # An optimizer's closure may have called it.
            if outer.f_code.co_name == "step" and not running:
                if is_torch(type(frames.variables(outer).get("self")), "optim.Optimizer"):
                    return OPTIMIZER
            elif outer.f_code.co_name == "forward":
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
        has_children = next(top.children(), None) is not None
        shared = _LAYER_NUMBER.sub(".*", name + "." * has_children).removesuffix(".")
        self._names.setdefault(id(top), shared)
        mark = _KEY_MARK if is_torch(type(top), "nn.ModuleDict") else ""
        for key, child in top.named_children():
            if id(child) not in self._names:
                self._learn(child, f"{name}.{mark}{key}")


def _mb(count: float) -> float:
    return round(count / MB, 2)
