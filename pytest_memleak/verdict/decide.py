"""Judges one recording. `decide` fits each signal, judges each by its rule, and takes the worst.

While the run can go on, growth is only `Judgement.OPEN`, since it may be a cache that is filling.
It becomes a leak once the recording has an `Ending`. Some functions here therefore judge by an
ending that the run does not have, to ask what would be concluded if it had. `Ending.CAP` asks
whether growth is a leak as it stands, and `Ending.NONE` whether the run could stop with a pass.
"""

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import signals as s
from ..recording import UNLIMITED, Ending, Loop, Recording, Room, Setup
from ..settings import MB, Settings
from ..signals import SignalSpec
from ..support import debug
from . import excuses, touched
from .exemptions import subtracted
from .fit import FEWEST_SAMPLES, PERIODS_IN_WINDOW, WINDOW_OPENS, window_start
from .rules import (
    NOISY_SUSPECT_BYTES,
    Judgement,
    judge_ceiling,
    judge_exact,
    judge_handles,
    judge_noisy,
    reaches_new_high,
    stopped_at,
)
from .schedule import Schedule
from .shape import Sawtooth, Shape

# Resident memory and the GPU driver's count move in large pieces. They take this many steps to show
# a leak of the default budget's size.
_COARSE_STEPS = 1024
# The driver hands out 2 MiB at a time, so a leak shows only in a window that gains more.
_DRIVER_GRAIN = 1.1 * 2 * 2**20
# If the step keeps this many bytes, its small blocks could stop malloc from reusing free space.
_PINNING_RATE = 4
# A run is made longer for this many bytes a step. Healthy steps can gain fewer just as evenly.
_WORTH_FOLLOWING = 150
_EXACT_SHARE = 0.25  # A rate is exact if its margin is under this share of it.
# A sawtooth that is lower than this would not matter even if the epoch were 1,000 times as long.
_LEAST_TOOTH_BYTES = 1_000_000
# A sawtooth with a short cycle shows only in this first share of a run, where samples lie closest.
_DENSE_SHARE = 0.25
# Late growth must exceed what a job allocates as it starts or shuts down.
_LATE_BYTES = 50_000_000
# One growth that is under this share of another does not account for it.
_ACCOUNTS_FOR_SHARE = 0.25
# Resident growth is fragmentation if over this share of it is free heap.
_FRAGMENTED_SHARE = 0.5

_WORST_FIRST = (Judgement.OVER, Judgement.LIKELY, Judgement.OPEN, Judgement.UNDER)
# The endings of a run that has not had all the steps that it could use.
_UNFINISHED = (Ending.NONE, Ending.CLOCK)


