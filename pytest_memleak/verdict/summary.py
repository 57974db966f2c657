"""Turn a finished recording into one rank's result."""

import math
from dataclasses import replace

from .. import signals as s
from ..recording import UNLIMITED, Array, Ending
from ..result import RankResult, Signal
from ..settings import MB
from ..signals import SignalSpec
from ..support import text
from . import coverage, exemptions, messages
from .decide import FEWEST_SAMPLES, Decision, Shapes
from .fit import BINS, thin
from .rules import Judgement, bounded_growth
from .shape import Shape

STORED_SAMPLES = 120
_LEVEL_RATE = 150  # bytes a step that the allocators' own caches gain, for a while, in any process


def conclude(decision: Decision) -> RankResult:
    shapes, result = decision.shapes, figures(decision.shapes)
    if decision.judgement is Judgement.TOO_FEW:
        message = messages.too_few(shapes)
        return replace(result, host_mb_per_1k=None, cuda_mb_per_1k=None, message=message)
    if decision.leaks:
        return _leak(decision, result)
    if unmeasured := messages.unmeasured_cuda(shapes):
        return replace(result, message=unmeasured)
    if over := messages.over_peak(result, shapes.settings):
        return replace(result, verdict="over_peak", confirmed=True, message=over)
    if unreadable := messages.unreadable_device(shapes):
        return replace(result, verdict="inconclusive", message=unreadable)
    if decision.judgement is Judgement.OPEN:
        return replace(result, verdict="inconclusive", message=messages.inconclusive(decision))
    if claims := exemptions.unproven(shapes.recording.exemptions, shapes.start):
        shown = tuple(
            exemption for exemption in shapes.recording.exemptions if exemption not in claims
        )
        result = figures(Shapes(replace(shapes.recording, exemptions=shown), shapes.settings))
        return replace(result, verdict="inconclusive", message=messages.unproven(shapes, claims[0]))
    return _pass(shapes, result)


def figures(shapes: Shapes) -> RankResult:
    """Rates, peaks and samples, without a verdict."""
    recording = shapes.recording
    setup, totals, (x, series) = recording.setup, recording.totals, recording.series()
    resident, children = series[s.RESIDENT], series.get(s.CHILDREN_RESIDENT, 0 * x)
    peak_host = setup.start_bytes + float((resident + children).max() - resident[0])
    if totals.peak_resident is not None:
        peak_host = totals.peak_resident + max(float(children.max()), 0)
    peak_cuda = max((gpu.peak for gpu in totals.gpus if gpu.peak), default=None)
    parts: dict[str, float] = dict(totals.parts)
    if parts:
        parts |= {"Python and libraries": setup.start_bytes} if peak_cuda is None else {}
        rest = (peak_host if peak_cuda is None else peak_cuda) - sum(parts.values())
        parts["activations and the rest"] = max(rest, 0)
    stored = sorted(series.keys() - {s.LIVE, s.ADDRESS, s.FREE_HEAP}, key=lambda spec: spec.name)
    signals = {
        spec: _signal(spec, x, series[spec], shapes.gross.get(spec))
        for spec in (s.LIVE, *stored)
        if series[spec].any() or spec == s.LIVE
    }
    judged = {live: live for live in shapes.lives}
    for live in (live for live in judged if shapes.get(live) is not shapes.gross.get(live)):
        left = judged[live] = s.REMAINDER.on(live.device)
        signals[left] = _signal(left, shapes.x, shapes[live].y, shapes[live])
    host, *cuda = (signals.get(spec) or Signal(spec.name) for spec in judged.values())
    worst = max(cuda, key=lambda signal: signal.rate or 0, default=None)
    return RankResult(
        rank=setup.rank,
        steps=recording.steps,
        warmup=int(shapes.start),
        host_mb_per_1k=host.rate,
        cuda_mb_per_1k=worst.rate if worst else None,
        host_signal=host.name,
        cuda_signal=worst.name if worst else None,
        start_host_mb=_mb(setup.start_bytes),
        peak_host_mb=_mb(peak_host),
        peak_cuda_mb=None if peak_cuda is None else _mb(peak_cuda),
        breakdown_mb={name: _mb(count) for name, count in parts.items()},
        notes=(*totals.notes, *exemptions.notes(recording.exemptions, shapes.start)),
        signals=tuple(signals.values()),
    )


def _leak(decision: Decision, result: RankResult) -> RankResult:
    spec, shapes = decision.signal, decision.shapes
    rate, room = shapes.rate(spec), shapes.room(spec)
    remains = spec in shapes.lives and shapes[spec] is not shapes.gross[spec]
    name = (s.REMAINDER.on(spec.device) if remains else spec).name
    if spec.device is not None:
        result = replace(result, cuda_mb_per_1k=_per_1k(spec, rate), cuda_signal=name)
    elif spec not in s.HANDLES:
        result = replace(result, host_mb_per_1k=_per_1k(spec, rate), host_signal=name)
    if spec.device is None and spec not in s.HANDLES:
        totals = shapes.recording.totals
        rate += totals.others_rate + totals.unseen_ranks * rate
    reached = room.limit < UNLIMITED and rate > 0
    steps_left = int(result.steps + max(room.free, 0) / rate) if reached else None
    return replace(
        result,
        verdict="leak",
        confirmed=decision.judgement is Judgement.OVER,
        limit_mb=None if spec in s.HANDLES else _mb(room.limit),
        steps_to_limit=steps_left,
        message=messages.leak(decision, room.limit, steps_left),
    )


def _pass(shapes: Shapes, result: RankResult) -> RankResult:
    """Growth that came to an end is told apart, and the rates are those after it."""
    notes, level_from = list(result.notes), shapes.start
    budgeted = [spec for spec in shapes.lives if shapes.budget(spec) < math.inf]
    for spec in budgeted if not shapes.recording.exemptions else ():
        if (bounded := bounded_growth(shapes[spec], shapes.budget(spec))) and not shapes.sawtooth(
            spec
        ):
            grown, until = bounded
            level_from, after = max(level_from, until), shapes[spec].drift_since(until + 1)
            flat = after.low <= min(_LEVEL_RATE, shapes.budget(spec) / 2)
            notes.append(
                f"{messages.subject(shapes, spec)} grew {text.size(grown)} until step {until:,}, "
                f"then {'levelled off' if flat else f'by {text.rate(after.rate)}'}."
            )
    if level_from > shapes.start and not shapes.period and (shapes.x >= level_from).sum() >= BINS:
        result = figures(Shapes(shapes.recording, shapes.settings, level_from))
    if shapes.recording.ending is Ending.CAP:
        notes.append(f"Stopped after {result.steps:,} steps, before memory or handles ran out.")
    notes.append(coverage.seen(shapes))
    return replace(result, verdict="pass", confirmed=True, notes=tuple(notes))


def _signal(spec: SignalSpec, x: Array, y: Array, shape: Shape | None) -> Signal:
    kept = thin(y, STORED_SAMPLES)
    signal = Signal(spec.name, spec.unit, steps=(*map(int, x[kept]),), values=(*map(int, y[kept]),))
    if (
        not shape
        or len(shape.x) < FEWEST_SAMPLES
        or not math.isfinite((line := shape.drift).margin)
    ):
        return signal
    rate, low, high = (_per_1k(spec, value) for value in (line.rate, line.low, line.high))
    return replace(signal, rate=rate, low=low, high=high, level=float(round(line.level)))


def _per_1k(spec: SignalSpec, rate: float) -> float:
    return round(rate * 1000 / (1 if spec in s.HANDLES else MB), 4) + 0.0


def _mb(count: float) -> float:
    return round(count / MB, 3)
