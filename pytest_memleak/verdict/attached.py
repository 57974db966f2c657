"""Judges whether a job that was only read from outside reaches its limit within some hours."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..result import Forecast, Result
from ..settings import MB
from ..support import text
from ..timeline import Array, Timeline, Track
from . import post_mortem
from .by_the_clock import HOUR
from .fit import BINS, Line
from .shape import Shape

_MOST_LISTED = 12  # processes
_LONGER_BY = 5  # A reading that leaves the verdict open is advised to be this many times as long.
_WORST_FIRST = ("leak", "inconclusive", "pass")


@dataclass(frozen=True)
class Job:
    """What was read."""

    timeline: Timeline
    gpu_rooms: Mapping[int, tuple[int, int]]  # the free bytes and all, on each process's GPU
    unread_gpus: str
    has_ended: bool
    killed_for_memory: Track | None
    next_time: str  # the command that would find the line


class _Outlook(NamedTuple):
    """How one kind of memory approaches its limit."""

    side: str
    subject: str
    line: Line  # per second
    free: float
    limit: float

    def verdict(self, seconds: float) -> str:
        if self.line.low * seconds >= self.free:
            return "leak"
        return "pass" if self.line.high * seconds < self.free else "inconclusive"

    def seconds_left(self) -> float:
        return self.free / self.line.rate if self.line.low > 0 else math.inf


def judge(base: Result, job: Job, hours: float, limit_mb: float | None) -> Result:
    """Returns `base` with a verdict, whose message lists each process's growth."""
    timeline, total = job.timeline, job.timeline.total
    peak = round((total.peak + timeline.libraries) / MB, 3)
    gpu_peak = max((float(track.gpu.max(initial=0)) for track in timeline.tracks), default=0)
    result = replace(
        base,
        timeline=timeline.shown(),
        peak_host_mb=peak,
        peak_cuda_mb=round(gpu_peak / MB, 3) or None,
    )
    if job.has_ended or job.killed_for_memory or len(total.times) < 2 * BINS:
        return _cut_short(result, job)
    outlooks = list(_outlooks(job, limit_mb))
    worst = min(
        outlooks, key=lambda o: (_WORST_FIRST.index(o.verdict(hours * HOUR)), o.seconds_left())
    )
    verdict, seconds = worst.verdict(hours * HOUR), float(np.ptp(total.times))
    lines = [*_sentences(worst, verdict, hours, seconds), *_processes(job)]
    if job.unread_gpus:
        lines.append(f"GPU memory was not measured: {job.unread_gpus}.")
    if verdict != "pass":
        lines.append(f"To find the line, start the job next time with: {job.next_time}")
    left = worst.seconds_left()
    forecast = Forecast(worst.side, round(worst.limit / MB, 3), None, round(min(left, 1e12), 1))
    return replace(
        result,
        verdict=verdict,
        confirmed=verdict == "pass",  # A cache that is still filling looks like a leak from here.
        message="\n  ".join(map(text.printable, lines)),
        forecast=forecast if left < math.inf else None,
    )


def trend(times: Array, values: Array) -> Line:
    """Returns the growth per second, with an interval that allows for a jump to come again."""
    x = times - times[0]
    shape = Shape(x, values, 0.0)
    line = shape.drift
    if not math.isfinite(line.margin):
        return line
    # The fit is blind to a jump near either end, but the lowest levels there are not.
    edge = x[-1] / BINS
    from_end_to_end = (values[x >= x[-1] - edge / 2].min() - values[x <= edge].min()) / x[-1]
    return line._replace(margin=max(line.margin, float(from_end_to_end) - line.rate))


def _outlooks(job: Job, limit_mb: float | None) -> Iterator[_Outlook]:
    timeline, total = job.timeline, job.timeline.total
    limit = limit_mb * MB if limit_mb else timeline.limit or math.inf
    capacity = limit if limit_mb else timeline.capacity or limit
    free = max(capacity - total.resident[-BINS:].max() - timeline.libraries, 0)
    line = trend(total.times, total.resident)
    yield _Outlook("host", "The job's resident memory", line, free, min(limit, 1e18))
    for pid, (gpu_free, gpu_total) in job.gpu_rooms.items():
        if (track := timeline.track_of(pid)) and len(track.times) >= BINS:
            subject = f"The GPU memory of {track.name} (pid {pid})"
            yield _Outlook("cuda", subject, trend(track.times, track.gpu), gpu_free, gpu_total)


def _sentences(worst: _Outlook, verdict: str, hours: float, seconds: float) -> Iterator[str]:
    yield f"{worst.subject} grows {_per_hour(worst.line)}, by {text.duration(seconds)} of readings."
    limit, horizon = f"the {text.size(worst.limit)} limit", f"{hours:g} hour{'s' * (hours != 1)}"
    if (left := worst.seconds_left()) < math.inf:
        yield f"At this rate {limit} is reached in about {text.duration(left)}."
    if verdict == "pass":
        yield f"It does not reach {limit} within {horizon}. A rarer gain would not have shown."
    elif verdict == "leak":
        yield f"That is within {horizon}, unless the growth is a cache that fills before then."
    else:
        yield (
            f"It may or may not reach {limit} within {horizon}. Read it for longer, as with "
            f"--seconds {text.about(_LONGER_BY * seconds).replace(',', '')}."
        )


def _processes(job: Job) -> Iterator[str]:
    tracks = [track for track in job.timeline.tracks if len(track.times) >= BINS]
    lines = {track: trend(track.times, track.resident) for track in tracks}
    tracks.sort(key=lambda track: -lines[track].rate)
    for track in tracks[:_MOST_LISTED]:
        line = f"- {track.name} (pid {track.pid}): host {text.size(track.resident[-1])}, "
        line += _per_hour(lines[track])
        if track.gpu.any():
            line += f"; GPU {text.size(track.gpu[-1])}, {_per_hour(trend(track.times, track.gpu))}"
        yield line + ("; it has ended" if track.has_ended else "")
    if len(tracks) > _MOST_LISTED:
        yield f"- and {len(tracks) - _MOST_LISTED:,} more, which grow less"


def _per_hour(line: Line) -> str:
    rate, low, high = (text.number(v * HOUR / MB) for v in (line.rate, line.low, line.high))
    return f"{rate} MB per hour" + (f" ({low} to {high})" if math.isfinite(line.margin) else "")


def _cut_short(result: Result, job: Job) -> Result:
    timeline = job.timeline
    if victim := job.killed_for_memory:
        death = post_mortem.Death(f"{victim.name} (pid {victim.pid})", "", True, victim)
        lines = [*post_mortem.sentences(death, None, timeline.limit)]
        result = replace(result, out_of_memory=post_mortem.facts(death, None))
    elif job.has_ended:
        largest = max(timeline.tracks, key=lambda track: track.peak, default=None)
        lines = ["The job ended while it was read.", *post_mortem.last_seen(None, largest, None)]
    else:
        return replace(result, message="There were too few readings for a trend. Raise --seconds.")
    lines.append(f"To find the line, start the job next time with: {job.next_time}")
    return replace(result, message="\n  ".join(map(text.printable, lines)))
