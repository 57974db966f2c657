"""What a failing rank says."""

import math
from collections.abc import Iterator

from .. import signals as s
from ..recording import Ending, Exemption, Gpu, Totals
from ..result import RankResult
from ..settings import MB, Settings
from ..signals import SignalSpec
from ..support import text
from .decide import Decision, Shapes
from .rules import HANDLES_PROOF, Judgement

_CALLED = {
    s.HEAP: "the heap (tensors, graphs, native allocations)",
    s.TENSORS: "tensors",
    s.OBJECTS: "small Python objects",
    s.SHARED: "shared memory",
    s.RAM_FILES: "files that live in RAM (/dev/shm, memfd, System V)",
    s.PINNED: "pinned memory",
    s.DESCRIPTORS: "open descriptors",
    s.THREADS: "threads",
    s.PROCESSES: "child processes",
}


def subject(shapes: Shapes, spec: SignalSpec, where: str = "") -> str:
    if spec in s.HANDLES:
        return f"The number of {_CALLED[spec]}{where}"
    if spec.device is None:
        return f"Host memory{where}"
    return f"{shapes.family.upper()} memory{where} ({shapes.family}:{spec.device})"


def leak(decision: Decision, limit: int, steps_left: int | None) -> str:
    call, spec, shapes = decision
    x, y = shapes[spec].x[1:], shapes[spec].y[1:]  # the first step's allocations are no part of it
    amount = "{:,.0f}".format if spec in s.HANDLES else text.size
    lines = [
        _headline(decision),
        f"{text.sparkline(x.tolist(), y.tolist())}  +{amount(y[-1] - y[0])} in "
        f"{shapes.recording.steps - int(shapes.x[0]):,} steps, with no sign of levelling off",
    ]
    if steps_left is not None:
        bound = f"limit of {limit:,}" if spec in s.HANDLES else f"{text.size(limit)} limit"
        lines.append(
            f"At this rate the {bound} is reached after about {text.about(steps_left)} steps."
        )
        if spec.device is None and spec not in s.HANDLES:
            lines += _other_ranks(shapes.recording.totals)
        if pace := shapes.recording.totals.step_seconds:
            left = text.duration((steps_left - shapes.recording.steps) * pace)
            lines.append(f"At this pace that is in about {left}.")
    lines += _where(shapes, spec)
    lines += (
        f"It also gains {text.number(shapes.rate(other) * 1000)} {_CALLED[other]} per 1,000 steps."
        for other in s.HANDLES
        if other != spec and other in shapes
        if shapes[other].steady and shapes[other].growth >= HANDLES_PROOF / 2
    )
    lines += [f"Not confirmed: {_how_to_settle(shapes)}"] * (call is not Judgement.OVER)
    if shapes.recording.ending is Ending.CLOCK:
        lines.append(_how_to_wait_less(shapes))
    return "\n  ".join(lines)


def _other_ranks(totals: Totals) -> Iterator[str]:
    if totals.others_rate:
        yield f"That counts the {text.rate(totals.others_rate)} of the other ranks on this machine."
    if totals.unseen_ranks:
        others = text.plural(totals.unseen_ranks, "other rank")
        yield f"That assumes the same rate for the {others} on this machine."


def inconclusive(decision: Decision) -> str:
    return (
        f"Inconclusive after {decision.shapes.recording.steps:,} steps. {_headline(decision)}\n  "
        f"The {decision.signal.name!r} signal is not shown to be over the budget, nor under it: "
        + _how_to_settle(decision.shapes)
    )


def unproven(shapes: Shapes, exemption: Exemption) -> str:
    recording, settings, full_at = shapes.recording, shapes.settings, exemption.full_at or 0
    steps, seconds = 2 * full_at, math.ceil(1.5 * full_at * (recording.totals.pace or 0))
    if shapes.schedule.open_ended:
        remedy = f"Let the loop run for {3 * full_at:,} steps"
    else:
        wanted = [f"`steps={3 * full_at}`"] * bool(settings.steps)
        wanted += [f"`max_steps={steps}`"] * ((settings.max_steps or steps) < steps)
        wanted += [f"`max_seconds={seconds}`"] * (
            shapes.schedule.adaptive and seconds > settings.max_seconds
        )
        remedy = (
            f"Set {' and '.join(wanted)}" if wanted else f"Let the loop run for {steps:,} steps"
        )
    return text.printable(
        f"Inconclusive after {recording.steps:,} steps. On rank {recording.setup.rank}, "
        f"`{exemption.holder}` grows {text.rate(exemption.rate)}. {exemption.claim} may end that at about "
        f"step {text.about(full_at)}, with {text.size(exemption.size or 0)}, but the run could not "
        f"get there to show it. {remedy}, or make the limit smaller in the test."
    )


def too_few(shapes: Shapes) -> str:
    schedule = shapes.schedule
    reason = f"three periods of {schedule.period:,} take" if schedule.period else "a trend takes"
    return (
        f"Too few steps on rank {shapes.recording.setup.rank}: the loop ended after "
        f"{max(shapes.measured, 0):,} measured, and {reason} {schedule.min_steps_for_verdict:,}. Nothing was "
        "measured. Let the loop run longer, or set `steps`."
    )


