"""Combine the signals of one recording into a decision: go on, or a verdict with its reason."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import signals as s
from ..recording import UNLIMITED, Ending, Recording, Room, Setup
from ..settings import MB, Settings
from ..signals import SignalSpec
from .exemptions import subtracted
from .fit import WINDOW_OPENS, window_start
from .rules import (
    NOISY_SUSPECT_BYTES,
    Judgement,
    judge_ceiling,
    judge_exact,
    judge_handles,
    judge_noisy,
    reaches_new_high,
)
from .schedule import Schedule
from .shape import Sawtooth, Shape

FEWEST_SAMPLES = 3  # for a line with an interval
_COARSE_STEPS = 1024  # the least length where the best signal is coarse
_DRIVER_GRAIN = 1.1 * 2 * 2**20  # the driver hands out 2 MiB at a time; a window must hold more
_KEEPS = 4  # bytes a step, from which something is kept that could pin holes in the heap
_LEAST_TOOTH = 1_000_000  # lower ones would not matter even at a thousand times their length
_LATE_BYTES = 50_000_000  # more than a job's last words take, or the first steps of one that died
_A_QUARTER = 0.25  # of some growth: less does not account for it


class Shapes(dict[SignalSpec, Shape]):
    """The signals of a recording, each with the window that the settings give it.

    What is excused is taken out of them, but not out of `gross`.
    """

    def __init__(self, recording: Recording, settings: Settings, start: float | None = None):
        self.recording, self.settings = recording, settings
        self.schedule = schedule = Schedule.of(settings, recording.setup, recording.extension)
        self.measured = recording.steps - schedule.warmup
        self.x, series = recording.series(schedule.warmup if self.measured >= FEWEST_SAMPLES else 0)
        start = recording.runaway_from if start is None else start
        self.period = schedule.period if start is None else None
        self.start = self._window_start() if start is None else start
        self.gross = {spec: Shape(self.x, y, self.start, self.period) for spec, y in series.items()}
        for device in s.devices(self.gross):
            # A fall outside torch's allocator, true or misread, must not hide a leak of tensors.
            outside = self.gross.get(s.OUTSIDE.on(device))
            if outside and len(self.x) >= FEWEST_SAMPLES and outside.drift.rate < 0:
                self.gross[s.LIVE.on(device)] = self.gross[s.ALLOCATED.on(device)]
        self.update(subtracted(self.gross, recording.exemptions))

    @property
    def family(self) -> str:
        return next((gpu.family for gpu in self.recording.totals.gpus), "cuda")

    @property
    def gross_rates(self) -> s.Sample:
        return {spec: shape.drift.rate for spec, shape in self.gross.items()}

    @property
    def lives(self) -> list[SignalSpec]:
        return [s.LIVE.on(device) for device in (None, *s.devices(self))]

    def budget(self, spec: SignalSpec) -> float:
        """In bytes a step."""
        settings = self.settings
        return (settings.host_budget if spec.device is None else settings.cuda_budget) * MB / 1000

    def rate(self, spec: SignalSpec) -> float:
        return self[spec].drift.rate if spec in self else 0.0

    def room(self, spec: SignalSpec) -> Room:
        totals = self.recording.totals
        limits = {
            s.THREADS: UNLIMITED,
            s.PROCESSES: UNLIMITED,
            s.DESCRIPTORS: totals.descriptor_limit,
        }
        limit = next(
            (gpu.total for gpu in totals.gpus if gpu.number == spec.device), limits.get(spec)
        )
        return (
            totals.host_room if limit is None else Room(int(limit - self.gross[spec].y[-1]), limit)
        )

    def sawtooth(self, spec: SignalSpec) -> Sawtooth | None:
        """Short ones show only at the start of a run, where samples lie closest."""
        period, last = self.schedule.period or 0, self.x[-1]
        for until in sorted({last, last * _A_QUARTER, min(2 * period + 1, last)}, reverse=True):
            if (found := self[spec].sawtooth(_LEAST_TOOTH, until)) and found.rate > self.budget(
                spec
            ):
                return found._replace(cycle=period) if round(period / found.cycle) == 1 else found
        return None

    @property
    def fragmented(self) -> bool:
        """Whether growing resident memory is free space inside malloc's heap."""
        return s.FREE_HEAP in self and (
            self[s.FREE_HEAP].growth > self[s.RESIDENT].growth / 2
            or not (reaches_new_high(self[s.MAPPED], 0) or self[s.ADDRESS].growth <= 0)
        )

    def _window_start(self) -> float:
        if self.schedule.fit_all:
            return float(self.x[0])
        return window_start(self.x, self.schedule.period)


