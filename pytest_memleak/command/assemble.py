"""Makes one result of a watched job's journals. Like `verdict`, it reads no process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..phase_log import HolderGain
from ..recording import BY_OPTIMIZER, GUESSED_STEPS, Recording
from ..result import RankResult, Result
from ..settings import Settings
from ..support import text
from ..timeline import Timeline
from ..verdict import baseline, coverage, phase_rules
from ..verdict.conclude import conclude, final_decision
from ..verdict.merge import merge
from ..verdict.post_mortem import Death
from ..verdict.rank_report import RankReport
from ..verdict.rules import Judgement
from . import nodes, whole_job
from .journal import RankState, Status

STILL_RUNNING = "The job had not ended when this was written."
_MOST_PHASES_NAMED = 5


@dataclass(frozen=True)
class Outcome:
    """What became of the command."""

    running: bool = False
    stopped: bool = False  # We ended it, or it ended after its verdict was in.
    failure: str | None = None  # how the command failed
    death: Death | None = None  # of the process that was killed first, if any
    holders: Mapping[int, Sequence[HolderGain]] = field(default_factory=dict)  # of drivers, by pid
    dropped: int = 0  # ranks that passed, and of which nothing is kept
    left_running: tuple[str, ...] = ()  # scripts in the background that have taken no step
    fault: str | None = None  # what went wrong in measuring
    no_steps: str = ""  # what to say if no process took a step
    launched_here: bool = True  # The watcher is not itself one rank of the job.


class _Group(NamedTuple):
    """The ranks of one distributed job that run here, or a process that trains alone."""

    size: int
    members: dict[int, RankState]  # by their ranks in the group


def assemble(
    base: Result,
    states: Sequence[RankState],
    settings: Settings,
    outcome: Outcome,
    timeline: Timeline,
    earlier: Result | None = None,
) -> Result:
    """Returns `base` with the job's verdict. `earlier` is the baseline's result, if any."""
    every_state = states
    states, notes = _without_restarts(states, settings)
    trouble = " ".join(filter(None, (_failure(states, outcome), outcome.fault)))
    states, more_notes = _without_bystanders(states, settings)
    notes += more_notes
    if outcome.left_running:
        names = ", ".join(outcome.left_running)
        notes.append(f"Still running in the background, unjudged: {names}.")
    if outcome.dropped:
        notes.append(f"{text.plural(outcome.dropped, 'earlier rank')} passed, and are not listed.")
    growing = {}
    if not outcome.fault:
        attempts = [state for state in every_state if state.launch]
        growing = whole_job.growing_processes(timeline, [*states, *attempts], settings)
    states = whole_job.with_the_machine(
        states, timeline, settings, [*growing.values()], outcome.stopped
    )
    result = replace(base, timeline=timeline.shown())
    if states:
        result = _of_the_ranks(result, states, settings, outcome, earlier, notes, trouble)
    else:
        message = f"{trouble} No step was counted." if trouble else outcome.no_steps
        result = replace(result, message=" ".join([message, *notes]))
    result = whole_job.with_growing_processes(result, growing, outcome.holders, timeline, settings)
    if (death := outcome.death) and trouble and not result.out_of_memory:
        pids = (death.track.pid, death.track.parent) if death.track else ()
        state = next((state for pid in pids for state in states if state.pid == pid), None)
        result = whole_job.with_a_death(result, death, state, timeline)
    return result


def _of_the_ranks(
    base: Result,
    states: Sequence[RankState],
    settings: Settings,
    outcome: Outcome,
    earlier: Result | None,
    notes: list[str],
    trouble: str,
) -> Result:
    reports_by_group, size = _reports_by_group(_groups(states), settings, outcome, earlier)
    reports = [report for group in reports_by_group for report in group]
    notes = notes + nodes.notes_on_other_nodes([report.result for report in reports], size)
    is_whole = len(states) >= size
    base = replace(
        base,
        step_is=" or ".join(filter(None, dict.fromkeys(s.recording.step_is for s in states))),
        environment=states[0].environment,
        world_size=None if is_whole else size,
    )
    reports = [_annotated(report, notes, trouble, outcome) for report in reports]
    return merge(base, reports, settings.ignore, reports_by_group if is_whole else [])


def _reports_by_group(
    groups: Sequence[_Group], settings: Settings, outcome: Outcome, earlier: Result | None
) -> tuple[list[list[RankReport]], int]:
    """Returns the reports of the ranks that should be here, and how many ranks there are in all."""
    reports_by_group, size = [], 0
    for group in groups:
        numbered = _numbered(group, first=size)
        reports = [_report(one, settings, outcome, earlier, len(groups) > 1) for one in numbered]
        absent = [size + rank for rank in range(group.size) if rank not in group.members]
        missing_here = (numbered[0].local_size or 0) - len(numbered)
        if outcome.launched_here and missing_here > 0:
            reports += map(nodes.absent, absent[:missing_here])
        reports_by_group.append(reports)
        size += group.size
    return reports_by_group, size


def _failure(states: Sequence[RankState], outcome: Outcome) -> str | None:
    """A rank's death counts even if the command ended well, as it does behind `| tee`."""
    dead = [state for state in states if state.failure and not outcome.stopped]
    failure = outcome.failure
    if dead and not failure:
        failure = f"{dead[0].script} (pid {dead[0].pid}) {dead[0].failure}."
        if not outcome.running:
            failure += " The command's exit status does not show that."
    if not failure and outcome.death and outcome.death.is_for_memory:
        failure = "The command's exit status does not show that."
    return failure


