"""Says why a step ran out of memory. Many such errors are no leak at all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .. import signals as s
from ..phase_log import PhaseRecord
from ..recording import BY_MODULE, FullGpu, ModelSizes, OutOfMemory
from ..result import MemoryFailure
from ..settings import MB
from ..support import text
from . import peak_findings, phase_rules, post_mortem, remedies, summary
from .decide import Decision, Shapes
from .fit import FEWEST_SAMPLES
from .rank_report import RankReport

_CONTEXT_BYTES = 10**9  # Without NVML, a process's CUDA context is taken to hold up to this much.
_NEIGHBOURS_SHARE = 1 / 10  # of a GPU, which other processes must hold to be blamed
_FRAGMENTED_SHARE = 1 / 5  # of what torch has reserved, which must be unallocated to be blamed


class Cause(NamedTuple):
    """Why memory ran out."""

    name: str  # as a report has it
    because: str  # completes "... ran out of memory,"
    lines: list[str]


def explain(failure: OutOfMemory, decision: Decision, report: RankReport) -> RankReport:
    """Returns the report as a leak or as an error, with a message that names the cause."""
    shapes, result = decision.shapes, report.result
    phase = shapes.recording.phases.last_phase
    beside = phase if phase and post_mortem.is_beside_the_steps(phase) else None
    growth = (beside and _growth_in_a_phase(failure, beside)) or _growth(failure, shapes)
    cause = (
        growth or _neighbour(failure) or _fragmentation(failure) or _does_not_fit(failure, decision)
    )
    when = post_mortem.during(beside, failure.line) if beside else f"in step {failure.step:,}"
    # Before an optimizer has stepped, calls of modules count as steps. Their number would mislead.
    counts_calls = shapes.recording.step_is == BY_MODULE
    if phase and not beside and failure.model.state_to_come and counts_calls:
        when, phase = "before the optimizer's first step", None
    lines = [f"Rank {result.rank} ran out of {_memory(failure)} {when}, {cause.because}"]
    if line := failure.line:
        during = f", {post_mortem.during(phase, line)}" if phase and not beside else ""
        lines.append(text.printable(f"It was running {line} ({line.source}){during}."))
    lines += cause.lines
    leaks = result.verdict == "leak"
    if leaks and not growth:
        lines.append(f"It also leaks. {result.message}")
    findings = report.findings if leaks else ()
    if growth and not findings:
        findings = post_mortem.holders_of_the_growth(shapes.recording, _side(failure))
    if cause.name == "does-not-fit" and not findings:
        findings = peak_findings.at_a_failure(failure.holders)
    result = replace(
        result,
        verdict="leak" if growth or leaks else "error",
        confirmed=bool(growth) or (leaks and result.confirmed),
        message="\n  ".join(lines),
        notes=result.notes if leaks else summary.figures(shapes).notes,
    )
    facts = _facts(failure, cause, shapes)
    return replace(report, result=result, findings=findings, out_of_memory=facts)


def _facts(failure: OutOfMemory, cause: Cause, shapes: Shapes) -> MemoryFailure:
    phase, line = shapes.recording.phases.last_phase, failure.line
    allocated = failure.gpu.allocated if failure.gpu else None
    if not failure.on_cuda:
        allocated = phase.recent[-1].latest.host if phase else float(shapes.gross[s.LIVE].y[-1])
    return MemoryFailure(
        _side(failure),
        cause.name,
        failure.request and round(failure.request / MB, 3),
        allocated and round(allocated / MB, 3),
        shapes.recording.setup.rank,
        failure.step,
        phase.kind if phase else None,
        line.file if line else None,
        line.line if line else None,
    )


def _side(failure: OutOfMemory) -> str:
    return "cuda" if failure.on_cuda else "host"


def _growth_in_a_phase(failure: OutOfMemory, phase: PhaseRecord) -> Cause | None:
    run, side = phase.recent[-1], _side(failure)
    grown = run.gain_in_the_loop(side)
    if not phase_rules.grows_all_along(run, side) or grown < max(failure.request or 0, MB) / 2:
        return None
    so_far = (
        f"It had gained {text.size(grown)} in {text.plural(run.steps, 'step')} of that loop, "
        f"{text.rate(grown / run.steps)}."
    )
    return Cause("growth", "because of growth.", [f"{so_far} {_request(failure)} failed."])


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
            return Cause("growth", "because of growth.", lines)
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
    lines = [
        f"{held}; this one holds {text.size(gpu.own or gpu.reserved)}. {_request(failure)} failed.",
        "Give each rank a GPU of its own, or choose a free one with CUDA_VISIBLE_DEVICES.",
    ]
    return Cause("neighbour", "because of a neighbour.", lines)


def _fragmentation(failure: OutOfMemory) -> Cause | None:
    if not (gpu := failure.gpu):
        return None
    unallocated = gpu.reserved - gpu.allocated
    if unallocated < max(failure.request or 0, _FRAGMENTED_SHARE * gpu.reserved, 1):
        return None
    lines = [
        f"{_request(failure)} failed while {text.size(unallocated)} of the "
        f"{text.size(gpu.reserved)} that torch has reserved was unallocated.",
        "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad to a few shapes.",
    ]
    return Cause("fragmentation", "because of fragmentation.", lines)


def _does_not_fit(failure: OutOfMemory, decision: Decision) -> Cause:
    recording, failed = decision.shapes.recording, f"{_request(failure)} failed"
    if failure.gpu:
        failed += f" while {_held_on(failure.gpu)}"
    elif not failure.on_cuda:
        room = recording.totals.host_room
        failed += f" while {text.size(room.free)} was free, of {text.size(room.limit)}"
    phase = recording.phases.last_phase
    if decision.leaks or (phase and phase_rules.grows_all_along(phase.recent[-1], _side(failure))):
        because, trend = "because it doesn't fit.", "Growth does not account for it"
    else:
        because = "because it doesn't fit. This is no leak."
        is_early = recording.steps < FEWEST_SAMPLES
        trend = "It happened in the first steps" if is_early else "Memory was not growing"
    lines = [f"{trend}. {failed}."]
    lines += _what_would_help(failure, decision.shapes)
    if recording.setup.world_size > 1 and not failure.model.is_sharded:
        lines.append("DDP copies the model to each GPU and doesn't pool their memory.")
    return Cause("does-not-fit", because, lines)


def _what_would_help(failure: OutOfMemory, shapes: Shapes) -> Iterator[str]:
    gpu, setup, request = failure.gpu, shapes.recording.setup, failure.request or 0
    model = failure.model if failure.model.is_on_the_host != failure.on_cuda else ModelSizes()
    if gpu:
        held, start = gpu.allocated, 0
        # The cache is of no use to this request, or torch would have given it back.
        limit = held + max(min(gpu.free, gpu.allowed - gpu.reserved), 0)
    elif not failure.on_cuda:
        held = float(shapes.gross[s.RESIDENT].y[-1]) if s.RESIDENT in shapes.gross else 0
        start, limit = setup.start_bytes, held + shapes.recording.totals.host_room.free
    if (failure.on_cuda and not gpu) or held + request <= limit:
        return  # We cannot tell which limit it has met.
    peak = remedies.Peak(
        held + request,
        model,
        model.present_gradients,
        failure.is_in_the_optimizer,
        start,
        is_on_a_gpu=failure.on_cuda,
        cached=gpu.reserved - gpu.allocated if gpu else 0,
        is_complete=False,
    )
    if model.parameters:
        yield f"With that request it needs {text.size(peak.size)}: {remedies.parts(peak)}."
    if (cache := peak.cached) >= MB:
        yield f"torch's cache holds another {text.size(cache)}, in pieces that are too small."
        if cache >= peak.need - limit:
            yield "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may make that usable."
    yield from remedies.advice(peak, limit, setup.world_size)


def _held_on(gpu: FullGpu) -> str:
    held = f"{text.size(gpu.allocated)} was allocated, of {text.size(gpu.total)}"
    if gpu.allowed < gpu.total:
        held += f", of which set_per_process_memory_fraction allows {text.size(gpu.allowed)}"
    return held
