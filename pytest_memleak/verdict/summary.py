"""Turns a decision into one rank's result: its verdict, figures, notes and samples."""

import math
from collections.abc import Iterator
from dataclasses import replace

from .. import signals as s
from ..recording import Array, Ending, Loop, Recording
from ..result import RankResult, Signal
from ..settings import MB
from ..signals import SignalSpec
from ..support import text
from . import coverage, excuses, exemptions, forecast, messages, over_peak
from .decide import Decision, Shapes, decide
from .fit import BINS, FEWEST_SAMPLES, thin
from .rules import Judgement, bounded_growth, stopped_at
from .shape import Shape

# A result keeps at most this many samples of each signal, which is enough for a chart.
STORED_SAMPLES = 120
REST_OF_THE_PEAK = "activations and the rest"  # a key of `RankResult.breakdown_mb`
# These signals only help to judge others, so a result does not keep them.
_NOT_STORED = (s.ADDRESS, s.FREE_HEAP)
_FEW = 4  # samples, which must do for a rate where the run could not be made longer


def rank_result(decision: Decision) -> RankResult:
    """Gives the first verdict that applies. A result is an `error` unless it is given another."""
    shapes, result = decision.shapes, figures(decision.shapes)
    if decision.judgement is Judgement.TOO_FEW:
        message = messages.too_few(shapes)
        return replace(result, host_mb_per_1k=None, cuda_mb_per_1k=None, message=message)
    if decision.leaks:
        return _leak(decision, result)
    if unmeasured := messages.unmeasured_cuda(shapes):
        return replace(result, message=unmeasured)
    if over := over_peak.message(result, shapes):
        return replace(result, verdict="over_peak", confirmed=True, message=over)
    if unreadable := messages.unreadable_device(shapes):
        return replace(result, verdict="inconclusive", message=unreadable)
    if decision.judgement is Judgement.OPEN:
        return replace(result, verdict="inconclusive", message=messages.inconclusive(decision))
    if claims := exemptions.unproven(shapes.recording.exemptions, shapes.start):
        proven = tuple(one for one in shapes.recording.exemptions if one not in claims)
        without = decide(replace(shapes.recording, exemptions=proven), shapes.settings)
        if without.judgement is Judgement.UNDER:  # The run has seen the growth end after all.
            return rank_result(without)
        result = figures(without.shapes)
        return replace(result, verdict="inconclusive", message=messages.unproven(shapes, claims[0]))
    return _pass(shapes, result)


def figures(shapes: Shapes) -> RankResult:
    """Returns the rates, peaks and samples, without a verdict."""
    recording = shapes.recording
    setup, totals, (x, series) = recording.setup, recording.totals, recording.series()
    signals = _signals(shapes, x, series)
    judged = (_reported_as(shapes, live) for live in shapes.live_signals)
    host, *devices = (signals.get(spec) or Signal(spec.name) for spec in judged)
    device = max(devices, key=lambda signal: signal.rate or 0, default=None)
    peak_host = _peak_host(recording, series)
    peak_cuda = max((gpu.peak for gpu in totals.gpus if gpu.peak), default=None)
    return RankResult(
        rank=setup.rank,
        steps=recording.steps,
        warmup=int(shapes.start),
        host_mb_per_1k=host.rate,
        cuda_mb_per_1k=device.rate if device else None,
        host_signal=host.name,
        cuda_signal=device.name if device else None,
        start_host_mb=_mb(setup.start_bytes),
        peak_host_mb=_mb(peak_host),
        peak_cuda_mb=None if peak_cuda is None else _mb(peak_cuda),
        breakdown_mb=_breakdown_mb(recording, peak_host, peak_cuda),
        notes=(*totals.notes, *exemptions.notes(recording.exemptions, shapes.start)),
        signals=tuple(signals.values()),
    )


