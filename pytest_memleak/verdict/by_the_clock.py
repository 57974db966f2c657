"""Judges processes that take no steps, such as a sweep's driver, by their resident memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..settings import MB, Settings
from ..support import text
from ..support.keywords import named
from ..timeline import Track
from .fit import BINS, WINDOW_OPENS
from .shape import TAIL, Shape

HOUR = 3600
# Resident memory moves by megabytes while malloc finds its size, so it takes this much to fail.
_PROOF_BYTES, _LEAST_GAIN_OF_A_TRIAL = 25_000_000, 4_000_000
_SHORTEST_SECONDS = 3.0  # A process that starts up grows for about this long.
_LAST_TRIALS = 3


class Trial(NamedTuple):
    """The time in which one process, or several side by side, took steps."""

    start: float
    end: float
    steps: int


class Growth(NamedTuple):
    """A process that keeps ever more."""

    sentence: str
    gained: float
    bytes_per_second: float
    bytes_per_step: float | None
    is_confirmed: bool


def trials_of(spans: Sequence[Trial]) -> list[Trial]:
    """Joins the times of ranks that ran side by side."""
    trials: list[Trial] = []
    for span in sorted(spans):
        if trials and span.start < trials[-1].end:
            start, end, steps = trials[-1]
            trials[-1] = Trial(start, max(end, span.end), max(steps, span.steps))
        else:
            trials.append(span)
    return trials


def growth(track: Track, trials: Sequence[Trial], settings: Settings) -> Growth | None:
    """Returns the leak of a process, if it has one."""
    if settings.host_budget == math.inf or len(track.times) <= 1:
        return None
    within = [trial for trial in trials if track.times[0] <= trial.start <= track.times[-1]]
    who = f"{track.name} (pid {track.pid}) takes no steps, and its resident memory grows"
    if len(within) > 1 and (found := _at_each_trial(track, within, settings, who)):
        return found
    return _all_along(track, trials, settings, who)


def _at_each_trial(
    track: Track, trials: Sequence[Trial], settings: Settings, who: str
) -> Growth | None:
    # The lowest level from a trial's start on is free of what the process only handles for a while.
    starts = np.interp([trial.start for trial in trials], track.times, track.resident)
    levels = np.minimum.accumulate(starts[::-1])[::-1]
    is_confirmed = len(trials) >= _LAST_TRIALS
    if not is_confirmed:  # Then the second gain can show only after the last trial.
        levels = np.append(levels, track.during(trials[-1].end, math.inf)[1].max(initial=0))
    gains = np.diff(levels)[-_LAST_TRIALS:]
    steps = np.median([trial.steps for trial in trials])
    total = levels[-1] - levels[0]
    least = max(
        settings.budget_on("host") * steps, min(_LEAST_GAIN_OF_A_TRIAL, total / len(levels))
    )
    if total < _PROOF_BYTES or gains.min() < least / 2 or gains.min() < gains.max() / 4:
        return None
    each = float(gains.mean())
    seconds = (trials[-1].start - trials[0].start) / (len(trials) - 1)
    sentence = (
        f"{who} by about {text.size(each)} with each process that trains: {text.size(total)} over "
        f"{len(trials):,} of them."
    )
    return Growth(sentence, total, each / seconds, each / max(steps, 1), is_confirmed)


def _all_along(
    track: Track, trials: Sequence[Trial], settings: Settings, who: str
) -> Growth | None:
    """Beside a training, steady growth is a leak. Before or after one, it may be data."""
    start, end = track.times[0], track.times[-1]
    beside = [trial for trial in trials if trial.start < end and trial.end > start]
    if beside:
        start, end = max(start, beside[0].start), min(end, beside[-1].end)
    times, values = track.during(start, end)
    times, values = times[values > 0], values[values > 0]
    if len(times) < 2 * BINS or times[-1] - times[0] < _SHORTEST_SECONDS:
        return None
    x = times - times[0]
    shape = Shape(x, values, WINDOW_OPENS * x[-1])
    rate, gained = shape.drift.rate, values[-3:].max() - values[0]
    goes_on = values[-3:].max() - values[x <= (1 - TAIL) * x[-1]].max() > rate * TAIL * x[-1] / 4
    if not (shape.steady and goes_on and shape.growth >= _PROOF_BYTES):
        return None
    sentence = (
        f"{who} {text.size(rate * HOUR)} an hour: {text.size(gained)} in {text.duration(x[-1])}."
    )
    if beside:
        per_step = (
            rate * sum(t.end - t.start for t in beside) / max(sum(t.steps for t in beside), 1)
        )
        is_over = per_step > settings.budget_on("host")
        return Growth(sentence, gained, rate, per_step, True) if is_over else None
    if not trials:
        return Growth(sentence, gained, rate, None, False)
    if gained <= settings.max_bounded_mb * MB:
        return None
    how = f"If it only collects data and you have the memory, raise {named('max_bounded_mb')}."
    return Growth(f"{sentence} {how}", gained, rate, None, False)
