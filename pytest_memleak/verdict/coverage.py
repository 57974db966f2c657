"""Which events a run can cover, which it did cover, and what to say of the others."""

import math
from collections.abc import Iterable, Iterator

from ..recording import Event, Loop, RunExtension, Setup
from ..settings import PERIODS_COVERED, Settings
from ..support import text
from .decide import Shapes
from .fit import WINDOW_OPENS
from .schedule import Schedule

_NAMED = 3
_TIMES_BY_CHANCE = 2  # its mean wait, so that all but 1 run in 50 have it in their window


def extension(
    events: Iterable[Event], settings: Settings, setup: Setup, done: int, most: float
) -> RunExtension:
    """For as many events as fit into `most` steps in all, the cheapest first."""
    base = Schedule.of(settings, setup)
    most = min(most, base.warmup + base.max_steps)
    taken: list[Event] = []
    for event in sorted(events, key=lambda event: _layout([event], base)[1]):
        # If it cannot be seen three times but has come once, the window opens after that.
        once = [Event("", 0, "", event.first)] * (event.first <= done and setup.loop is Loop.OURS)
        fitting = (one for one in (event, *once) if _layout([*taken, one], base)[1] <= most)
        taken += [*fitting][:1]
    return _layout(taken, base)[0]


def _cycle(event: Event) -> int:
    return (event.period or 0) * (_TIMES_BY_CHANCE if event.by_chance else 1)


def _begins(event: Event) -> int:
    """The step from which the run is as it will stay."""
    return event.first - (event.period or 0)


def _layout(events: list[Event], base: Schedule) -> tuple[RunExtension, int]:
    """With the steps that it takes in all."""
    period = max(map(_cycle, events), default=0)
    if 2 * period <= (1 - WINDOW_OPENS) * base.min_steps or period <= (base.period or 0):
        period = 0  # the window holds two of them as it is
    least = max(base.min_steps, PERIODS_COVERED * period)
    opens = min(WINDOW_OPENS * least, least - 2 * max(period, base.period or 0))
    begins = max(map(_begins, events), default=0)
    start = begins - period if begins > base.warmup + opens else 0
    return RunExtension(period, start), max(start, base.warmup) + least


def _covered(event: Event, shapes: Shapes) -> bool:
    steps, opens = shapes.recording.steps, shapes.start
    if event.period:
        begins, cycle = _begins(event), _cycle(event)
        thrice = steps - max(begins, shapes.schedule.warmup) >= PERIODS_COVERED * cycle
        return thrice or steps - max(opens, begins) >= 2 * cycle
    return event.first <= opens + 1


def missed(shapes: Shapes) -> list[Event]:
    """A limit that was shown to end some growth is no loose end, and neither is a job's end."""
    recording = shapes.recording
    bounds = [exemption.full_at for exemption in recording.exemptions if exemption.full_at]
    return [
        event
        for event in sorted(recording.events, key=lambda event: event.first)
        if not _covered(event, shapes) and event.first > 0 and event.period != 1
        if not (event.perhaps_the_end and recording.setup.loop is not Loop.OURS)
        if event.period or not any(math.isclose(event.first, at, rel_tol=0.02) for at in bounds)
    ]


def seen(shapes: Shapes) -> str:
    """For a pass."""
    recording = shapes.recording
    covered = [e for e in recording.events if _covered(e, shapes) and e.period != 1]
    covered.sort(key=lambda event: -(event.period or event.first))
    said = f"This pass saw {recording.steps:,} steps"
    if covered:
        return f"{said}, and covered {_listed(covered, with_source=False)}."
    if recording.events or not recording.looked:
        return f"{said}."
    return f"{said}, and found nothing later in the code."


def advice(shapes: Shapes) -> Iterator[str]:
    """The message of `event-not-covered`, if there is one."""
    if not (events := missed(shapes)):
        return
    recording, settings = shapes.recording, shapes.settings
    base = Schedule.of(settings, recording.setup)
    covered = [event for event in recording.events if event.period and _covered(event, shapes)]
    steps = _layout([*events[:_NAMED], *covered], base)[1] - base.warmup
    remedies = [f"Run the loop for {steps:,} steps"] * (recording.setup.loop is not Loop.OURS)
    if base.adaptive or settings.steps:
        wanted = [f"`{'steps' if settings.steps else 'max_steps'}={steps}`"] * (
            steps > base.max_steps
        )
        seconds = math.ceil(1.5 * steps * (recording.totals.pace or 0))
        wanted += [f"`max_seconds={seconds}`"] * (base.adaptive and seconds > settings.max_seconds)
        remedies += [f"Set {' and '.join(wanted)}"] * bool(wanted)
    first, *others = remedies or ["Raise `max_seconds`"]
    yield text.printable(
        f"The run took {recording.steps:,} steps, so it would miss a leak at "
        f"{_listed(events, with_source=True)}. {' and '.join([first, *map(str.lower, others)])}, "
        "or make it come sooner in the test."
    )


def _listed(events: list[Event], with_source: bool) -> str:
    events = [*{_when(event): event for event in reversed(events)}.values()][::-1]
    named = [
        f"{event.file}:{event.line} ({f'{event.source}, ' * with_source}{_when(event)})"
        for event in events[:_NAMED]
    ]
    return "; ".join(named) + f"; and {len(events) - _NAMED} more" * (len(events) > _NAMED)


def _when(event: Event) -> str:
    if event.seconds:
        return f"after {text.duration(event.seconds)}, or about {text.about(event.first)} steps"
    if event.by_chance:
        return f"about once in {text.about(event.period or 0)} steps"
    if not event.period:
        return f"at step {event.first:,}"
    late = event.first > 2 * event.period
    return f"every {event.period:,} steps" + f" from step {event.first:,}" * late
