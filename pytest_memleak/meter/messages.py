"""What a failing rank says."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .. import text
from ..probes.objects import python_objects
from ..result import RankResult
from ..settings import MB, Settings
from ..trend.judge import Ending, reaches_new_high
from ..trend.plan import Plan
from ..trend.sawtooth import Sawtooth
from ..trend.trace import HANDLES
from ..trend.verdict import Trends
from .meter import Meter

_PARTS = {
    "heap": "the heap (tensors, graphs, native allocations)",
    "tensors": "tensors",
    "objects": "small Python objects",
    "shared": "shared memory",
    "ram_files": "files that live in RAM (/dev/shm, memfd, System V)",
    "pinned": "pinned memory",
    "children": "child processes",
}
_HANDLES = {"descriptors": "open descriptors", "threads": "threads", "processes": "child processes"}


def subject(signal: str) -> str:
    if signal in HANDLES:
        return f"The number of {_HANDLES[signal]}"
    return f"CUDA memory ({signal.split()[0]})" if signal.startswith("cuda") else "Host memory"


def budget_of(meter: Meter, signal: str) -> float:
    """In bytes a step."""
    return meter.rules.cuda_budget if signal.startswith("cuda") else meter.rules.host_budget


def leak(
    meter: Meter,
    rank: int,
    trends: Trends,
    signal: str,
    confirmed: bool,
    limit: float,
    steps_left: int | None,
) -> str:
    trend = trends[signal]
    first = min(1, len(trend.x) - 1)  # the first step's one-off allocations are no part of it
    grown = trend.y[-1] - trend.y[first]
    amount = f"{grown:,.0f}" if signal in HANDLES else text.size(grown)
    lines = [
        f"{text.sparkline(trend.x.tolist()[first:], trend.y.tolist()[first:])}  +{amount} in "
        f"{meter.steps:,} steps, with no sign of levelling off"
    ]
    if steps_left is not None:
        bound = f"limit of {limit:,}" if signal in HANDLES else f"{text.size(limit)} limit"
        lines.append(
            f"At this rate the {bound} is reached after about {text.about(steps_left)} steps."
        )
    lines += _where(meter, trends, signal)
    lines += (
        f"It also gains {text.number(trends[name].fit.rate * 1000)} {label} per 1,000 steps."
        for name, label in _HANDLES.items()
        if name != signal and name in trends and trends[name].steady and trends[name].growth >= 4
    )
    if not confirmed:
        lines.append(f"Not confirmed: {_how_to_settle(meter)}")
    return "\n  ".join([_headline(meter, rank, trends, signal), *lines])


def inconclusive(meter: Meter, rank: int, trends: Trends, signal: str) -> str:
    return "\n  ".join(
        [
            f"Inconclusive after {meter.steps:,} steps. " + _headline(meter, rank, trends, signal),
            f"The {signal!r} signal is not shown to be over the budget, nor under it: "
            + _how_to_settle(meter),
        ]
    )


def too_few(measured: int, plan: Plan, rank: int) -> str:
    reason = f"three periods of {plan.period:,}" if plan.period else "a trend"
    return (
        f"Too few steps on rank {rank}: the loop ended after {max(measured, 0):,} measured, and "
        f"{reason} take{'' if plan.period else 's'} {plan.fewest:,}. Nothing was measured. "
        "Let the loop run longer, or set `steps`."
    )


def over_peak(result: RankResult, settings: Settings) -> str | None:
    for side, peak, budget in (
        ("CUDA", result.peak_cuda_mb, settings.max_peak_cuda_mb),
        ("Host", result.peak_host_mb, settings.max_peak_host_mb),
    ):
        if peak is not None and budget is not None and peak > budget:
            lines = [
                f"{side} memory on rank {result.rank} peaks at {text.number(peak)} MB. "
                f"The budget is {text.number(budget)}."
            ]
            if result.breakdown_mb and (side == "CUDA") == (result.peak_cuda_mb is not None):
                lines += [breakdown(result), remedy(result)]
            return "\n  ".join(lines)
    return None


def breakdown(result: RankResult) -> str:
    parts = (f"{name} {text.size(mb * MB)}" for name, mb in result.breakdown_mb.items() if mb)
    return f"Of the peak: {', '.join(parts)}."


def remedy(result: RankResult) -> str:
    parts = result.breakdown_mb
    state = sum(parts.get(name, 0) for name in ("parameters", "gradients", "optimizer state"))
    if state > parts.get("activations and the rest", 0):
        return (
            "The model's own state is the larger part: freeze layers, use a smaller dtype or a "
            "leaner optimizer, or shard it with FSDP."
        )
    return "Try a smaller batch with gradient accumulation, checkpointing, or mixed precision."


def _headline(meter: Meter, rank: int, trends: Trends, signal: str) -> str:
    fit = trends[signal].fit
    scale = 1000 if signal in HANDLES else 1000 / MB
    rate, low, high = (text.number(value * scale) for value in (fit.rate, fit.low, fit.high))
    interval = f" ({low} to {high})" if math.isfinite(fit.margin) else ""
    if signal in HANDLES:
        return f"{subject(signal)} on rank {rank} grows by {rate} per 1,000 steps{interval}."
    place = f"CUDA memory on rank {rank} ({signal.split()[0]})"
    return (
        f"{place if signal.startswith('cuda') else f'Host memory on rank {rank}'} grows {rate} MB "
        f"per 1,000 steps{interval}. The budget is {budget_of(meter, signal) * 1000 / MB:g}."
    )


def _how_to_settle(meter: Meter) -> str:
    if meter.ending is Ending.CLOCK:
        return (
            "max_seconds ran out. Raise it to let the run go on, up to "
            f"{meter.plan.most:,} steps: a cache that fills looks like a leak until it is full."
        )
    if meter.ending is Ending.CAP:
        return "the run was stopped before memory ran out."
    keyword = "max_steps" if meter.plan.adaptive else "steps"
    more = "Run the loop for" if meter.plan.open_ended else f"Set `{keyword}` to"
    return (
        f"the run was too short for this much noise. {more} about {4 * meter.measured:,}, and "
        "set `period` if memory follows a cycle."
    )


def _where(meter: Meter, trends: Trends, signal: str) -> Iterator[str]:
    def rate(name: str) -> float:
        return trends[name].fit.rate if name in trends else 0.0

    def shown(name: str) -> str:
        return text.number(rate(name) * 1000 / MB)

    device = signal.split()[0]
    workers = " and ".join(meter.host.children.growing()[:4]) or "child processes"
    if signal == "live":
        parts = sorted((p for p in _PARTS if rate(p) > rate("live") / 10), key=rate, reverse=True)
        names = _PARTS | {"children": workers}
        if python_objects().mimalloc:
            names["objects"] = "Python objects"
        shares = [f"{names[p]}: {shown(p)}" for p in parts] if len(parts) > 1 else []
        if parts:
            yield f"The growth is in {'; '.join(shares) or names[parts[0]]}."
    elif signal == "children_resident":
        yield f"The growth is in the resident memory of {workers}."
    elif signal == "resident":
        if meter.rules.blind:
            yield "The growth is in resident memory."
        elif is_fragmentation(trends):
            yield (
                f"This is heap fragmentation: live bytes grow only {shown('live')}, but small "
                "kept allocations pin the free space between them."
            )
        else:
            yield (
                f"Live bytes grow only {shown('live')}: the rest is resident memory outside "
                "malloc, from mmap or a library's own allocator."
            )
    elif signal.endswith("reserved"):
        yield (
            f"This is fragmentation: tensors grow only {shown(f'{device} allocated')}, but torch "
            "reserves ever more. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad "
            "inputs to a few shapes."
        )
    elif signal.startswith("cuda"):
        if rate(f"{device} allocated") > rate(signal) / 10:
            yield f"This is a tensor leak: allocated bytes grow {shown(f'{device} allocated')}."
        if rate(f"{device} outside") > rate(signal) / 10:
            yield (
                f"Memory outside torch's allocator grows {shown(f'{device} outside')}: look for an "
                "extension that calls cudaMalloc, or for handles, streams or groups made each step."
            )


def within_epoch(tooth: Sawtooth, signal: str, in_workers: bool, free: float) -> str:
    return (
        f"{subject(signal)} climbs {text.number(tooth.rate * 1000 / MB)} MB per 1,000 steps"
        f"{' in child processes' * in_workers}, and is freed about every {tooth.cycle:,.0f} steps, "
        "so it fails no test. If that is the end of an epoch, a real dataset takes more: the "
        f"longest epoch that fits into the {text.size(free)} free is about "
        f"{text.about(free / tooth.rate)} steps."
    )


def is_fragmentation(trends: Trends) -> bool:
    """Whether growing resident memory is free space inside malloc's heap."""
    if "free_heap" in trends:
        return trends["free_heap"].growth > trends["resident"].growth / 2 or not (
            reaches_new_high(trends["mapped"], 0) or trends["address"].growth <= 0
        )
    return False
