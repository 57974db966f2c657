"""Words the message of a rank that does not pass."""

import math
from collections.abc import Iterable, Iterator

from .. import signals as s
from ..phase_log import LEAST_GAIN_BYTES
from ..recording import Ending, Exemption, Gpu
from ..settings import MB
from ..signals import SignalSpec
from ..support import text
from ..support.keywords import named, setting, use
from .decide import Decision, Shapes
from .rules import HANDLES_SUSPECT, Judgement

_NAMES = {
    s.HEAP: "the heap (tensors, graphs, native allocations)",
    s.TENSORS: "tensors",
    s.OBJECTS: "small Python objects",
    s.SHARED: "shared memory",
    s.RAM_FILES: "files that live in RAM (/dev/shm, memfd, System V)",
    s.PINNED: "pinned memory",
    s.STACKS: "the stacks of threads",
    s.DESCRIPTORS: "open descriptors",
    s.THREADS: "threads",
    s.PROCESSES: "child processes",
}
# A part of a signal is named if it has over this share of the growth.
_NAMED_SHARE = 0.1
_MOST_CHILDREN_NAMED = 4
# The time that we advise is this many times the estimate, since the pace of steps varies.
_TIME_ALLOWANCE = 1.5
# A run that was too noisy is advised to be this many times as long.
_LONGER_FOR_NOISE = 4
# A limit shows in a run that is this many times as long as it takes to reach it. One of a fixed
# length needs more, since the limit must come before its window opens.
_LONGER_FOR_A_LIMIT = 2
_LONGER_FOR_A_LIMIT_IF_FIXED = 3


def subject(shapes: Shapes, spec: SignalSpec, where: str = "") -> str:
    """Names a signal at the start of a sentence."""
    if spec in s.HANDLES:
        return f"The number of {_NAMES[spec]}{where}"
    if spec.device is None:
        return f"Host memory{where}"
    return f"{shapes.family.upper()} memory{where} ({shapes.family}:{spec.device})"


def seconds_for(steps: int, shapes: Shapes) -> int:
    """Returns the `max_seconds` to advise for this many steps."""
    return math.ceil(_TIME_ALLOWANCE * steps * (shapes.recording.totals.pace or 0))


def leak(decision: Decision, forecast: Iterable[str]) -> str:
    """Says how fast memory grows, when it runs out, and in which kind of memory the growth is."""
    judgement, spec, shapes = decision
    lines = [headline(shapes, spec), _trace(shapes, spec), *forecast]
    lines += _where(shapes, spec)
    lines += _other_handles(shapes, spec)
    if judgement is not Judgement.OVER:
        lines.append(f"Not confirmed: {_how_to_settle(shapes)}")
    if shapes.recording.ending is Ending.CLOCK:
        lines.append(_how_to_wait_less(shapes))
    return "\n  ".join(lines)


def inconclusive(decision: Decision) -> str:
    _, spec, shapes = decision
    return (
        f"Inconclusive after {shapes.recording.steps:,} steps. {headline(shapes, spec)}\n  "
        f"The {decision.signal.name!r} signal is not shown to be over the budget, nor under it: "
        + _how_to_settle(decision.shapes)
    )


def unproven(shapes: Shapes, exemption: Exemption) -> str:
    """Says that the code has a limit for some growth, which the run did not reach."""
    recording, full_at = shapes.recording, exemption.full_at or 0
    return text.printable(
        f"Inconclusive after {recording.steps:,} steps. On rank {recording.setup.rank}, "
        f"`{exemption.holder}` grows {text.rate(exemption.rate)}. {exemption.claim} may end that "
        f"at about step {text.about(full_at)}, with {text.size(exemption.size or 0)}, but the run "
        f"could not get there to show it. {_how_to_reach(shapes, full_at)}, or make the limit "
        "smaller in the test."
    )


def too_few(shapes: Shapes) -> str:
    schedule = shapes.schedule
    reason = f"three periods of {schedule.period:,} take" if schedule.period else "a trend takes"
    return (
        f"Too few steps on rank {shapes.recording.setup.rank}: the loop ended after "
        f"{max(shapes.measured, 0):,} measured, and {reason} {schedule.min_steps_for_verdict:,}. "
        f"So growth was not judged. Let the loop run longer, or set {named('steps')}."
    )