def _peak_host(recording: Recording, series: dict[SignalSpec, Array]) -> float:
    """Adds the children to the kernel's record or, without one, takes the highest sample."""
    resident = series[s.RESIDENT]
    children = series.get(s.CHILDREN_RESIDENT, 0 * resident)
    if (record := recording.totals.peak_resident) is not None:
        return max(record + max(float(children.max()), 0), recording.totals.family_peak)
    return recording.setup.start_bytes + float((resident + children).max() - resident[0])


def _breakdown_mb(
    recording: Recording, peak_host: float, peak_cuda: float | None
) -> dict[str, float]:
    """Splits the device's peak, or the host's if no device is in use, into its known parts."""
    model = recording.totals.model
    if not model.parameters or model.is_on_the_host != (peak_cuda is None):
        return {}
    parts: dict[str, float] = {"parameters": model.parameters}
    if model.gradients:
        parts["gradients"], parts["optimizer state"] = model.gradients, model.optimizer_state
        parts["DDP buckets"] = model.buckets
    if peak_cuda is None:
        parts["Python and libraries"] = recording.setup.start_bytes
    peak = peak_host if peak_cuda is None else peak_cuda
    parts[REST_OF_THE_PEAK] = max(peak - sum(parts.values()), 0)
    return {name: _mb(count) for name, count in parts.items()}


def _signals(shapes: Shapes, x: Array, series: dict[SignalSpec, Array]) -> dict[SignalSpec, Signal]:
    """Returns the host's live bytes, each other signal that is not all zero, and the remainders."""
    others = sorted(series.keys() - {s.LIVE, *_NOT_STORED}, key=lambda spec: spec.name)
    stored = [s.LIVE, *(spec for spec in others if series[spec].any())]
    signals = {spec: _signal(spec, x, series[spec], shapes.gross.get(spec)) for spec in stored}
    for live in filter(shapes.has_exemption, shapes.live_signals):
        remainder = _reported_as(shapes, live)
        signals[remainder] = _signal(remainder, shapes.x, shapes[live].y, shapes[live])
    return signals


def _reported_as(shapes: Shapes, spec: SignalSpec) -> SignalSpec:
    """Live bytes from which growth was subtracted are reported as the remainder."""
    if spec in shapes.live_signals and shapes.has_exemption(spec):
        return s.REMAINDER.on(spec.device)
    return spec


def _signal(spec: SignalSpec, x: Array, y: Array, shape: Shape | None) -> Signal:
    kept = thin(y, STORED_SAMPLES)
    signal = Signal(spec.name, spec.unit, steps=(*map(int, x[kept]),), values=(*map(int, y[kept]),))
    if not shape or len(shape.x) < FEWEST_SAMPLES or not math.isfinite(shape.drift.margin):
        return signal
    line = shape.drift
    rate, low, high = (_per_1k(spec, value) for value in (line.rate, line.low, line.high))
    return replace(signal, rate=rate, low=low, high=high, level=float(round(line.level)))


def _leak(decision: Decision, result: RankResult) -> RankResult:
    """Reports the rate of the signal that leaks, which need not be live bytes."""
    judgement, spec, shapes = decision = decision._replace(shapes=decision.shapes.with_stacks())
    if s.STACKS in shapes:
        result = figures(shapes)
    rate, name = _per_1k(spec, shapes.rate(spec)), _reported_as(shapes, spec).name
    if spec.device is not None:
        result = replace(result, cuda_mb_per_1k=rate, cuda_signal=name)
    elif spec.is_host_memory:
        result = replace(result, host_mb_per_1k=rate, host_signal=name)
    result = forecast.added(result, shapes, spec)
    message = messages.leak(decision, forecast.sentences(result, shapes, spec))
    return replace(result, verdict="leak", confirmed=judgement is Judgement.OVER, message=message)