def _without_restarts(
    states: Sequence[RankState], settings: Settings
) -> tuple[list[RankState], list[str]]:
    """Keeps one attempt of each torchrun, and returns notes on those that were restarted."""
    kept, notes = [state for state in states if not state.launch], []
    for launch in dict.fromkeys(state.launch for state in states if state.launch):
        ranks = [state for state in states if state.launch == launch]
        if not (last := max(state.attempt for state in ranks)):
            kept += ranks
            continue
        chosen = _telling_attempt(ranks, last, settings)
        # What ended an earlier attempt is no failure, since the job recovered from it.
        failure = next((s.failure for s in ranks if s.attempt == last and s.failure), None)
        kept += (replace(state, failure=failure) for state in ranks if state.attempt == chosen)
        notes.append(
            f"torchrun restarted the job {text.plural(last, 'time')}. These are the figures of "
            f"attempt {chosen + 1}."
        )
    return kept, notes


def _telling_attempt(ranks: Sequence[RankState], last: int, settings: Settings) -> int:
    """Returns an attempt that leaked, or else the last that was long enough to be judged."""

    def weight(state: RankState) -> tuple[bool, bool, int]:
        decision = final_decision(state.recording, settings, died=state.attempt < last)
        return decision.leaks, decision.judgement is not Judgement.TOO_FEW, state.attempt

    return max(ranks, key=weight).attempt


def _without_bystanders(
    states: Sequence[RankState], settings: Settings
) -> tuple[list[RankState], list[str]]:
    """A launcher or a script that warms a model up is no rank, if there are real ones."""
    ranks, bystanders = list[RankState](), list[RankState]()
    for state in sorted(states, key=lambda state: state.began):
        recording = state.recording
        is_distributed = state.world_size > 1 and recording.step_is not in GUESSED_STEPS
        matters = recording.step_is == BY_OPTIMIZER or is_distributed or recording.out_of_memory
        if matters or final_decision(recording, settings).judgement is not Judgement.TOO_FEW:
            ranks.append(state)
        else:
            bystanders.append(state)
    if not (ranks and bystanders):
        return ranks or bystanders, []
    names = ", ".join(dict.fromkeys(state.script for state in bystanders))
    return ranks, [f"Not judged, as it took only a few steps: {names}."]