class Shapes(dict[SignalSpec, Shape]):
    """The shape of each signal of a recording, over the window that the settings give it.

    Exempted growth is subtracted from these shapes. `gross` has them as they were measured.
    """

    def __init__(self, recording: Recording, settings: Settings, start: float | None = None):
        """Fits from the step `start` on, which by default is where the schedule has it."""
        self.recording, self.settings = recording, settings
        self.schedule = schedule = Schedule.of(settings, recording.setup, recording.extension)
        self.measured = recording.steps - schedule.warmup  # steps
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
        self.is_reserved_ahead = touched.is_reserved_ahead(self.gross)
        if self.is_reserved_ahead:
            self.gross |= touched.by_resident_memory(self.gross, s.HEAP)
        self.update(subtracted(self.gross, recording.exemptions))

    def with_stacks(self) -> "Shapes":
        """Returns the shapes to report a leak by. If threads pile up, their stacks count too."""
        if self.recording.exemptions or not touched.has_growing_stacks(self):
            return self
        shapes, corrected = copy.copy(self), touched.by_resident_memory(self, s.STACKS)
        shapes.gross = self.gross | corrected
        shapes.update(corrected)
        return shapes

    @property
    def family(self) -> str:
        """The kind of accelerator, such as "cuda" or "xpu"."""
        return next((gpu.family for gpu in self.recording.totals.gpus), "cuda")

    @property
    def gross_rates(self) -> s.Sample:
        return {spec: shape.drift.rate for spec, shape in self.gross.items()}

    @property
    def live_signals(self) -> list[SignalSpec]:
        """The signals of live bytes: the host's, and then each device's."""
        return [s.LIVE.on(device) for device in (None, *s.devices(self))]

    @property
    def fragmented(self) -> bool:
        """Whether growing resident memory is free space inside malloc's heap."""
        if s.FREE_HEAP not in self:
            return False
        if self[s.FREE_HEAP].growth > _FRAGMENTED_SHARE * self[s.RESIDENT].growth:
            return True
        # The address space grows, and not outside the allocators, so it grows inside them.
        return self[s.ADDRESS].growth > 0 and not reaches_new_high(self[s.MAPPED], 0)

    @property
    def heap_has_only_jumped(self) -> bool:
        """Whether resident memory has only jumped a few times, inside malloc's heap.

        It does so when a large value is replaced, since the new one is made while the old one
        lives. Later values reuse that space. Live bytes show whether anything was kept.
        """
        if self.recording.setup.misses_live_bytes:
            return False
        return self.fragmented and self[s.RESIDENT].rises_in_a_few_jumps

    def has_exemption(self, spec: SignalSpec) -> bool:
        """Whether some growth was subtracted from this signal."""
        return self.get(spec) is not self.gross.get(spec)

    def budget(self, spec: SignalSpec) -> float:
        """Returns the signal's budget in bytes a step."""
        settings = self.settings
        return (settings.host_budget if spec.device is None else settings.cuda_budget) * MB / 1000

    def rate(self, spec: SignalSpec) -> float:
        """Returns the signal's growth a step, which is zero if it was not read."""
        return self[spec].drift.rate if spec in self else 0.0

    def room(self, spec: SignalSpec) -> Room:
        """Returns the limit that the signal would run into, and how far from that it is."""
        totals = self.recording.totals
        if spec in s.HANDLES:
            limit = totals.descriptor_limit if spec == s.DESCRIPTORS else UNLIMITED
        elif gpu := next((gpu for gpu in totals.gpus if gpu.number == spec.device), None):
            limit = gpu.total
        elif self.settings.host_limit_mb is None:
            return totals.host_room
        else:
            limit = int(min(self.settings.host_limit_mb * MB, UNLIMITED))
            return Room(int(limit - self.job_resident), limit)
        return Room(int(limit - self.gross[spec].y[-1]), limit)

    @property
    def job_resident(self) -> float:
        """The resident bytes of the job on this machine, at this rank's last sample."""
        totals, parts = self.recording.totals, (s.RESIDENT, s.CHILDREN_RESIDENT, s.SHARED)
        own = sum(max(float(self.gross[part].y[-1]), 0) for part in parts if part in self.gross)
        ranks = 1 + totals.unseen_ranks if totals.job_resident else self.recording.setup.local_ranks
        return max(totals.job_resident or 0, own) * ranks + totals.libraries

    def sawtooth(self, spec: SignalSpec) -> Sawtooth | None:
        """Looks for memory that climbs faster than the budget and is freed again, in cycles."""
        period, last = self.schedule.period or 0, self.x[-1]
        ends = {last, last * _DENSE_SHARE, min(PERIODS_IN_WINDOW * period + 1, last)}
        for until in sorted(ends, reverse=True):
            found = self[spec].sawtooth(_LEAST_TOOTH_BYTES, until)
            if found and found.rate > self.budget(spec):
                is_the_period = round(period / found.cycle) == 1
                return found._replace(cycle=period) if is_the_period else found
        return None

    def _window_start(self) -> float:
        if self.schedule.fit_all:
            return float(self.x[0])
        return window_start(self.x, self.schedule.period)


class Decision(NamedTuple):
    """The judgement on one rank, with the signal that decided it and the fits behind it."""

    judgement: Judgement
    signal: SignalSpec
    shapes: Shapes

    @property
    def leaks(self) -> bool:
        return self.judgement in (Judgement.OVER, Judgement.LIKELY)


