"""Puts a job's phases into a rank's result: a verdict, findings, notes and rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .. import signals as s
from ..phase_log import TRAIN, WORKERS, Change, HolderGain, PhaseRecord
from ..recording import Exemption, Recording
from ..result import Finding, Phase, RankResult
from ..settings import MB
from ..signals import SignalSpec
from ..support import text
from . import excuses, forecast, phase_rules
from .decide import Shapes
from .phase_rules import CLEAR_GAIN_BYTES, PhaseLeak
from .shape import Shape

# A holder from an inventory is named if it has this share of the last gain, and of all the growth.
_NAMED_SHARE = 0.25
_EXPLAINED_SHARE = 0.6  # With this much, it also replaces the findings that name no holder.
_AS_GOOD = 0.8  # A diagnosis that has weighed this share of the same holder says more about it.
_RECENT_SHARE = 0.98  # of the steps; an older inventory says when it was taken


def failed(result: RankResult, shapes: Shapes, leak: PhaseLeak) -> RankResult:
    """Returns the result with the verdict, the rate and the message of a phase's leak."""
    result = replace(result, limit_mb=None, steps_to_limit=None, forecast=None)
    if leak.rate:
        result = forecast.added(result, shapes, leak.signal, leak.rate)
    rate = round(leak.shown_rate / 1000, 4)
    if leak.signal.device is None:
        result = replace(result, host_mb_per_1k=rate)
    else:
        result = replace(result, cuda_mb_per_1k=rate)
    return replace(
        result,
        verdict="inconclusive" if leak.is_in_doubt else "leak",
        confirmed=leak.is_confirmed,
        message="\n  ".join([*leak.lines, *forecast.sentences(result, shapes, leak.signal)]),
    )


def with_allowed_holders(recording: Recording) -> Recording:
    """Exempts the holders in `allow` that only the inventories have found."""
    exemptions, known = list(recording.exemptions), {e.holder for e in recording.exemptions}
    device = next((gpu.number for gpu in recording.totals.gpus), None)
    for change in reversed(recording.phases.changes):
        steps = max(change.steps[1] - change.steps[0], 1)
        for holder in (holder for holder in change.holders if holder.is_allowed):
            if (name := holder.finding.holder or "") not in known:
                known.add(name)
                on = None if change.side == "host" else device
                rate = max(holder.bytes / steps, holder.total / max(change.steps[1], 1))
                exemptions.append(Exemption(name, rate, on, pattern=name))
    return replace(recording, exemptions=tuple(exemptions))


def findings(shapes: Shapes, spec: SignalSpec, diagnosed: Sequence[Finding]) -> tuple[Finding, ...]:
    """Completes a diagnosis's findings from the inventories, which see gains hours apart."""
    found = list(_from_inventories(shapes, spec))
    if not found or spec.on(None) != s.LIVE:
        return tuple(diagnosed or found)
    by_holder = {finding.holder: finding for finding in found}
    is_explained = sum(finding.share or 0 for finding in found) >= _EXPLAINED_SHARE
    kept = []
    for finding in diagnosed:
        if same := by_holder.pop(finding.holder, None):
            is_better = finding.file and (finding.share or 1) >= _AS_GOOD * (same.share or 0)
            kept.append(finding if is_better else _with_the_line_of(finding, same))
        elif finding.holder or not is_explained:
            kept.append(finding)
    is_complete = sum(finding.share or 0 for finding in kept) >= _EXPLAINED_SHARE
    return (*kept, *(() if is_complete else by_holder.values()))


def remarks_on_garbage(shapes: Shapes, spec: SignalSpec) -> tuple[str, ...]:
    """Returns a remark if the last inventory found that much of a leak is uncollected garbage."""
    changes = shapes.recording.phases.changes_on(spec.side)
    if not changes or spec in s.HANDLES:
        return ()
    last, live = changes[-1], shapes[s.LIVE.on(spec.device)]
    if last.garbage_in_all < _NAMED_SHARE * _grown_until(live, last.steps[1]):
        return ()
    return (
        f"At step {last.steps[1]:,}, {text.size(last.garbage_in_all)} was garbage in reference "
        "cycles that the collector had not come to. Break the cycles, or call `gc.collect()` every "
        "so many steps.",
    )