def _pass(shapes: Shapes, result: RankResult) -> RankResult:
    """Notes growth that came to an end, and reports the rates after it."""
    notes, level_from, latest = list(result.notes), shapes.start, shapes
    for spec, grown, until in _ended_growth(shapes):
        notes.append(_ended_growth_note(shapes, spec, grown, until))
        level_from = max(level_from, until)
    has_samples = (shapes.x >= level_from).sum() >= (BINS if shapes.schedule.adaptive else _FEW)
    is_periodic = shapes.period and shapes.recording.setup.loop is Loop.OURS
    if level_from > shapes.start and not is_periodic and has_samples:
        result = figures(latest := Shapes(shapes.recording, shapes.settings, level_from))
    if shapes.recording.ending is Ending.CAP:
        notes.append(f"Stopped after {result.steps:,} steps, before memory or handles ran out.")
    result = replace(result, verdict="pass", confirmed=True, notes=tuple(notes))
    result = _with_a_forecast(latest, result, has_its_rate=level_from > shapes.start)
    if result.verdict != "pass":
        return result
    return replace(result, notes=(*result.notes, coverage.pass_note(shapes)))


def _with_a_forecast(shapes: Shapes, result: RankResult, has_its_rate: bool) -> RankResult:
    """Growth within the budget still ends a job that is long enough.

    `has_its_rate`: a note on growth that came to an end has said how it goes on.
    """
    settings, total = shapes.settings, forecast.total_steps(shapes)
    is_excused = any(excuses.notes(shapes.recording.phases))
    if is_excused:
        result = excuses.with_the_kept_rates(result, shapes.recording.phases, settings)
    growing = [spec for spec in shapes.live_signals if forecast.grows(shapes, spec)]
    if is_excused or not growing:
        fits = f"Nothing was shown to grow, so the job's {total:,} steps fit." if total else None
        return replace(result, notes=(*result.notes, fits)) if fits else result
    forecasts = [(forecast.added(result, shapes, spec), spec) for spec in growing]
    result, spec = min(forecasts, key=lambda pair: pair[0].steps_to_limit or math.inf)
    lines = list(forecast.sentences(result, shapes, spec))
    if forecast.cuts_the_job_short(result, shapes):
        head = f"{messages.headline(shapes, spec)} That is within it, but too much for this job."
        return replace(result, verdict="leak", message="\n  ".join([head, *lines]))
    grows = f"{messages.subject(shapes, spec)} grows {text.rate(shapes.gross_rates[spec])}."
    if lines and (total or settings.host_limit_mb or shapes.recording.totals.step_seconds):
        return replace(result, notes=(*result.notes, " ".join([grows, *lines])))
    if not (has_its_rate or shapes.has_exemption(spec)):
        return replace(result, notes=(*result.notes, f"{grows} That is within the budget."))
    return result


def _ended_growth(shapes: Shapes) -> Iterator[tuple[SignalSpec, float, int]]:
    """Yields each signal that grew and then stopped, with its bytes and the step."""
    if shapes.recording.exemptions or any(excuses.notes(shapes.recording.phases)):
        # They have notes of their own.
        return
    for spec in shapes.live_signals:
        budget = shapes.budget(spec)
        bounded = bounded_growth(shapes[spec], budget) if budget < math.inf else None
        if shapes.schedule.open_ended and (until := stopped_at(shapes[spec], budget)):
            bounded = float(shapes[spec].y[-1] - shapes[spec].y[1]), until
        if bounded and not shapes.sawtooth(spec):
            yield spec, *bounded


def _ended_growth_note(shapes: Shapes, spec: SignalSpec, grown: float, until: int) -> str:
    after = shapes[spec].drift_since(until + 1)
    is_flat = after.low <= min(forecast.LEVEL_RATE, shapes.budget(spec) / 2)
    then = "levelled off" if is_flat else f"by {text.rate(after.rate)}"
    subject = messages.subject(shapes, spec)
    return f"{subject} grew {text.size(grown)} until step {until:,}, then {then}."


def _per_1k(spec: SignalSpec, rate: float) -> float:
    """Converts a rate a step to MB, or a count, per 1,000 steps."""
    rounded = round(rate * 1000 / (1 if spec in s.HANDLES else MB), 4)
    return rounded or 0.0  # never a negative zero


def _mb(count: float) -> float:
    return round(count / MB, 3)