def decide(recording: Recording, settings: Settings) -> Decision:
    """Judges a recording. For a run that could go on, `Judgement.OPEN` says that it should."""
    decision, reason = _decide(Shapes(recording, settings))
    if debug.is_on():
        debug.log(_described(decision, reason))
    return decision


def may_start_to_fragment(shapes: Shapes) -> bool:
    """Whether malloc keeps a little at every step. Such blocks can pin large holes much later."""
    if s.FREE_HEAP not in shapes or shapes.budget(s.LIVE) == math.inf:
        return False
    heap = shapes[s.HEAP].drift
    return heap.low >= _WORTH_FOLLOWING and heap.margin < _EXACT_SHARE * heap.rate


def late_growth(shapes: Shapes) -> Decision | None:
    """Finds a leak that began too late to tilt the fit, and that still went on at the end."""
    for spec in shapes.live_signals:
        shape, budget = shapes[spec], shapes.budget(spec)
        calm = np.flatnonzero(np.diff(shape.y) <= budget * np.diff(shape.x))
        # The growth began somewhere in the move after the last calm one, so that is left out too.
        first = max(calm, default=-1) + 2
        if len(shape.x) - first < FEWEST_SAMPLES:
            continue
        since = float(shape.x[first])
        if shape.above_its_high(since) > _LATE_BYTES:
            late = _worst(Shapes(shapes.recording, shapes.settings, since), Ending.CAP)
            if late.leaks:
                return late
    return None


def runaway_from(
    recording: Recording, settings: Settings, capped: Iterable[SignalSpec], urgent: bool
) -> float | None:
    """Returns the step since which a signal at its cap has been growing, or None if none is.

    The whole window is tried first, and then the last few samples. Unless it is `urgent` to stop,
    the growth must also be a leak by the usual rules.
    """
    if recording.steps < FEWEST_SAMPLES:
        return None
    x = Shapes(recording, settings).x
    for start in (window_start(x), float(x[max(len(x) - FEWEST_SAMPLES - 1, 1)])):
        shapes = Shapes(recording, settings, start)
        growing = any(_still_grows(shapes[spec]) for spec in capped if spec in shapes)
        if growing and (urgent or _worst(shapes, Ending.CAP).leaks):
            return start
    return None


@functools.cache
def warm_up_numpy() -> None:
    """Judges made-up recordings, so that numpy's imports and caches do not fall inside a run."""
    x, specs = np.arange(0.0, 512, 8), (s.HEAP, s.RESIDENT, s.THREADS)
    setup = Setup(fresh=False, misses_live_bytes=True)
    parabola, sawtooth, staircase = x * x, x % 100, x // 64
    for y, period in ((parabola, None), (sawtooth, None), (staircase, 64)):
        for ending in (Ending.NONE, Ending.LENGTH):
            recording = Recording(setup, specs, np.array([x, y, y, y]), int(x[-1]), ending=ending)
            _decide(Shapes(recording, Settings(0, period=period, min_steps=4)))


def _decide(shapes: Shapes) -> tuple[Decision, str]:
    """Returns the decision, and its reason for the debug log."""
    recording, ending = shapes.recording, shapes.recording.ending
    if not _has_enough_steps(shapes):
        return Decision(Judgement.TOO_FEW, s.LIVE, shapes), "too few steps"
    worst = _worst(shapes, ending)
    if not worst.leaks:
        if ending is Ending.LENGTH and (late := late_growth(shapes)):
            worst = late
        elif recording.passed:
            return Decision(Judgement.UNDER, s.LIVE, shapes), "it had passed at an earlier look"
    if _passes_but_for_exemptions(shapes):
        return Decision(Judgement.UNDER, s.LIVE, shapes), "only exempted growth kept it going"
    if ending is Ending.CLOCK and worst.judgement is Judgement.UNDER:
        return Decision(Judgement.OPEN, s.LIVE, shapes), "the clock never yields a pass"
    return worst, "the worst signal"