def _groups(states: Sequence[RankState]) -> list[_Group]:
    """Returns the distributed ones first, so that each node numbers them alike."""
    groups: list[_Group] = []
    for state in states:
        rank, size = state.rank or 0, state.world_size
        group = next((g for g in groups if g.size == size and rank not in g.members), None)
        if group is None:
            groups.append(group := _Group(size, {}))
        group.members[rank] = state
    return sorted(groups, key=lambda group: group.size == 1)


def _numbered(group: _Group, first: int) -> list[RankState]:
    """Numbers a group's ranks from `first` on."""
    numbered = []
    for rank, state in sorted(group.members.items()):
        setup = replace(state.recording.setup, rank=first + rank)
        numbered.append(replace(state, recording=replace(state.recording, setup=setup)))
    return numbered


def _report(
    state: RankState, settings: Settings, outcome: Outcome, earlier: Result | None, is_named: bool
) -> RankReport:
    recording, rank = state.recording, state.recording.setup.rank
    is_decided = state.status is Status.DECIDED
    is_cut_off = not (state.exited or is_decided or outcome.running or outcome.stopped)
    died = is_cut_off or bool(outcome.failure or state.failure)
    report = conclude(recording, settings, baseline.of_rank(earlier, rank, settings), died)
    result = report.result
    is_short = final_decision(recording, settings, died).judgement is Judgement.TOO_FEW
    if is_short and result.verdict == "error" and not recording.out_of_memory:
        result = replace(result, message=f"{result.message} With --step you choose what a step is.")
    if outcome.running and state.status is Status.MEASURING and not state.exited:
        result = _so_far(result, is_short)
    notes = list(result.notes)
    if outcome.stopped and not state.exited:
        notes.append(_what_was_seen(recording))
    if is_named:
        notes.append(f"Rank {rank} is {state.script} (pid {state.pid}).")
    notes += state.notes
    if is_cut_off:
        notes.append("This process did not end in order, so its last steps are missing.")
    placement = nodes.placement(recording.totals) if state.world_size > 1 else {}
    # The peers of a rank that ran out of memory are ended too, so that rank is the root cause.
    fault = 1 if recording.out_of_memory else None
    result = replace(result, notes=tuple(notes), placement=placement)
    return replace(report, result=result, fault=fault)


def _so_far(result: RankResult, is_short: bool) -> RankResult:
    """A job that may yet be killed has no pass, and its leak may still turn out to be a cache."""
    if result.verdict in ("leak", "over_peak"):
        return replace(result, confirmed=False, notes=(STILL_RUNNING, *result.notes))
    so_far = (
        result.message or f"In its {result.steps:,} steps so far, memory was within the budget."
    )
    message = STILL_RUNNING if is_short else f"{STILL_RUNNING}\n  {so_far}"
    notes = tuple(n for n in result.notes if n not in coverage.plain_pass_notes(result.steps))
    return replace(result, verdict="error", confirmed=False, message=message, notes=notes)


def _what_was_seen(recording: Recording) -> str:
    names = dict.fromkeys(map(phase_rules.name, recording.phases.phases))
    seen = " and ".join([*names][:_MOST_PHASES_NAMED]) or "its steps so far"
    return text.printable(f"It saw {seen}. Then it ended the job, so nothing later was measured.")


def _annotated(
    report: RankReport, notes: Sequence[str], trouble: str, outcome: Outcome
) -> RankReport:
    """A job that failed has a verdict only if that is a leak, and after a fault of ours none."""
    result = replace(report.result, notes=(*report.result.notes, *notes))
    if not trouble:
        return replace(report, result=result)
    if result.verdict == "leak" and not outcome.fault:
        return replace(report, result=replace(result, notes=(trouble, *result.notes)))
    until_then = result.message or f"In its {result.steps:,} steps, growth was within the budget."
    # A failed allocation is the first thing to say, as the command's failure follows from it.
    parts = (until_then, trouble) if report.out_of_memory else (trouble, until_then)
    of_a_pass = coverage.plain_pass_notes(result.steps)
    result = replace(
        result,
        verdict="error",
        confirmed=False,
        message="\n  ".join(parts),
        notes=tuple(note for note in result.notes if note not in of_a_pass),
    )
    return replace(report, result=result)