def unmeasured_cuda(shapes: Shapes) -> str | None:
    """Says so if a budget is set for CUDA memory, and there is none that could be measured."""
    rank, keyword = shapes.recording.setup.rank, shapes.settings.cuda_limit
    if keyword and (gpu := _unread_gpu(shapes)):
        return f"{keyword} is set, but {_not_read(gpu, rank)}"
    if keyword and not s.devices(shapes):
        return (
            f"{keyword} is set, but rank {rank} used no CUDA device, so nothing was measured "
            "for it. Move the model and its batches to a GPU, or drop the keyword."
        )
    return None


def unreadable_device(shapes: Shapes) -> str | None:
    """Says so if a device is in use whose memory could not be read."""
    gpu = _unread_gpu(shapes)
    if not gpu or "device-not-measured" in shapes.settings.ignore:
        return None
    return (
        f"Inconclusive: {_not_read(gpu, shapes.recording.setup.rank)} To judge the host's "
        f"memory alone, use {setting('ignore', ['device-not-measured'])}."
    )


def headline(shapes: Shapes, spec: SignalSpec) -> str:
    line, who = shapes[spec].drift, subject(shapes, spec, f" on rank {shapes.recording.setup.rank}")
    scale = 1000 if spec in s.HANDLES else 1000 / MB
    rate, low, high = (text.number(value * scale) for value in (line.rate, line.low, line.high))
    interval = f" ({low} to {high})" if math.isfinite(line.margin) else ""
    if spec in s.HANDLES:
        return f"{who} grows by {rate} per 1,000 steps{interval}."
    budget = shapes.budget(spec) * scale
    return f"{who} grows {rate} MB per 1,000 steps{interval}. The budget is {budget:g}."


def _trace(shapes: Shapes, spec: SignalSpec) -> str:
    x, y = shapes[spec].x[1:], shapes[spec].y[1:]  # the first step's allocations are no part of it
    gained = f"{y[-1] - y[0]:,.0f}" if spec in s.HANDLES else text.size(y[-1] - y[0])
    gains = f"+{gained} in {shapes.recording.steps - int(shapes.x[0]):,} steps"
    later = shapes.recording.phases.gain_after(int(x[-1]), spec.side)
    if spec.on(None) == s.LIVE and later >= LEAST_GAIN_BYTES:
        gains += f" and +{text.size(later)} after them"
    return f"{text.sparkline(x.tolist(), y.tolist())}  {gains}, with no sign of levelling off"


def _other_handles(shapes: Shapes, leaking: SignalSpec) -> Iterator[str]:
    for spec in s.HANDLES:
        shape = shapes.get(spec)
        if spec != leaking and shape and shape.steady and shape.growth >= HANDLES_SUSPECT:
            count = text.number(shape.drift.rate * 1000)
            yield f"It also gains {count} {_NAMES[spec]} per 1,000 steps."


def _where(shapes: Shapes, spec: SignalSpec) -> Iterator[str]:
    """Says in which kind of memory the growth of a signal is."""
    if spec == s.LIVE:
        yield from _where_in_live_bytes(shapes)
    elif spec == s.CHILDREN_RESIDENT:
        yield f"The growth is in the resident memory of {_children(shapes)}."
    elif spec == s.RESIDENT:
        yield _where_in_resident(shapes)
    elif spec.on(None) in s.CEILINGS:
        yield _why_a_ceiling_rises(shapes, spec.device)
    elif spec.device is not None:
        yield from _where_on_a_device(shapes, spec)


def _where_in_live_bytes(shapes: Shapes) -> Iterator[str]:
    names = _NAMES | {s.CHILDREN: _children(shapes)}
    parts = [part for part in (*s.LIVE_PARTS, s.STACKS) if _is_worth_naming(shapes, part, s.LIVE)]
    parts.sort(key=shapes.rate, reverse=True)
    if len(parts) == 1:
        yield f"The growth is in {names[parts[0]]}."
    elif parts:
        shares = (f"{names[part]}: {_rate(shapes, part)}" for part in parts)
        yield f"The growth is in {'; '.join(shares)}."


def _where_in_resident(shapes: Shapes) -> str:
    if shapes.recording.setup.misses_live_bytes:
        return "The growth is in resident memory."
    if shapes.fragmented:
        return (
            f"This is heap fragmentation: live bytes grow only {_rate(shapes, s.LIVE)}, but small "
            "kept allocations pin the free space between them."
        )
    return (
        f"Live bytes grow only {_rate(shapes, s.LIVE)}: the rest is resident memory outside "
        "malloc, from mmap or a library's own allocator."
    )