def _described(decision: Decision, reason: str) -> str:
    judgement, signal, shapes = decision
    recording = shapes.recording
    head = (
        f"rank {recording.setup.rank} at step {recording.steps}, ending {recording.ending.value}: "
        f"{judgement.name} by {signal.name} ({reason})"
    )
    if judgement is Judgement.TOO_FEW:
        return head
    fits = (
        f"{spec.name} {shapes.rate(spec):.4g} +- {shapes[spec].drift.margin:.2g} {judged.name}"
        for spec, judged in _judgements(shapes, recording.ending)
    )
    return f"{head}; a step, from step {shapes.start:.0f}: {', '.join(fits)}"


def _has_enough_steps(shapes: Shapes) -> bool:
    ending = shapes.recording.ending
    if len(shapes.x) < FEWEST_SAMPLES:
        return False
    if ending is Ending.CAP:  # it could not have taken more
        return True
    if ending is Ending.NONE:
        return shapes.measured >= _steps_for_a_pass(shapes)
    return shapes.measured >= shapes.schedule.min_steps_for_verdict


def _steps_for_a_pass(shapes: Shapes) -> int:
    """Returns the least length, which is raised for a coarse signal unless the user chose it."""
    if shapes.settings.min_steps is not None:
        return shapes.schedule.min_steps
    needed: float = _COARSE_STEPS if shapes.recording.setup.misses_live_bytes else 0
    for device in () if shapes.settings.simulate else s.devices(shapes):  # Its driver is exact.
        driver = s.DRIVER.on(device)
        if driver in shapes or s.UNCLAIMED.on(device) in shapes:
            window = _DRIVER_GRAIN / max(shapes.budget(driver), 1)
            needed = max(needed, window / (1 - WINDOW_OPENS))
    return max(shapes.schedule.min_steps, int(min(needed, _COARSE_STEPS)))


def _passes_but_for_exemptions(shapes: Shapes) -> bool:
    """Whether the run would have stopped with a pass, had its exemptions been known in time."""
    if not shapes.recording.exemptions or shapes.measured < _steps_for_a_pass(shapes):
        return False
    return _worst(shapes, Ending.NONE).judgement is Judgement.UNDER


def _still_grows(shape: Shape) -> bool:
    """Whether steady growth in the window accounts for what was gained since the first step."""
    return bool(
        shape.steady and shape.growth > _ACCOUNTS_FOR_SHARE * (shape.y[-1] - shape.y[1:].min())
    )


def _worst(shapes: Shapes, ending: Ending) -> Decision:
    spec, judgement = min(
        _judgements(shapes, ending),
        key=lambda pair: _WORST_FIRST.index(pair[1]),
        default=(s.LIVE, Judgement.UNDER),
    )
    return Decision(judgement, spec, shapes)


def _judgements(shapes: Shapes, ending: Ending) -> Iterator[tuple[SignalSpec, Judgement]]:
    """Judges each signal that has a budget. Of equals the first decides, so exact ones lead."""
    host, *devices = shapes.live_signals
    ceilings = [kind.on(live.device) for live in devices for kind in s.CEILINGS]
    for spec in (*devices, host, *s.HANDLES, s.RESIDENT, s.CHILDREN_RESIDENT, s.MAPPED, *ceilings):
        if spec in shapes and shapes.budget(spec) < math.inf:
            judgement = _judge(shapes, spec, ending)
            is_excused = judgement is not Judgement.UNDER and _is_excused(shapes, spec, judgement)
            yield spec, Judgement.UNDER if is_excused else judgement


