"""Adds to a job's result what was read from outside: its peaks, its other processes, its death."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..phase_log import HolderGain
from ..recording import Room
from ..result import Forecast, Result
from ..settings import MB, Settings
from ..support import text
from ..timeline import Timeline, Track
from ..verdict import by_the_clock, forecast, post_mortem
from ..verdict.by_the_clock import Growth, Trial
from ..verdict.conclude import final_decision
from ..verdict.merge import finding_lines
from ..verdict.post_mortem import Death
from .journal import RankState

_A_READING_SECONDS = 0.2  # The reading that follows the last step may be the only one.
_SIDE_BY_SIDE_SHARE = 0.5  # Two ranks share the machine if they overlap for this share of one.
# A container is named as a process's growth if it weighs between these shares of that.
_HOLDER_SHARES = (0.4, 1.5)


def stepping_time(state: RankState) -> Trial:
    spans = [span for phase in state.recording.phases.phases for span in phase.spans]
    last = max((end for _, end in spans), default=state.began)
    return Trial(state.began, max(last, state.began), state.recording.steps)


def without_steps(timeline: Timeline, ranks: Sequence[RankState]) -> list[Track]:
    """Returns the processes that are no rank, and were not started by one."""
    counted = {state.pid for state in ranks}
    for track in sorted(timeline.tracks, key=lambda track: track.times[0]):
        if track.parent in counted:
            counted.add(track.pid)
    return [track for track in timeline.tracks if track.pid not in counted and not track.is_shared]


def growing_processes(
    timeline: Timeline, ranks: Sequence[RankState], settings: Settings
) -> dict[Track, Growth]:
    trials = by_the_clock.trials_of([stepping_time(state) for state in ranks])
    found = {t: by_the_clock.growth(t, trials, settings) for t in without_steps(timeline, ranks)}
    return {track: growth for track, growth in found.items() if growth}


def with_the_machine(
    ranks: Sequence[RankState],
    timeline: Timeline,
    settings: Settings,
    growing: Sequence[Growth],
    stopped: bool,
) -> list[RankState]:
    """Tells each rank what the job's other processes have and gain, and completes its peak."""
    times = [stepping_time(state) for state in ranks]
    rates = [_rate_per_second(state, settings) if len(ranks) > 1 else 0 for state in ranks]
    completed = []
    for state, own in zip(ranks, times, strict=True):
        beside = [n for n, other in enumerate(times) if other is not own and _overlap(own, other)]
        per_second = sum(rates[n] for n in beside) + sum(g.bytes_per_second for g in growing)
        recording = state.recording
        totals = replace(
            recording.totals,
            others_rate=per_second * (recording.totals.pace or 0),
            unseen_ranks=max(recording.setup.local_ranks - 1 - len(beside), 0),
        )
        recording = replace(
            recording, totals=totals, setup=replace(recording.setup, began=timeline.began)
        )
        current = replace(state, recording=recording)
        completed.append(_with_the_levels(current, own, timeline, state.exited or stopped))
    return completed


def with_growing_processes(
    result: Result,
    growing: Mapping[Track, Growth],
    holders: Mapping[int, Sequence[HolderGain]],
    timeline: Timeline,
    settings: Settings,
) -> Result:
    """Makes a leak of a process that takes no steps. `holders` are those that each has listed."""
    if not growing:
        return result
    track, growth = max(growing.items(), key=lambda pair: pair[1].bytes_per_second)
    least, most = (share * growth.gained for share in _HOLDER_SHARES)
    named = [one for one in holders.get(track.pid, ()) if least <= one.total <= most][:1]
    if any(holder.is_allowed for holder in named):
        return result
    findings = tuple(holder.finding for holder in named)
    left = _forecast(growth, timeline, settings)
    lines = [text.printable(growth.sentence)]
    if left:
        limit, wait = text.size(left.limit_mb * MB), text.duration(left.seconds_left or 0)
        lines.append(f"  At this pace the {limit} limit is reached in about {wait}.")
    lines += map(text.printable, finding_lines(findings))
    if not findings:
        lines.append("  To find the line, name a pass of its loop with --step FILE.py:LINE.")
    message = "\n".join(lines)
    if result.verdict == "leak":
        message = f"{result.message}\n\n{message}"
    elif result.message and result.ranks:
        message = f"{message}\n\n{result.message}"
    rate = growth.bytes_per_step and round(growth.bytes_per_step / 1000, 4)
    return replace(
        result,
        verdict="leak",
        confirmed=growth.is_confirmed or (result.verdict == "leak" and result.confirmed),
        message=message,
        findings=(*result.findings, *findings),
        host_mb_per_1k=max(rate, result.host_mb_per_1k or 0) if rate else result.host_mb_per_1k,
        peak_host_mb=max(result.peak_host_mb or 0, round(track.peak / MB, 3)),
        forecast=left or result.forecast,
    )


