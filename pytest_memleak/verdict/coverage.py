"""Works out which events a run can cover and which it did, and says so.

An *event* is something that the code will do later, such as an evaluation. A run *covers* one that
recurs if it sees it often enough to fit a line, and a single one if it comes before the window.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..recording import Event, Loop, RunExtension, Setup
from ..settings import PERIODS_COVERED, Settings
from ..support import text
from ..support.keywords import named, use
from .decide import Shapes
from .fit import PERIODS_IN_WINDOW, WINDOW_OPENS
from .messages import seconds_for
from .schedule import Schedule

_MOST_NAMED = 3  # events in one message
# A random event counts with this many times its mean wait, so that 49 of 50 windows hold one.
_WAITS_BY_CHANCE = 2
# An event that lies this close to the step at which a buffer is full is that buffer's limit.
_SAME_STEP_TOLERANCE = 0.02


class _Layout(NamedTuple):
    """How a run is extended to cover some events, and the steps that it then takes in all."""

    extension: RunExtension
    steps: int


def extension(
    events: Iterable[Event], settings: Settings, setup: Setup, done: int, most: float
) -> RunExtension:
    """Extends a run of `done` steps for as many events as fit into `most`, the cheapest first."""
    base = Schedule.of(settings, setup)
    most = min(most, base.warmup + base.max_steps)
    taken: list[Event] = []
    for event in sorted(events, key=lambda event: _layout([event], base).steps):
        # If it cannot be seen often enough but has come once, the window can open after that.
        once, has_come = Event("", 0, "", event.first), event.first <= done
        if _layout([*taken, event], base).steps <= most:
            taken.append(event)
        elif has_come and setup.loop is Loop.OURS and _layout([*taken, once], base).steps <= most:
            taken.append(once)
    return _layout(taken, base).extension


def missed(shapes: Shapes) -> list[Event]:
    """Returns the events at which the run would have missed a leak, the earliest first."""
    events = sorted(shapes.recording.events, key=lambda event: event.first)
    return [event for event in events if _matters(event, shapes) and not _covered(event, shapes)]


def pass_note(shapes: Shapes) -> str:
    """Says how far a pass looked. The sentence belongs to no other verdict."""
    recording = shapes.recording
    covered = [event for event in recording.events if _covered(event, shapes) and event.period != 1]
    if covered:
        covered.sort(key=lambda event: -(event.period or event.first))
        return f"{_saw(recording.steps)}, and covered {_listed(covered, with_source=False)}."
    only_steps, nothing_later = plain_pass_notes(recording.steps)
    return nothing_later if recording.looked and not recording.events else only_steps


def plain_pass_notes(steps: int) -> tuple[str, str]:
    """Returns the two forms of `pass_note` that name no event."""
    return f"{_saw(steps)}.", f"{_saw(steps)}, and found nothing later in the code."


def advice(shapes: Shapes) -> Iterator[str]:
    """Yields the message of the check `event-not-covered`, if an event was missed."""
    if not shapes.recording.out_of_memory and (events := missed(shapes)):
        yield text.printable(
            f"The run took {shapes.recording.steps:,} steps, too few to rule out a leak at "
            f"{_listed(events, with_source=True)}. {_how_to_cover(events, shapes)}, "
            "or make it come sooner."
        )


def _cycle(event: Event) -> int:
    """Returns the steps in which the event can be relied on to recur, or 0 if it does not."""
    return (event.period or 0) * (_WAITS_BY_CHANCE if event.by_chance else 1)


def _begins(event: Event) -> int:
    """Returns the step from which the run is as it will stay."""
    return event.first - (event.period or 0)


def _layout(events: list[Event], base: Schedule) -> _Layout:
    period, base_period = max(map(_cycle, events), default=0), base.period or 0
    if PERIODS_IN_WINDOW * period <= (1 - WINDOW_OPENS) * base.min_steps or period <= base_period:
        period = 0  # the window holds enough of them as it is
    least = max(base.min_steps, PERIODS_COVERED * period)
    opens = min(WINDOW_OPENS * least, least - PERIODS_IN_WINDOW * max(period, base_period))
    begins = max(map(_begins, events), default=0)
    start = begins - period if begins > base.warmup + opens else 0
    return _Layout(RunExtension(period, start), max(start, base.warmup) + least)


def _covered(event: Event, shapes: Shapes) -> bool:
    if not event.period:
        return event.first <= shapes.start + 1
    steps, begins, cycle = shapes.recording.steps, _begins(event), _cycle(event)
    measured = steps - max(begins, shapes.schedule.warmup)
    fitted = steps - max(begins, shapes.start)
    return measured >= PERIODS_COVERED * cycle or fitted >= PERIODS_IN_WINDOW * cycle


def _matters(event: Event, shapes: Shapes) -> bool:
    """Whether a leak could hide at the event. None can at a job's end, or at a proven limit."""
    recording = shapes.recording
    if event.first <= 0 or event.period == 1:
        return False
    has_run_out = shapes.schedule.open_ended and event.first == recording.steps + 1
    if has_run_out or (event.perhaps_the_end and recording.setup.loop is not Loop.OURS):
        return False
    limits = (exemption.full_at for exemption in recording.exemptions if exemption.full_at)
    is_a_limit = any(math.isclose(event.first, at, rel_tol=_SAME_STEP_TOLERANCE) for at in limits)
    return bool(event.period) or not is_a_limit


def _how_to_cover(events: list[Event], shapes: Shapes) -> str:
    recording, settings = shapes.recording, shapes.settings
    base = Schedule.of(settings, recording.setup)
    covered = [event for event in recording.events if event.period and _covered(event, shapes)]
    steps = _layout([*events[:_MOST_NAMED], *covered], base).steps - base.warmup
    keywords = {}
    if steps > base.max_steps and not base.open_ended:
        keywords["steps" if settings.steps else "max_steps"] = steps
    if base.adaptive and (seconds := seconds_for(steps, shapes)) > settings.max_seconds:
        keywords["max_seconds"] = seconds
    to_set = use(**keywords)
    if recording.setup.loop is Loop.OURS:
        return to_set or f"Raise {named('max_seconds')}"
    longer = f"Run the loop for {steps:,} steps"
    return f"{longer} and {to_set[0].lower()}{to_set[1:]}" if to_set else longer


def _saw(steps: int) -> str:
    return f"This pass saw {steps:,} steps"


def _listed(events: list[Event], with_source: bool) -> str:
    """Names the events. Of those that come at the same steps, the first stands for all."""
    distinct: dict[str, Event] = {}
    for event in events:
        distinct.setdefault(_when(event), event)
    named = []
    for when, event in list(distinct.items())[:_MOST_NAMED]:
        detail = f"{event.source.removesuffix(':')}, {when}" if with_source else when
        named.append(f"{event.file}:{event.line} ({detail})")
    if len(distinct) > _MOST_NAMED:
        named.append(f"and {len(distinct) - _MOST_NAMED} more")
    return "; ".join(named)


def _when(event: Event) -> str:
    if event.seconds:
        return f"after {text.duration(event.seconds)}, or about {text.about(event.first)} steps"
    if event.by_chance:
        return f"about once in {text.about(event.period or 0)} steps"
    if not event.period:
        return f"at step {event.first:,}"
    every = f"every {event.period:,} steps"
    starts_late = _begins(event) > event.period
    return f"{every} from step {event.first:,}" if starts_late else every