class Decision(NamedTuple):
    judgement: Judgement
    signal: SignalSpec  # the one that decided it
    shapes: Shapes

    @property
    def leaks(self) -> bool:
        return self.judgement in (Judgement.OVER, Judgement.LIKELY)


def decide(recording: Recording, settings: Settings) -> Decision:
    """For a run that could go on, OPEN says that it should."""
    shapes = Shapes(recording, settings)
    ending = recording.ending
    needed = {Ending.NONE: _least(shapes), Ending.CAP: -math.inf}.get(
        ending, shapes.schedule.min_steps_for_verdict
    )
    if shapes.measured < needed or len(shapes.x) < FEWEST_SAMPLES:
        return Decision(Judgement.TOO_FEW, s.LIVE, shapes)
    worst = _worst(shapes, ending)
    if ending is Ending.LENGTH and not worst.leaks:
        worst = late_growth(shapes) or worst
    if recording.passed and not worst.leaks:
        return Decision(Judgement.UNDER, s.LIVE, shapes)
    exempted = recording.exemptions and shapes.measured >= _least(shapes)
    if exempted and _worst(shapes, Ending.NONE).judgement is Judgement.UNDER:
        return Decision(Judgement.UNDER, s.LIVE, shapes)  # only what is excused had kept it going
    if ending is Ending.CLOCK and worst.judgement is Judgement.UNDER:
        return Decision(Judgement.OPEN, s.LIVE, shapes)  # the clock never yields a pass
    return worst


def late_growth(shapes: Shapes) -> Decision | None:
    """Finds a leak that began too late to tilt the fit, and that still went on at the end."""
    for spec in shapes.lives:
        shape, budget = shapes[spec], shapes.budget(spec)
        calm = np.flatnonzero(np.diff(shape.y) <= budget * np.diff(shape.x))
        first = max(calm, default=-1) + 2  # it may have begun anywhere before this sample
        if len(shape.x) - first < FEWEST_SAMPLES:
            continue
        if shape.above_its_high(since := float(shape.x[first])) > _LATE_BYTES:
            late = _worst(Shapes(shapes.recording, shapes.settings, since), Ending.CAP)
            if late.leaks:
                return late
    return None


def runaway_from(
    recording: Recording, settings: Settings, capped: Iterable[SignalSpec], urgent: bool
) -> float | None:
    """Since when a signal at its cap is still growing: over the window, or in the last steps."""
    if recording.steps < FEWEST_SAMPLES:
        return None
    x = Shapes(recording, settings).x
    for start in (window_start(x), float(x[max(len(x) - FEWEST_SAMPLES - 1, 1)])):
        shapes = Shapes(recording, settings, start)
        growing = (shapes[spec] for spec in capped if spec in shapes)
        if any(
            g.steady and g.growth > _A_QUARTER * (g.y[-1] - g.y[1:].min()) for g in growing
        ) and (urgent or _worst(shapes, Ending.CAP).leaks):
            return start
    return None