def with_a_death(
    result: Result, death: Death, state: RankState | None, timeline: Timeline
) -> Result:
    """Begins the message with how a process died. `state` is its own, or that of its parent."""
    recording = state.recording if state else None
    lines = "\n  ".join(post_mortem.sentences(death, recording, timeline.limit))
    message, findings = f"{lines}\n  {result.message}", result.findings
    if recording and not findings:
        findings = post_mortem.holders_of_the_growth(recording, "host")
        message = "\n".join([message, *map(text.printable, finding_lines(findings))])
    result = replace(result, message=message, findings=findings)
    if death.track and not result.ranks:
        result = replace(result, peak_host_mb=round(death.track.peak / MB, 3))
    if not death.is_for_memory:
        return result
    facts = post_mortem.facts(death, recording)
    has_grown = facts.cause == "growth" and bool(findings)
    return replace(result, out_of_memory=facts, verdict="leak" if has_grown else result.verdict)


def _overlap(own: Trial, other: Trial) -> bool:
    shared = min(own.end, other.end) - max(own.start, other.start)
    return shared >= _SIDE_BY_SIDE_SHARE * min(own.end - own.start, other.end - other.start) > 0


def _rate_per_second(state: RankState, settings: Settings) -> float:
    decision, pace = final_decision(state.recording, settings), state.recording.totals.pace
    if not pace or not forecast.gains_resident_memory(decision):
        return 0.0
    return forecast.resident_rate(decision.shapes) / pace


def _with_the_levels(
    state: RankState, time: Trial, timeline: Timeline, ended_in_order: bool
) -> RankState:
    recording, totals = state.recording, state.recording.totals
    _, levels = timeline.total.during((time.start + time.end) / 2, time.end + _A_READING_SECONDS)
    if len(levels):
        room = totals.host_room
        if timeline.capacity and timeline.limit:
            free = timeline.capacity - levels.max() - timeline.libraries
            room = min(room, Room(max(int(free), 0), timeline.limit))
        totals = replace(totals, job_resident=int(levels.max()), host_room=room)
    totals = replace(totals, job_peak=timeline.total.peak + timeline.libraries)
    track = timeline.track_of(state.pid)
    # Only the rank itself can leave what a diagnosis has taken out of its peak.
    if track and (not recording.was_diagnosed or (track.has_ended and not ended_in_order)):
        own = max(totals.peak_resident or 0, 0 if ended_in_order else track.peak)
        totals = replace(
            totals, peak_resident=own, family_peak=track.family_peak + totals.libraries
        )
    return replace(state, recording=replace(recording, totals=totals))


def _forecast(growth: Growth, timeline: Timeline, settings: Settings) -> Forecast | None:
    given = settings.host_limit_mb and settings.host_limit_mb * MB
    if not (timeline.limit and timeline.capacity) or given == float("inf"):
        return None
    free = max((given or timeline.capacity) - timeline.total.peak - timeline.libraries, 0)
    steps = int(free / growth.bytes_per_step) if growth.bytes_per_step else None
    seconds = round(free / growth.bytes_per_second, 1)
    return Forecast("host", round((given or timeline.limit) / MB, 3), steps, seconds)