def _why_a_ceiling_rises(shapes: Shapes, device: int | None) -> str:
    allocated, peak, reserved = (spec.on(device) for spec in (s.ALLOCATED, s.PEAK, s.RESERVED))
    if shapes[peak].drift.low - shapes.rate(allocated) > shapes.budget(peak):
        return (
            f"Kept tensors grow only {_rate(shapes, allocated)}, but the steps need ever more: "
            f"their peak grows {_rate(shapes, peak)}, and what torch reserves "
            f"{_rate(shapes, reserved)}. Look for a size that grows with the step, or pad inputs "
            "to a few shapes."
        )
    return (
        f"This is fragmentation: tensors grow only {_rate(shapes, allocated)}, but torch reserves "
        "ever more. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad inputs to a "
        "few shapes."
    )


def _where_on_a_device(shapes: Shapes, live: SignalSpec) -> Iterator[str]:
    allocated, outside = s.ALLOCATED.on(live.device), s.OUTSIDE.on(live.device)
    if _is_worth_naming(shapes, allocated, live):
        yield f"This is a tensor leak: allocated bytes grow {_rate(shapes, allocated)}."
    if _is_worth_naming(shapes, outside, live):
        yield (
            f"Memory outside torch's allocator grows {_rate(shapes, outside)}: look for an "
            "extension that calls cudaMalloc, or for handles, streams or groups made each step."
        )


def _is_worth_naming(shapes: Shapes, part: SignalSpec, whole: SignalSpec) -> bool:
    return shapes.rate(part) > _NAMED_SHARE * shapes.rate(whole)


def _rate(shapes: Shapes, spec: SignalSpec) -> str:
    """Returns the number of MB per 1,000 steps, without the unit."""
    return text.number(shapes.rate(spec) * 1000 / MB)


def _children(shapes: Shapes) -> str:
    names = shapes.recording.totals.growing_children[:_MOST_CHILDREN_NAMED]
    return " and ".join(names) or "child processes"


def _unread_gpu(shapes: Shapes) -> Gpu | None:
    return next((gpu for gpu in shapes.recording.totals.gpus if gpu.peak is None), None)


def _not_read(gpu: Gpu, rank: int) -> str:
    said = f"the memory of {gpu.family}:{gpu.number} on rank {rank} could not be read"
    if gpu.family != "cuda":
        return f"{said}, as {gpu.unread_because}."
    return (
        f"{said}, as neither torch's counters nor NVML see it. Turn CUDA caching back on, or make "
        "NVML work."
    )


def _how_to_settle(shapes: Shapes) -> str:
    schedule, ending = shapes.schedule, shapes.recording.ending
    if ending is Ending.CLOCK:
        return (
            f"max_seconds ran out. Raise {named('max_seconds')} to let the run go on, up to "
            f"{schedule.max_steps:,} steps: a cache that fills looks like a leak until it is full."
        )
    if ending is Ending.CAP:
        return "the run was stopped before memory ran out."
    keyword = "max_steps" if schedule.adaptive else "steps"
    lengthen = "Run the loop for" if schedule.open_ended else f"Set {named(keyword)} to"
    return (
        f"the run was too short for this much noise. {lengthen} about "
        f"{_LONGER_FOR_NOISE * shapes.measured:,}, and set {named('period')} if memory follows a "
        "cycle."
    )


def _how_to_reach(shapes: Shapes, full_at: int) -> str:
    """Says how to make a run long enough to show that growth ends at the step `full_at`."""
    settings, schedule = shapes.settings, shapes.schedule
    steps, fixed_steps = _LONGER_FOR_A_LIMIT * full_at, _LONGER_FOR_A_LIMIT_IF_FIXED * full_at
    if schedule.open_ended:
        return f"Let the loop run for {fixed_steps:,} steps"
    keywords = {}
    if settings.steps:
        keywords["steps"] = fixed_steps
    if settings.max_steps and settings.max_steps < steps:
        keywords["max_steps"] = steps
    if schedule.adaptive and (seconds := seconds_for(full_at, shapes)) > settings.max_seconds:
        keywords["max_seconds"] = seconds
    return use(**keywords) or f"Let the loop run for {steps:,} steps"


def _how_to_wait_less(shapes: Shapes) -> str:
    return (
        f"The run took its first {shapes.schedule.min_steps:,} steps, and then "
        f"{shapes.settings.max_seconds:g} seconds more. For a sooner verdict, lower "
        f"{named('min_steps')} and {named('max_seconds')}."
    )
