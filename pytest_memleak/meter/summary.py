"""Turn a finished meter into one rank's result."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from .. import text
from ..probes import limits, process
from ..result import RankResult, Signal
from ..settings import MB, Settings
from ..trend.fit import BINS, fit_floor, thin
from ..trend.judge import Call, Ending, bounded_growth
from ..trend.sawtooth import Sawtooth
from ..trend.sawtooth import find as find_sawtooth
from ..trend.trace import HANDLES, cuda_devices
from ..trend.verdict import Trends, Verdict
from . import messages
from .meter import Meter

STORED_SAMPLES = 120
_LEVEL_BYTES = 32_000  # what the allocators' own caches gain in a process that keeps nothing
_INTERNAL = ("address", "free_heap")


def figures(meter: Meter, rank: int, start_bytes: int, parts: dict[str, int]) -> RankResult:
    """Rates, peaks and samples, without a verdict. `parts` are the known pieces of the peak."""
    _, series = meter.trace.series()
    children = series.get("children_resident", np.zeros(1))
    peak_host = process.peak_resident() + max(float(children.max()), 0)
    if not meter.rules.fresh and not meter.peak_was_reset:
        peak_host = start_bytes + float(
            (series["resident"] + children).max() - series["resident"][0]
        )
    peak_cuda = max(meter.cuda.peaks().values(), default=None)
    result = RankResult(
        rank=rank,
        steps=meter.steps,
        start_host_mb=_mb(start_bytes),
        peak_host_mb=_mb(peak_host),
        peak_cuda_mb=None if peak_cuda is None else _mb(peak_cuda),
        breakdown_mb=_breakdown(parts, peak_host, start_bytes, peak_cuda),
        notes=(*meter.host.notes, *meter.cuda.notes),
    )
    return _with_rates(meter, result, meter.trends())


def conclude(meter: Meter, settings: Settings, result: RankResult) -> tuple[RankResult, str | None]:
    """Add the verdict and its message to a rank's figures. Also names the signal that leaks."""
    trends = meter.trends()
    enough = meter.ending is Ending.CAP or meter.measured >= meter.plan.fewest
    if not enough or len(trends.x) < 3:
        message = messages.too_few(meter.measured, meter.plan, result.rank)
        return replace(result, host_mb_per_1k=None, cuda_mb_per_1k=None, message=message), None
    verdict = meter.verdict(trends)
    if verdict.leaks:
        return _leak(meter, result, trends, verdict), verdict.signal
    if unmeasured := _unmeasured_cuda(meter, settings, result):
        return replace(result, message=unmeasured), None
    if settings.max_peak_host_mb is not None and not (meter.rules.fresh or meter.peak_was_reset):
        note = "This system cannot reset its record of the peak, so one inside a step is not seen."
        result = replace(result, notes=(*result.notes, note))
    if over := messages.over_peak(result, settings):
        return replace(result, verdict="over_peak", confirmed=True, message=over), None
    if verdict.call is Call.OPEN:
        message = messages.inconclusive(meter, result.rank, trends, verdict.signal or "live")
        return replace(result, verdict="inconclusive", message=message), None
    return _pass(meter, result, trends), None


def _leak(meter: Meter, result: RankResult, trends: Trends, verdict: Verdict) -> RankResult:
    name = verdict.signal or "live"
    trend = trends[name]
    rate = round(trend.fit.rate * 1000 / MB, 4)
    if name in HANDLES:
        limit = limits.descriptor_limit() if name == "descriptors" else math.inf
        free = limit - trend.y[-1]
    elif name.startswith("cuda"):
        result = replace(result, cuda_mb_per_1k=rate, cuda_signal=name)
        limit = next(d.total for d in meter.cuda.devices.values() if d.name == name.split()[0])
        free = limit - trend.y[-1]
    else:
        result = replace(result, host_mb_per_1k=rate, host_signal=name)
        free, limit = limits.host_room()
    steps_left = None
    if limit < 2**50 and trend.fit.rate > 0:
        steps_left = int(meter.steps + max(free, 0) / trend.fit.rate)
    confirmed = verdict.call is Call.OVER
    return replace(
        result,
        verdict="leak",
        confirmed=confirmed,
        limit_mb=None if name in HANDLES else _mb(limit),
        steps_to_limit=steps_left,
        message=messages.leak(meter, result.rank, trends, name, confirmed, limit, steps_left),
    )


