"""Says why a step ran out of memory. Many such errors are no leak at all."""

from dataclasses import replace

from .. import signals as s
from ..recording import FullGpu, OutOfMemory
from ..result import RankResult
from ..settings import MB
from ..support import text
from . import messages
from .decide import Decision, Shapes
from .fit import FEWEST_SAMPLES

_CONTEXT_BYTES = 10**9  # Without NVML, a process's CUDA context is taken to hold up to this much.
_NEIGHBOURS_SHARE = 1 / 10  # of a GPU, which other processes must hold to be blamed
_FRAGMENTED_SHARE = 1 / 5  # of what torch has reserved, which must be unallocated to be blamed

Cause = tuple[str, list[str]]  # what completes "... ran out of memory,", and the lines under that


def explain(failure: OutOfMemory, decision: Decision, result: RankResult) -> RankResult:
    """Returns `result` as a leak or as an error, with a message that names the cause."""
    shapes = decision.shapes
    growth = _growth(failure, shapes)
    because, lines = (
        growth
        or _neighbour(failure)
        or _fragmentation(failure)
        or _does_not_fit(failure, decision, result)
    )
    head = f"Rank {result.rank} ran out of {_memory(failure)} in step {failure.step:,}, {because}"
    message = "\n  ".join([head, *lines])
    if decision.leaks and not growth:
        message += f"\n  It also leaks. {result.message}"
    if growth or decision.leaks:
        return replace(
            result, verdict="leak", confirmed=bool(growth) or result.confirmed, message=message
        )
    return replace(result, verdict="error", confirmed=False, message=message)


def _memory(failure: OutOfMemory) -> str:
    if failure.gpu:
        return f"CUDA memory ({failure.gpu.name})"
    return "CUDA memory" if failure.on_cuda else "host memory"


def _request(failure: OutOfMemory) -> str:
    return f"A request for {text.size(failure.request)}" if failure.request else "A request"


def _growth(failure: OutOfMemory, shapes: Shapes) -> Cause | None:
    """Growth is the cause only if the request would about have fitted without it."""
    signals = [s.LIVE, s.RESIDENT]
    if failure.on_cuda:
        signals = [s.LIVE.on(failure.gpu.number)] if failure.gpu else []
    if shapes.recording.steps < FEWEST_SAMPLES:
        return None
    for signal in (signal for signal in signals if signal in shapes):
        shape = shapes[signal]
        grown = shape.y[-1] - shape.y[1]
        is_a_leak = shape.drift.low > shapes.budget(signal) or grown > shape.y[-1] / 2
        if shape.steady and is_a_leak and grown >= max(failure.request or 0, MB) / 2:
            so_far = f"It grows {text.rate(shape.drift.rate)}, {text.size(grown)} so far."
            lines = [f"{so_far} {_request(failure)} failed."]
            if not shapes.recording.explanation.findings:
                lines.append(
                    "Look for what each step keeps: a list of outputs, or a loss with its graph."
                )
            return "because of growth.", lines
    return None


def _neighbour(failure: OutOfMemory) -> Cause | None:
    if not (gpu := failure.gpu):
        return None
    others = gpu.total - gpu.free - (gpu.own or gpu.reserved + _CONTEXT_BYTES)
    # If the request fits in what is free, a limit on this process stopped it, and no neighbour.
    would_fit_alone = gpu.free < (failure.request or gpu.free + 1) <= gpu.free + others
    if others <= _NEIGHBOURS_SHARE * gpu.total or not would_fit_alone:
        return None
    held = f"Other processes hold {text.size(others)} of its {text.size(gpu.total)}"
    if gpu.of_other_ranks:
        held += f", other ranks of this test {text.size(gpu.of_other_ranks)} of that"
    return "because of a neighbour.", [
        f"{held}; this one holds {text.size(gpu.own or gpu.reserved)}. {_request(failure)} failed.",
        "Give each rank a GPU of its own, or choose a free one with CUDA_VISIBLE_DEVICES.",
    ]


def _fragmentation(failure: OutOfMemory) -> Cause | None:
    if not (gpu := failure.gpu):
        return None
    unallocated = gpu.reserved - gpu.allocated
    if unallocated < max(failure.request or 0, _FRAGMENTED_SHARE * gpu.reserved, 1):
        return None
    return "because of fragmentation.", [
        f"{_request(failure)} failed while {text.size(unallocated)} of the "
        f"{text.size(gpu.reserved)} that torch has reserved was unallocated.",
        "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad to a few shapes.",
    ]


def _does_not_fit(failure: OutOfMemory, decision: Decision, result: RankResult) -> Cause:
    recording, failed = decision.shapes.recording, f"{_request(failure)} failed"
    if failure.gpu:
        failed += f" while {_held_on(failure.gpu)}"
    elif not failure.on_cuda:
        room = recording.totals.host_room
        failed += f" while {text.size(room.free)} was free, of {text.size(room.limit)}"
    if decision.leaks:
        because, trend = "because it doesn't fit.", "Growth does not account for it"
    else:
        because = "because it doesn't fit. This is no leak."
        is_early = recording.steps < FEWEST_SAMPLES
        trend = "It happened in the first steps" if is_early else "Memory was not growing"
    lines = [f"{trend}. {failed}."]
    if result.breakdown_mb:
        lines.append(messages.breakdown(result))
    lines.append(messages.remedy(result))
    if recording.setup.world_size > 1:
        lines.append("DDP copies the model to each GPU and doesn't pool their memory.")
    return because, lines


def _held_on(gpu: FullGpu) -> str:
    held = f"{text.size(gpu.allocated)} was allocated, of {text.size(gpu.total)}"
    if gpu.allowed < gpu.total:
        held += f", of which set_per_process_memory_fraction allows {text.size(gpu.allowed)}"
    return held