def unmeasured_cuda(shapes: Shapes) -> str | None:
    rank, keyword = shapes.recording.setup.rank, shapes.settings.cuda_limit
    unread = [gpu for gpu in shapes.recording.totals.gpus if gpu.peak is None]
    if keyword and unread:
        return f"{keyword} is set, but {_not_read(unread[0], rank)}"
    if keyword and not s.devices(shapes):
        return (
            f"{keyword} is set, but rank {rank} used no CUDA device, so nothing was measured "
            "for it. Move the model and its batches to a GPU, or drop the keyword."
        )
    return None


def unreadable_device(shapes: Shapes) -> str | None:
    unread = [gpu for gpu in shapes.recording.totals.gpus if gpu.peak is None]
    if not unread or "device-not-measured" in shapes.settings.ignore:
        return None
    return (
        f"Inconclusive: {_not_read(unread[0], shapes.recording.setup.rank)} To judge the host's "
        "memory alone, set ignore=['device-not-measured']."
    )


def _not_read(gpu: Gpu, rank: int) -> str:
    said = f"the memory of {gpu.family}:{gpu.number} on rank {rank} could not be read"
    if gpu.family != "cuda":
        return f"{said}, as {gpu.unread_because}."
    return (
        f"{said}, as neither torch's counters nor NVML see it. Turn CUDA caching back on, or make "
        "NVML work."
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


def _headline(decision: Decision) -> str:
    _, spec, shapes = decision
    line, who = shapes[spec].drift, subject(shapes, spec, f" on rank {shapes.recording.setup.rank}")
    scale = 1000 if spec in s.HANDLES else 1000 / MB
    rate, low, high = (text.number(value * scale) for value in (line.rate, line.low, line.high))
    interval = f" ({low} to {high})" if math.isfinite(line.margin) else ""
    if spec in s.HANDLES:
        return f"{who} grows by {rate} per 1,000 steps{interval}."
    budget = shapes.budget(spec) * scale
    return f"{who} grows {rate} MB per 1,000 steps{interval}. The budget is {budget:g}."


def _how_to_settle(shapes: Shapes) -> str:
    schedule, ending = shapes.schedule, shapes.recording.ending
    if ending is Ending.CLOCK:
        return (
            f"max_seconds ran out. Raise it to let the run go on, up to {schedule.max_steps:,} steps: "
            "a cache that fills looks like a leak until it is full."
        )
    if ending is Ending.CAP:
        return "the run was stopped before memory ran out."
    keyword = "max_steps" if schedule.adaptive else "steps"
    more = "Run the loop for" if schedule.open_ended else f"Set `{keyword}` to"
    return (
        f"the run was too short for this much noise. {more} about {4 * shapes.measured:,}, and "
        "set `period` if memory follows a cycle."
    )


def _how_to_wait_less(shapes: Shapes) -> str:
    return (
        f"The run took its least {shapes.schedule.min_steps:,} steps, and then "
        f"{shapes.settings.max_seconds:g} seconds more. For a sooner verdict, lower `min_steps` "
        "and `max_seconds`."
    )


def _needs_more(shapes: Shapes, device: int | None) -> bool:
    peak = s.PEAK.on(device)
    return shapes[peak].drift.low - shapes.rate(s.ALLOCATED.on(device)) > shapes.budget(peak)


def _where(shapes: Shapes, spec: SignalSpec) -> Iterator[str]:
    def shown(part: SignalSpec) -> str:
        return text.number(shapes.rate(part.on(spec.device)) * 1000 / MB)

    def matters(part: SignalSpec) -> bool:
        return shapes.rate(part.on(spec.device)) > shapes.rate(spec) / 10

    workers = " and ".join(shapes.recording.totals.growing_children[:4]) or "child processes"
    if spec == s.LIVE and (parts := [*filter(matters, s.LIVE_PARTS)]):
        names = _CALLED | {s.CHILDREN: workers}
        shares = [f"{names[p]}: {shown(p)}" for p in sorted(parts, key=shapes.rate, reverse=True)]
        yield f"The growth is in {'; '.join(shares) if parts[1:] else names[parts[0]]}."
    elif spec == s.CHILDREN_RESIDENT:
        yield f"The growth is in the resident memory of {workers}."
    elif spec == s.RESIDENT and shapes.recording.setup.misses_live_bytes:
        yield "The growth is in resident memory."
    elif spec == s.RESIDENT and shapes.fragmented:
        yield (
            f"This is heap fragmentation: live bytes grow only {shown(s.LIVE)}, but small kept "
            "allocations pin the free space between them."
        )
    elif spec == s.RESIDENT:
        yield (
            f"Live bytes grow only {shown(s.LIVE)}: the rest is resident memory outside malloc, "
            "from mmap or a library's own allocator."
        )
    elif spec.on(None) in s.CEILINGS and _needs_more(shapes, spec.device):
        yield (
            f"Kept tensors grow only {shown(s.ALLOCATED)}, but the steps need ever more: their "
            f"peak grows {shown(s.PEAK)}, and what torch reserves {shown(s.RESERVED)}. Look for a "
            "size that grows with the step, or pad inputs to a few shapes."
        )
    elif spec.on(None) in s.CEILINGS:
        yield (
            f"This is fragmentation: tensors grow only {shown(s.ALLOCATED)}, but torch reserves "
            "ever more. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad inputs to a "
            "few shapes."
        )
    elif spec.device is not None:
        if matters(s.ALLOCATED):
            yield f"This is a tensor leak: allocated bytes grow {shown(s.ALLOCATED)}."
        if matters(s.OUTSIDE):
            yield (
                f"Memory outside torch's allocator grows {shown(s.OUTSIDE)}: look for an extension "
                "that calls cudaMalloc, or for handles, streams or groups made each step."
            )