def notes_on_a_pass(shapes: Shapes) -> Iterator[str]:
    yield from excuses.notes(shapes.recording.phases)
    for phase, side in phase_rules.beside_the_training(shapes):
        run = phase.recent[0]
        gain, change = run.gain_in_the_loop(side), run.changes.get(side)
        is_measured = run.last_step > run.first_step
        if phase.runs == 1 and gain >= CLEAR_GAIN_BYTES and not is_measured:
            where = f" in `{change.holders[0].finding.holder}`" if change and change.holders else ""
            yield text.printable(
                f"{text.capitalized(phase_rules.name(phase))} ran once, "
                f"and collected {text.size(gain)}{where} in {text.plural(run.steps, 'step')}. That "
                "is bounded, and is not counted."
            )


def rows(recording: Recording) -> tuple[Phase, ...]:
    """Returns the phases as a report has them. Their times count from when the job began."""
    log = recording.phases
    return tuple(_row(phase, recording) for phase in log.phases if phase.steps)


def _row(phase: PhaseRecord, recording: Recording) -> Phase:
    has_a_gpu, began = phase.peak_cuda > 0, recording.setup.began
    # Workers answer late, so a validation's last gains would show in the training that follows.
    on_the_host = ("host",) if phase.kind == TRAIN else ("host", WORKERS)
    host, cuda = sum(map(phase.kept, on_the_host)), phase.kept("cuda")
    # A run's first steps make gradients and the optimizer's state, which is no rate.
    steps = max(sum(max(run.steps_read - run.halfway_step, 0) for run in phase.recent), 1)

    def rate(*sides: str) -> float:
        gains = (r.latest.on(side) - r.halfway.on(side) for r in phase.recent for side in sides)
        return round(sum(gains) / steps / 1000, 4)

    return Phase(
        phase.kind,
        phase.line.file if phase.line else None,
        phase.line.line if phase.line else None,
        phase.steps,
        max(phase.runs, 1),
        rate(*on_the_host),
        rate("cuda") if has_a_gpu else None,
        round(host / MB, 3),
        round(cuda / MB, 3) if has_a_gpu else None,
        round(phase.peak_host / MB, 3) or None,
        round(phase.peak_cuda / MB, 3) or None,
        tuple((round(start - began, 2), round(end - began, 2)) for start, end in phase.spans),
        recording.setup.rank,
    )


def _from_inventories(shapes: Shapes, spec: SignalSpec) -> Iterator[Finding]:
    recording, side = shapes.recording, spec.side
    changes = [change for change in recording.phases.changes_on(side) if change.holders]
    if not changes or spec in s.HANDLES:
        return
    change = changes[-1]
    grown = _grown_until(shapes[s.LIVE.on(spec.device)], change.steps[1])
    exempted = {exemption.holder for exemption in recording.exemptions}
    for holder, counted_at in _latest_counts(recording, change):
        share = min(holder.bytes / max(change.gain, holder.bytes), holder.total / grown)
        if share >= _NAMED_SHARE and not (holder.is_allowed or holder.finding.holder in exempted):
            holds = holder.finding.holds
            if counted_at < _RECENT_SHARE * recording.steps:
                holds += f", as of step {counted_at:,}"
            yield replace(holder.finding, holds=holds, share=round(share, 2))


def _grown_until(live: Shape, step: int) -> float:
    y = live.y[live.x <= max(step, live.x[min(1, len(live.x) - 1)])]
    return float(max(y[-1] - y[1:].min(initial=y[-1]), 1))


def _with_the_line_of(traced: Finding, finding: Finding) -> Finding:
    if not traced.file:
        return finding
    return replace(finding, file=traced.file, line=traced.line, source=traced.source)


def _latest_counts(recording: Recording, change: Change) -> Iterator[tuple[HolderGain, int]]:
    """Yields each holder of a change, with the step at which its items were counted.

    A phase beside the training may have counted them later.
    """
    phases = (phase for phase in recording.phases.phases if phase.kind != TRAIN)
    others = [other for p in phases for run in p.recent for other in run.changes.values()]
    counts = [(holder, one.steps[1]) for one in (change, *others) for holder in one.holders]
    for holder in change.holders:
        same = (count for count in counts if count[0].finding.holder == holder.finding.holder)
        latest, step = max(same, key=lambda count: count[0].total)
        yield replace(holder, finding=latest.finding), step