def _unmeasured_cuda(meter: Meter, settings: Settings, result: RankResult) -> str | None:
    for device in meter.cuda.devices.values():
        if not device.counters and not device.driver:
            return (
                f"Nothing was measured on {device.name} of rank {result.rank}: neither torch's "
                "counters nor NVML see its memory. Turn CUDA caching back on, or make NVML work."
            )
    if settings.cuda_limit and result.cuda_signal is None:
        return (
            f"{settings.cuda_limit} is set, but rank {result.rank} used no CUDA device, so "
            "nothing was measured for it. Move the step to `memleak.device`, or drop the keyword."
        )
    return None


def _pass(meter: Meter, result: RankResult, trends: Trends) -> RankResult:
    """Growth that came to an end is told apart, and the rates are those after it."""
    notes, level_from = list(result.notes), trends.start
    for name in _lives(trends):
        trend, budget = trends[name], messages.budget_of(meter, name)
        if (bounded := bounded_growth(trend, budget)) and not _sawtooth(meter, trends, name):
            grown, until = bounded
            level_from = max(level_from, until)
            after = fit_floor(trend.x[trend.x > until], trend.y[trend.x > until])
            since = f"by {text.number(after.rate * 1000 / MB)} MB per 1,000 steps"
            flat = after.rate * (trend.x[-1] - until) < _LEVEL_BYTES or after.low <= 0
            notes.append(
                f"{messages.subject(name)} grew {text.size(grown)} until step {until:,}, then "
                f"{'levelled off' if flat else since}."
            )
    if level_from > trends.start and not trends.period and (trends.x >= level_from).sum() >= BINS:
        result = _with_rates(meter, result, Trends(trends.x, trends.series, level_from, None))
    if meter.ending is Ending.CAP:
        notes.append(f"Stopped after {meter.steps:,} steps, before memory or handles ran out.")
    return replace(result, verdict="pass", confirmed=True, notes=tuple(notes))


def sawtooth(meter: Meter) -> tuple[str, Sawtooth] | None:
    """A signal that climbs faster than its budget between drops."""
    trends = meter.trends()
    teeth = ((name, _sawtooth(meter, trends, name)) for name in _lives(trends))
    return next(((name, tooth) for name, tooth in teeth if tooth), None)


def _sawtooth(meter: Meter, trends: Trends, name: str) -> Sawtooth | None:
    budget = messages.budget_of(meter, name)
    return find_sawtooth(trends.x, trends.series[name], budget, meter.plan.period)


def _lives(trends: Trends) -> list[str]:
    return ["live", *(f"{device} live" for device in cuda_devices(trends.series))]


def _with_rates(meter: Meter, result: RankResult, trends: Trends) -> RankResult:
    x, series = meter.trace.series()
    fitted = len(trends.x) >= 3
    signals = tuple(
        _signal(name, x, values, trends if fitted and name in trends else None)
        for name, values in sorted(series.items(), key=lambda pair: pair[0] != "live")
        if name not in _INTERNAL and (values.any() or name == "live")
    )
    rates = {signal.name: signal.rate for signal in signals}
    cuda_lives = [f"{device} live" for device in cuda_devices(series)]
    cuda_signal = max(cuda_lives, key=lambda name: rates.get(name) or 0, default=None)
    return replace(
        result,
        warmup=int(trends.start),
        host_mb_per_1k=rates["live"],
        cuda_mb_per_1k=rates.get(cuda_signal or ""),
        host_signal="live",
        cuda_signal=cuda_signal,
        signals=signals,
    )


def _signal(name: str, x: np.ndarray, y: np.ndarray, trends: Trends | None) -> Signal:
    kept = thin(y, STORED_SAMPLES)
    unit, scale = ("count", 1000.0) if name in HANDLES else ("bytes", 1000 / MB)
    signal = Signal(name, unit, steps=tuple(map(int, x[kept])), values=tuple(map(int, y[kept])))
    if trends is None or not math.isfinite((fit := trends[name].fit).margin):
        return signal
    rate, low, high = (round(value * scale, 4) + 0.0 for value in (fit.rate, fit.low, fit.high))
    return replace(signal, rate=rate, low=low, high=high, level=float(round(fit.level)))


def _breakdown(
    parts: dict[str, int], peak_host: float, start: int, peak_cuda: int | None
) -> dict[str, float]:
    if not parts:
        return {}
    if peak_cuda is None:
        parts = {**parts, "Python and libraries": start}
    rest = (peak_host if peak_cuda is None else peak_cuda) - sum(parts.values())
    parts = {**parts, "activations and the rest": int(max(rest, 0))}
    return {name: _mb(count) for name, count in parts.items()}


def _mb(count: float) -> float:
    return round(count / MB, 3)
