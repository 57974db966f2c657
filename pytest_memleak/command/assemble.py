"""Make one result of a watched job's journals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..recording import BY_MODULE, BY_OPTIMIZER, Ending
from ..result import Result
from ..settings import Settings
from ..verdict import health, summary
from ..verdict.decide import FEWEST_SAMPLES, Decision, Shapes, decide
from ..verdict.health import RankReport
from ..verdict.merge import merge
from ..verdict.rules import Call
from . import nodes
from .journal import State

STILL_RUNNING = "The job had not ended when this was written."
_LATE_BYTES = 50_000_000  # more than a job's last words take, or the first steps of one that died


@dataclass(frozen=True)
class Outcome:
    """What became of the command."""

    running: bool = False
    stopped: bool = False  # by us, or after its verdict was in
    failure: str | None = None  # of the command
    fault: str | None = None  # of ours
    no_steps: str = ""  # what to say if there were none
    launched_here: bool = True  # the watcher is not itself one rank of the job


class _Job(NamedTuple):
    size: int
    members: dict[int, State]


def assemble(base: Result, states: Sequence[State], settings: Settings, outcome: Outcome) -> Result:
    states, notes = _without_bystanders(states, settings)
    groups: list[list[RankReport]] = []
    jobs, first = _jobs(states), 0
    for size, members in jobs:
        group = [
            _report(state, first + rank, settings, outcome, named=len(jobs) > 1)
            for rank, state in sorted(members.items())
        ]
        absent = [first + rank for rank in range(size) if rank not in members]
        local = next(iter(members.values())).local_size or 0
        if outcome.launched_here and len(members) < local:
            group += map(nodes.absent, absent[: local - len(members)])
        elif absent:
            notes.append(nodes.elsewhere(absent))
        groups.append(group)
        first += size
    reports = [report for group in groups for report in group]
    said = " ".join(filter(None, (outcome.failure, outcome.fault)))
    if not reports:
        return replace(base, message=f"{said} No step was counted." if said else outcome.no_steps)
    reports = [_annotated(report, notes, said, outcome) for report in reports]
    partial = first if len(states) < first else None
    base = replace(
        base,
        step_is=" or ".join(dict.fromkeys(s.step_is for s in states)),
        environment=states[0].environment,
        world_size=partial,
    )
    return merge(base, reports, settings.ignore, [] if partial else groups)


def _without_bystanders(
    states: Sequence[State], settings: Settings
) -> tuple[list[State], list[str]]:
    """A launcher or a script that warms a model up is no rank, if there are real ones."""
    ranks, bystanders = list[State](), list[State]()
    for state in sorted(states, key=lambda state: state.began):
        trains = state.step_is == BY_OPTIMIZER or (
            state.world_size > 1 and state.step_is != BY_MODULE
        )
        brief = not trains and _decide(state, settings).call is Call.TOO_FEW
        (bystanders if brief else ranks).append(state)
    names = ", ".join(dict.fromkeys(state.script for state in bystanders))
    note = f"Not judged, as it took only a few steps: {names}."
    return (ranks, [note] * bool(bystanders)) if ranks else (bystanders, [])


def _jobs(states: Sequence[State]) -> list[_Job]:
    """Distributed ones first, so that each node numbers them alike."""
    jobs: list[_Job] = []
    for state in states:
        rank, size = state.rank or 0, state.world_size
        job = next((j for j in jobs if j.size == size and rank not in j.members), None)
        if job is None:
            jobs.append(job := _Job(size, {}))
        job.members[rank] = state
    return sorted(jobs, key=lambda job: job.size == 1)


def _decide(state: State, settings: Settings, rank: int = 0, died: bool = False) -> Decision:
    recording = replace(state.recording, setup=replace(state.recording.setup, rank=rank))
    if recording.ending is not Ending.NONE:
        return decide(recording, settings)
    recording = recording.as_if_over()
    decision = decide(recording, settings)
    if decision.leaks or (decision.call is Call.TOO_FEW and not died):
        return decision
    since = _climbing_since(decision.shapes)
    late = since and decide(replace(recording, ending=Ending.CAP, runaway_from=since), settings)
    return late if late and late.leaks else decision


def _climbing_since(shapes: Shapes) -> float | None:
    """Growth that began too late to tilt the fit, and that still went on at the end."""
    for spec in shapes.lives:
        shape, budget = shapes[spec], shapes.budget(spec)
        calm = np.flatnonzero(np.diff(shape.y) <= budget * np.diff(shape.x))
        first = max(calm, default=-1) + 2  # it may have begun anywhere before this sample
        if len(shape.x) - first >= FEWEST_SAMPLES:
            gained = shape.above_its_high(shape.x[first])
            if gained > _LATE_BYTES:
                return float(shape.x[first])
    return None


def _report(
    state: State, rank: int, settings: Settings, outcome: Outcome, named: bool
) -> RankReport:
    unfinished = not (state.exited or state.decided or outcome.running or outcome.stopped)
    decision = _decide(state, settings, rank, died=unfinished or bool(outcome.failure))
    result, totals = summary.conclude(decision), state.recording.totals
    if decision.call is Call.TOO_FEW:
        result = replace(result, message=f"{result.message} With --step you choose what a step is.")
    if outcome.running and not (state.established or state.decided):
        result = replace(result, verdict="error", confirmed=False, message=STILL_RUNNING)
    notes = [f"Rank {rank} is {state.script} (pid {state.pid})."] * named
    notes += state.notes
    notes += ["This process did not end in order, so its last steps are missing."] * unfinished
    placement = nodes.placement(totals) if state.world_size > 1 else {}
    result = replace(result, notes=(*result.notes, *notes), placement=placement)
    findings = tuple(replace(finding, rank=rank) for finding in state.findings)
    checks = tuple(health.of_rank(decision.shapes))
    if result.verdict == "pass":
        checks += tuple(health.within_epoch(decision.shapes, state.step_is, findings))
    if result.verdict != "leak":
        return RankReport(result, (), checks, totals)
    if state.diagnosed:
        return RankReport(result, findings, checks, totals, state.remarks)
    why = ("No diagnosis of this growth was finished.",)
    return RankReport(result, (), checks, totals, why * (settings.diagnose_seconds > 0))


def _annotated(
    report: RankReport, notes: Sequence[str], trouble: str, outcome: Outcome
) -> RankReport:
    """A job that failed has a verdict only if that is a leak, and after a fault of ours none."""
    result = replace(report.result, notes=(*report.result.notes, *notes))
    if trouble and result.verdict == "leak" and not outcome.fault:
        result = replace(result, notes=(trouble, *result.notes))
    elif trouble:
        until_then = (
            result.message or f"In its {result.steps:,} steps, memory was within the budget."
        )
        result = replace(
            result, verdict="error", confirmed=False, message=f"{trouble}\n  {until_then}"
        )
    return replace(report, result=result)
