"""Says what a process was doing when it was killed, and how its memory had moved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..phase_log import TRAIN, PhaseRecord, SourceLine
from ..recording import Recording
from ..result import Finding, MemoryFailure
from ..settings import MB
from ..support import text
from ..timeline import Track
from . import phase_rules

_RISE_BYTES = 20_000_000  # Memory that moves by less than this, or this share, stands still.
_RISE_SHARE = 0.05
_SUDDEN_SECONDS = 2.0
_FROM_THE_BOTTOM = 0.02  # A rise began at the last reading that lay within this share of it.


@dataclass(frozen=True)
class Death:
    """A process that did not end by itself."""

    who: str  # as in "train.py (pid 12)"
    how: str  # completes "The process ..."
    is_for_memory: bool  # The kernel counted a kill for memory as the process vanished.
    track: Track | None
    line: SourceLine | None = None  # that it was seen running, shortly before


def is_beside_the_steps(phase: PhaseRecord) -> bool:
    """Whether a phase's last run has taken none of the measurement's steps."""
    run = phase.recent[-1] if phase.recent else None
    return phase.kind != TRAIN and run is not None and run.last_step == run.first_step


def during(phase: PhaseRecord, running: SourceLine | None) -> str:
    """Says when something happened. Only a phase's own line shows that its loop had not ended."""
    is_in_it = running is not None and phase.line is not None and running[:2] == phase.line[:2]
    return f"during {'' if is_in_it else 'or after '}{phase_rules.name(phase)}"


def sentences(death: Death, recording: Recording | None, limit: int | None) -> Iterator[str]:
    """Yields what happened, where, how memory had moved, and the cause as far as it is shown."""
    how = "was killed for memory" if death.is_for_memory else death.how
    phase = recording.phases.last_phase if recording else None
    yield f"{death.who} {how}{f', {during(phase, death.line)}' if phase else ''}."
    yield from last_seen(recording, death.track, death.line)
    if death.is_for_memory:
        of_limit = f" The limit was {text.size(limit)}." if limit else ""
        yield f"The kernel's count of such kills rose as it ended.{of_limit}"
        has_grown = _cause(death, recording) == "growth"
        yield (
            "The cause is that growth."
            if has_grown
            else "No lasting growth was seen before, so what it needed at that moment did not fit."
        )
    elif "SIGKILL" in death.how:
        yield "The kernel counted no kill for memory here, so it is not known who sent the signal."


def last_seen(
    recording: Recording | None, track: Track | None, line: SourceLine | None
) -> Iterator[str]:
    phase = recording.phases.last_phase if recording else None
    if line:
        yield text.printable(f"It was last seen running {line} ({line.source}).")
    if recording and phase and is_beside_the_steps(phase):
        run = phase.recent[-1]
        since = f", after step {run.first_step:,} of the training" if run.first_step else ""
        gained = "".join(
            f" That loop had gained {text.size(run.gain_in_the_loop(side))} of {name} memory."
            for side, name in (("host", "host"), ("cuda", "CUDA"))
            if phase_rules.grows_all_along(run, side)
        )
        yield f"It had taken at least {text.plural(run.steps, 'step')} there{since}.{gained}"
    if track and len(track.times):
        yield _movement(track, _since(recording))


def facts(death: Death, recording: Recording | None) -> MemoryFailure:
    phase = recording.phases.last_phase if recording else None
    line = death.line or (phase.line if phase else None)
    return MemoryFailure(
        cause=_cause(death, recording),
        allocated_mb=round(death.track.peak / MB, 3) if death.track else None,
        rank=recording.setup.rank if recording else None,
        step=recording.steps if recording else None,
        phase=phase.kind if phase else None,
        file=line.file if line else None,
        line=line.line if line else None,
    )


def holders_of_the_growth(recording: Recording, side: str) -> tuple[Finding, ...]:
    """Returns what the last inventories or the last diagnosis have found to be growing."""
    phase = recording.phases.last_phase
    if phase and is_beside_the_steps(phase):
        change = phase.recent[-1].changes.get(side)
        is_growing = phase_rules.grows_all_along(phase.recent[-1], side)
        holders = change.holders if change and is_growing else ()
        return tuple(
            replace(
                one.finding,
                holds=f"{one.finding.holds}, when it was last counted",
                rank=recording.setup.rank,
            )
            for one in holders
        )
    return recording.explanation.findings if recording.explanation.is_current else ()


def _since(recording: Recording | None) -> float:
    """Returns when the first phase began. What a process loads before that is no growth."""
    phases = recording.phases.phases if recording else ()
    return min((phase.spans[0][0] for phase in phases if phase.spans), default=0.0)


def _last_rise(track: Track, since: float) -> tuple[float, float, float] | None:
    """Returns the bytes before and after the rise that its readings end with, and its seconds."""
    times, values = track.during(since, track.times[-1])
    alive = values > 0
    times, values = times[alive], values[alive]
    if not len(values):
        return None
    top = int(len(values) - 1 - values[::-1][:3].argmax())  # A dying process gives memory back.
    rise = values[top] - values[: top + 1].min()
    if rise < max(_RISE_BYTES, _RISE_SHARE * values[top]):
        return None
    low = values[: top + 1] <= values[top] - (1 - _FROM_THE_BOTTOM) * rise
    start = int(low.nonzero()[0][-1])
    return float(values[start]), float(values[top]), float(times[top] - times[start])


def _movement(track: Track, since: float) -> str:
    peak = f"Its peak, with its libraries, was {text.size(track.peak)}." if track.peak else ""
    if rise := _last_rise(track, since):
        before, after, seconds = rise
        return (
            f"Its resident memory had grown from {text.size(before)} to {text.size(after)} in its "
            f"last {text.duration(seconds)}. {peak}"
        ).strip()
    level = text.size(track.resident[-3:].max())
    return f"Its resident memory was not rising when it was last read, at {level}. {peak}".strip()


def _cause(death: Death, recording: Recording | None) -> str:
    phase = recording.phases.last_phase if recording else None
    run = phase.recent[-1] if phase and phase.recent else None
    has_gained = run is not None and run.gain_in_the_loop("host") >= _RISE_BYTES
    if run and has_gained and phase_rules.grows_all_along(run, "host"):
        return "growth"
    rise = _last_rise(death.track, _since(recording)) if death.track else None
    return "growth" if rise and rise[2] > _SUDDEN_SECONDS else "does-not-fit"