def _is_excused(shapes: Shapes, spec: SignalSpec, judgement: Judgement) -> bool:
    """Whether a watched loop, which we cannot make longer, shows that its growth is no leak."""
    recording, budget = shapes.recording, shapes.budget(spec)
    if recording.setup.loop is Loop.OURS or spec in s.HANDLES:
        return False
    live = shapes[s.LIVE.on(spec.device)]
    if recording.ending is Ending.LENGTH and stopped_at(live, budget):
        return spec.exact or not shapes[spec].above_its_high(shapes.x[-2]) > NOISY_SUSPECT_BYTES
    side, is_over = spec.side, judgement is not Judgement.OPEN
    log, shape = recording.phases, shapes[spec]
    if spec == s.RESIDENT and shapes.fragmented and excuses.is_freed_by_a_phase(log, shape):
        return True
    has_workers = side == "host" and s.PROCESSES in shapes
    workers = int(shapes[s.PROCESSES].y.max()) if has_workers else 0
    return excuses.applies(log, side, shape, live, budget, is_over, workers)


def _judge(shapes: Shapes, spec: SignalSpec, ending: Ending) -> Judgement:
    shape, budget = shapes[spec], shapes.budget(spec)
    if spec in s.HANDLES:
        return judge_handles(shape, ending)
    if spec.on(None) in s.CEILINGS:
        # Live tensors raise a ceiling too, and they are judged more exactly by themselves.
        above_live = shape.y - shapes[s.ALLOCATED.on(spec.device)].drift.rate * shapes.x
        return judge_ceiling(replace(shape, y=above_live), budget, ending)
    if spec == s.RESIDENT:
        return _judge_resident(shapes, budget, ending)
    if spec == s.MAPPED:
        # New mappings fail nothing until they are resident, but they are exact where resident
        # memory is noisy, so they keep the run going until that can tell.
        worth_waiting = ending in _UNFINISHED and reaches_new_high(shape, budget)
        return Judgement.OPEN if worth_waiting else Judgement.UNDER
    return judge_exact(shape, budget, ending) if spec.exact else judge_noisy(shape, budget, ending)


def _judge_resident(shapes: Shapes, budget: float, ending: Ending) -> Judgement:
    resident = shapes[s.RESIDENT]
    judgement = judge_noisy(resident, budget, ending)
    if not shapes.recording.setup.misses_live_bytes:
        if judgement is not Judgement.UNDER and _resident_growth_must_end(shapes, budget, ending):
            return Judgement.UNDER
    elif judgement is Judgement.UNDER and ending in _UNFINISHED:
        # It stands in for the exact signal, so it has to be shown to be under.
        return judge_exact(resident, max(budget, NOISY_SUSPECT_BYTES / resident.span), Ending.NONE)
    return judgement


def _resident_growth_must_end(shapes: Shapes, budget: float, ending: Ending) -> bool:
    """Whether growing resident memory is of a kind that has to end."""
    if ending is Ending.LENGTH and shapes.heap_has_only_jumped:
        return True
    return _touches_existing_pages(shapes, ending) or _heap_grows_without_live_bytes(
        shapes, budget, ending
    )


def _touches_existing_pages(shapes: Shapes, ending: Ending) -> bool:
    """Whether it is heap that earlier tests freed, or the first pass over a fixed buffer."""
    resident = shapes[s.RESIDENT]
    if shapes[s.ADDRESS].growth >= _ACCOUNTS_FOR_SHARE * resident.growth:
        return False
    if not shapes.recording.setup.fresh:
        return True
    # Fragmentation, too, begins in heap that is already there. More steps tell them apart.
    free = shapes[s.FREE_HEAP].y[-1] if s.FREE_HEAP in shapes else 0
    if ending is Ending.NONE and resident.y[-1] - resident.y[0] < free:
        return False
    return bool(resident.y[-1] < shapes[s.HEAP].y[-1] + shapes[s.OBJECTS].y[-1])


def _heap_grows_without_live_bytes(shapes: Shapes, budget: float, ending: Ending) -> bool:
    """Whether the heap grows only to fit requests of varying size, while the step keeps nothing."""
    if s.MAPPED not in shapes or reaches_new_high(shapes[s.MAPPED], budget):
        return False
    # A small rate that may be noise keeps a run going, but only a certain one can fail it.
    live = shapes[s.LIVE].drift
    kept = live.rate if ending is Ending.NONE else live.low
    return kept < _PINNING_RATE and bool(shapes[s.RESIDENT].growth <= shapes[s.FREE_HEAP].y.max())