@functools.cache
def rehearse() -> None:
    """numpy imports modules and fills caches on first use, which must not fall inside a run."""
    x = np.arange(0.0, 512, 8)
    for y, period in ((x * x, None), (x % 100, None), (x // 64, 64)):
        specs = s.HEAP, s.RESIDENT, s.THREADS
        recording = Recording(
            Setup(fresh=False, misses_live_bytes=True), specs, np.array([x, y, y, y]), 504
        )
        for ending in (Ending.NONE, Ending.LENGTH):
            decide(replace(recording, ending=ending), Settings(0, period=period, min_steps=4))


def _least(shapes: Shapes) -> int:
    """A coarse signal needs a longer run to show a leak of the budget's size."""
    needed = _COARSE_STEPS * float(shapes.recording.setup.misses_live_bytes)
    for device in s.devices(shapes):
        if (driver := s.DRIVER.on(device)) in shapes or s.UNCLAIMED.on(device) in shapes:
            needed = max(needed, _DRIVER_GRAIN / max(shapes.budget(driver), 1) / (1 - WINDOW_OPENS))
    chosen = shapes.settings.min_steps is not None
    return max(shapes.schedule.min_steps, 0 if chosen else int(min(needed, _COARSE_STEPS)))


def _worst(shapes: Shapes, ending: Ending) -> Decision:
    """Of equal calls the first wins, so live bytes come first."""
    order = [Judgement.OVER, Judgement.LIKELY, Judgement.OPEN, Judgement.UNDER]
    calls = _calls(shapes, ending)
    spec, call = min(
        calls, key=lambda pair: order.index(pair[1]), default=(s.LIVE, Judgement.UNDER)
    )
    return Decision(call, spec, shapes)


def _calls(shapes: Shapes, ending: Ending) -> Iterator[tuple[SignalSpec, Judgement]]:
    host, *cuda = shapes.lives
    ceilings = [kind.on(live.device) for live in cuda for kind in s.CEILINGS]
    for spec in (*cuda, host, *s.HANDLES, s.RESIDENT, s.CHILDREN_RESIDENT, s.MAPPED, *ceilings):
        if spec not in shapes or (budget := shapes.budget(spec)) == math.inf:
            continue
        if spec in s.HANDLES:
            yield spec, judge_handles(shapes[spec], ending)
        elif spec in ceilings:
            # What lives raises them too, and is judged more exactly by itself.
            above = shapes[spec].y - shapes[s.ALLOCATED.on(spec.device)].drift.rate * shapes.x
            yield spec, judge_ceiling(replace(shapes[spec], y=above), budget, ending)
        elif spec == s.RESIDENT:
            yield spec, _judge_resident(shapes, budget, ending)
        elif spec != s.MAPPED:
            yield spec, (judge_exact if spec.exact else judge_noisy)(shapes[spec], budget, ending)
        # New mappings fail nothing until they are resident, but they are exact where resident
        # memory is noisy, so they keep the run going until that can tell.
        elif ending in (Ending.NONE, Ending.CLOCK) and reaches_new_high(shapes[spec], budget):
            yield spec, Judgement.OPEN


def _judge_resident(shapes: Shapes, budget: float, ending: Ending) -> Judgement:
    resident, blind = shapes[s.RESIDENT], shapes.recording.setup.misses_live_bytes
    call = judge_noisy(resident, budget, ending)
    if call is not Judgement.UNDER:
        return Judgement.UNDER if not blind and _old_memory(shapes, budget, ending) else call
    if blind and ending in (Ending.NONE, Ending.CLOCK):
        # It stands in for the exact signal, so it has to be shown to be under.
        return judge_exact(resident, max(budget, NOISY_SUSPECT_BYTES / resident.span), Ending.NONE)
    return Judgement.UNDER


def _old_memory(shapes: Shapes, budget: float, ending: Ending) -> bool:
    """Whether growing resident memory is only old memory being touched, which has to end."""
    resident, live = shapes[s.RESIDENT], shapes[s.LIVE].drift
    if shapes[s.ADDRESS].growth < _A_QUARTER * resident.growth:
        allocated = shapes[s.HEAP].y[-1] + shapes[s.OBJECTS].y[-1]
        # Fragmentation, too, begins in heap that is already there. More steps tell them apart.
        free = shapes[s.FREE_HEAP].y[-1] if s.FREE_HEAP in shapes else 0
        early = ending is Ending.NONE and resident.y[-1] - resident.y[0] < free
        if not shapes.recording.setup.fresh or (resident.y[-1] < allocated and not early):
            return True  # heap that earlier tests freed, or the first pass over a fixed buffer
    if s.MAPPED not in shapes or reaches_new_high(shapes[s.MAPPED], budget):
        return False
    # With nothing new kept, no hole is pinned: malloc is finding its size for varying requests.
    # Doubt about that prolongs a run, and fails none.
    kept = live.rate if ending is Ending.NONE else live.low
    return kept < _KEEPS and bool(resident.growth <= shapes[s.FREE_HEAP].y.max())
