"""Make one result of a watched job's journals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..recording import BY_MODULE, BY_OPTIMIZER, Ending
from ..result import Result
from ..settings import Settings
from ..signals import HANDLES
from ..support import text
from ..verdict import health, summary
from ..verdict.decide import Decision, decide, late_growth
from ..verdict.health import RankReport
from ..verdict.merge import merge
from ..verdict.rules import Judgement
from . import nodes
from .journal import State

STILL_RUNNING = "The job had not ended when this was written."


@dataclass(frozen=True)
class Outcome:
    """What became of the command."""

    running: bool = False
    stopped: bool = False  # by us, or after its verdict was in
    failure: str | None = None  # of the command
    memory_ran_out: bool = False  # the kernel has killed some process for that
    left_running: tuple[str, ...] = ()  # in the background, without having taken a step
    fault: str | None = None  # of ours
    no_steps: str = ""  # what to say if there were none
    launched_here: bool = True  # the watcher is not itself one rank of the job


class _Job(NamedTuple):
    size: int
    members: dict[int, State]


def assemble(base: Result, states: Sequence[State], settings: Settings, outcome: Outcome) -> Result:
    states, notes = _without_restarts(states, settings)
    failure = _failure(states, outcome)
    states, more_notes = _without_bystanders(states, settings)
    notes += more_notes
    if outcome.left_running:
        notes.append(
            f"Still running in the background, unjudged: {', '.join(outcome.left_running)}."
        )
    groups: list[list[RankReport]] = []
    jobs, first = _jobs(states), 0
    for size, members in jobs:
        rates = {s.pid: _host_rate(s, settings) for s in members.values() if len(members) > 1}
        group = [
            _report(_among(state, members, rates), first + rank, settings, outcome, len(jobs) > 1)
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
    said = " ".join(filter(None, (failure, outcome.fault)))
    if not reports:
        message = f"{said} No step was counted." if said else outcome.no_steps
        return replace(base, message=" ".join([message, *notes]))
    reports = [_annotated(report, notes, said, outcome) for report in reports]
    partial = first if len(states) < first else None
    base = replace(
        base,
        step_is=" or ".join(dict.fromkeys(s.step_is for s in states)),
        environment=states[0].environment,
        world_size=partial,
    )
    return merge(base, reports, settings.ignore, [] if partial else groups)


def _failure(states: Sequence[State], outcome: Outcome) -> str | None:
    """A rank's death counts though the command ended well, as it does behind `| tee`."""
    dead = [] if outcome.stopped else [state for state in states if state.failure]
    said = outcome.failure
    if dead and not said:
        said = f"{dead[0].script} (pid {dead[0].pid}) {dead[0].failure}."
        said += " The command's exit status does not show that." * (not outcome.running)
    killer = " The kernel's out-of-memory killer ended a process meanwhile."
    return said and said + killer * outcome.memory_ran_out


def _without_restarts(states: Sequence[State], settings: Settings) -> tuple[list[State], list[str]]:
    """Of torchrun's attempts, one that leaked stands, or else the last that was long enough."""
    kept, notes = [state for state in states if not state.launch], []
    for launch in dict.fromkeys(state.launch for state in states if state.launch):
        ranks = [state for state in states if state.launch == launch]
        if not (last := max(state.attempt for state in ranks)):
            kept += ranks
            continue
        decisions = [(_decide(s, settings, died=s.attempt < last), s.attempt) for s in ranks]
        *_, chosen = max(
            (d.leaks, d.judgement is not Judgement.TOO_FEW, attempt) for d, attempt in decisions
        )
        # What ended an earlier attempt is no failure, since the job recovered from it.
        failure = next((s.failure for s in ranks if s.attempt == last and s.failure), None)
        kept += (replace(state, failure=failure) for state in ranks if state.attempt == chosen)
        notes.append(
            f"torchrun restarted the job {text.plural(last, 'time')}. These are the figures of "
            f"attempt {chosen + 1}."
        )
    return kept, notes


def _host_rate(state: State, settings: Settings) -> float:
    decision = _decide(state, settings)
    in_bytes = decision.signal.device is None and decision.signal not in HANDLES
    return decision.shapes.rate(decision.signal) if decision.leaks and in_bytes else 0.0


def _among(state: State, members: dict[int, State], rates: dict[int, float]) -> State:
    """Notes the growth of the other ranks on this machine, which takes the same memory."""
    totals = replace(
        state.recording.totals,
        others_rate=sum(rate for pid, rate in rates.items() if pid != state.pid),
        unseen_ranks=max(state.recording.setup.local_ranks - len(members), 0),
    )
    return replace(state, recording=replace(state.recording, totals=totals))


def _without_bystanders(
    states: Sequence[State], settings: Settings
) -> tuple[list[State], list[str]]:
    """A launcher or a script that warms a model up is no rank, if there are real ones."""
    ranks, bystanders = list[State](), list[State]()
    for state in sorted(states, key=lambda state: state.began):
        trains = state.step_is == BY_OPTIMIZER or (
            state.world_size > 1 and state.step_is != BY_MODULE
        )
        brief = not trains and _decide(state, settings).judgement is Judgement.TOO_FEW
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
    decision = decide(recording.as_if_over(), settings)
    # A job that leaked fast enough may have died of it within a few steps.
    return (
        died and decision.judgement is Judgement.TOO_FEW and late_growth(decision.shapes)
    ) or decision


def _report(
    state: State, rank: int, settings: Settings, outcome: Outcome, named: bool
) -> RankReport:
    unfinished = not (state.exited or state.decided or outcome.running or outcome.stopped)
    died = unfinished or bool(outcome.failure or state.failure)
    decision = _decide(state, settings, rank, died)
    result, totals = summary.conclude(decision), state.recording.totals
    if decision.judgement is Judgement.TOO_FEW:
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
