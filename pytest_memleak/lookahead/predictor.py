"""Chooses the steps to trace, and turns what they show into events."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..recording import Event
from ..support import debug
from ..tracing import source
from .conditions import Condition, Kind
from .recorder import Step, StepRecorder, Visit
from .syntax import names_in
from .timing import Timing, Trend, steps_per_epoch
from .values import RandomDraw, Reading, is_number

# A look is a few evenly spaced steps that are traced and then compared.
FIRST_LOOK = range(3, 7)  # A job's first two steps are unlike the rest.
_LATER_LOOK_STEPS = 3  # Three readings are the fewest that show a line.
_LONG_PERIOD = 40  # Of a longer one, only two passes are traced, as the run may end with the third.
_MAX_TRACED_STEPS = 32  # in one run
_INNER_LOOP_VISITS = 8  # A condition that a step passes more often is in an inner loop.
_NAME_OF_A_CAPACITY = re.compile(r"(?i).*(cap|size|len|limit|full|items|entries|keep|window)")
_MIN_STEP_SECONDS = 1e-9  # A coarse clock may have measured no time at all.


class Limit(NamedTuple):
    """A line that may limit a container from some step on, such as `if len(items) > 1000:`."""

    event: Event
    file: str
    lines: range  # those of its function
    touched: frozenset[int]  # the ids of the objects that it reads
    length: int | None  # If it tests a length, this is what the length will be at the event.
    steers: frozenset[str] | None  # the names in its statement; None if it reads like a limit


class EventPredictor:
    """Traces a few steps of a run, and predicts the events that come later.

    Its driver counts steps. Whenever the count has reached `due`, the driver calls `pause` to end
    the tracing of the last step, does its own work, and calls `between`. That learns from each look
    that is complete, and begins to trace if the next step belongs to a look. `due` is negative once
    no look is left. `changes` rises whenever `events` has news. `close` may come at any time.
    """

    def __init__(self, root: Path, again: bool) -> None:
        """Files are named relative to `root`.

        With `again`, each event is traced when it comes, to find those that only it leads to.
        """
        self.due = FIRST_LOOK[0] - 1
        self.changes = 0
        self._root, self._looks_again = root, again
        self._recorder = StepRecorder()
        self._pending_looks = [FIRST_LOOK]
        self._all_looks = {FIRST_LOOK}
        self._steps: dict[int, Step] = {}  # the recorded steps of the pending looks, by number
        # One line may serve several triggers in a loop, so each visit in a step has its own events.
        self._events: dict[tuple[Condition, int], list[Event]] = {}
        self._limits: dict[Condition, Limit] = {}

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences for the report about what may have been missed."""
        return tuple(self._recorder.notes)

    @property
    def limits(self) -> list[Limit]:
        """The lines that may limit a container. Diagnosis matches them with what has grown."""
        return list(self._limits.values())

    def events(self, step_seconds: float) -> tuple[Event, ...]:
        """Returns the events found so far. Those of the clock are put in steps at this pace."""

        def in_steps(event: Event) -> Event:
            if not event.seconds:
                return event
            steps = math.ceil(event.seconds / max(step_seconds, _MIN_STEP_SECONDS))
            return replace(event, first=steps, period=steps)

        found = (in_steps(event) for events in self._events.values() for event in events)
        return tuple(dict.fromkeys(found))

    def pause(self) -> None:
        """Stops tracing until the next call of `between`."""
        self._recorder.stop()

    def close(self) -> None:
        """Stops tracing for good. What has been found stays available."""
        self._recorder.stop()
        self._pending_looks.clear()
        self._steps.clear()
        self.due = -1

    def between(self, done: int) -> None:
        """Learns from the first `done` steps, and traces the next if it belongs to a look."""
        self._finish_looks(done)
        wanted = {number for look in self._pending_looks for number in look}
        self._steps = {number: step for number, step in self._steps.items() if number in wanted}
        if done + 1 in wanted:
            self.due = done + 1
            self._steps[done + 1] = self._recorder.start()
        else:
            self._recorder.forget_returned_values()
            self.due = min((number for number in wanted if number > done), default=0) - 1

    def _finish_looks(self, done: int) -> None:
        for look in [look for look in self._pending_looks if look[-1] <= done]:
            self._pending_looks.remove(look)
            if all(number in self._steps for number in look):  # A diagnosis may have taken some.
                self._learn_from(look)
        in_first_look = FIRST_LOOK in self._pending_looks and self._steps
        if in_first_look and not _may_show_an_event(list(self._steps.values())):
            debug.log(f"looking ahead ends after step {done}: no number in a condition moves")
            self._pending_looks.remove(FIRST_LOOK)

    def _learn_from(self, look: range) -> None:
        steps = [self._steps[number] for number in look]
        for condition, last_visits in steps[-1].visits.items():
            if not all(condition in step.visits for step in steps):
                continue
            # In an inner loop, two readings will often look like a counter's by chance.
            if len(steps) < _LATER_LOOK_STEPS and len(last_visits) > _INNER_LOOP_VISITS:
                continue
            nth_visits = zip(*(step.visits[condition] for step in steps), strict=False)
            for nth, visits in enumerate(nth_visits):
                if look.step > 1 and (condition, nth) in self._events:
                    continue  # Steps that lie apart would see a known period at one phase only.
                if condition.kind is not Kind.LOOP:
                    timings = self._time_a_test(condition, visits, look)
                else:
                    timings = self._time_a_loop(condition, steps, look) if nth == 0 else []
                if timings and condition.kind is not Kind.WRAP and self._is_an_event(condition):
                    self._keep(condition, nth, timings, look)

    def _time_a_loop(self, loop: Condition, steps: Sequence[Step], look: range) -> list[Timing]:
        epoch = steps_per_epoch(loop, steps, look)
        if epoch is None:
            return []
        repeats = loop.loop is not self._recorder.outermost_loop
        return [Timing(epoch + 1, period=epoch if repeats else None)]

    def _time_a_test(self, test: Condition, visits: Sequence[Visit], look: range) -> list[Timing]:
        """Returns when a test or a wrap will change, and notes it if it may be a limit."""
        trend = Trend(test, self._recorder.function_of[test], visits, look)
        timings = trend.by_counter()
        if not timings:
            return trend.by_clock() or trend.by_uneven_sum() or trend.by_chance()
        # A limit is reached once and then holds, unless it is the index of a ring.
        may_be_a_limit = test.kind is Kind.WRAP or not timings[0].period
        if may_be_a_limit and not trend.mentions_the_last_step() and self._is_an_event(test):
            self._note_limit(test, timings[0], visits[-1], trend.length_at_first_change())
        return timings

    def _is_an_event(self, condition: Condition) -> bool:
        """Returns False for a bend in a learning rate's schedule, and for the end of the job."""
        function, loop = self._recorder.function_of[condition], condition.loop
        if function.code in self._recorder.schedules:
            return False
        if loop is not None and loop is self._recorder.outermost_loop:
            return function.has_similar_loop_after(loop)  # Then only a phase ends.
        return True

    def _keep(self, condition: Condition, nth: int, timings: list[Timing], look: range) -> None:
        """Stores new events. Of a known event, a later look can only add that it repeats."""
        match self._events.get((condition, nth)), timings:
            case None, _:
                events = [self._event(condition, timing) for timing in timings]
            case [Event(period=None) as past], [Timing(period=None) as coming] if (
                past.first <= look[-1]
            ):
                # It has come, and lies ahead once more: a count was reset, or a deadline moved.
                events = [replace(past, period=coming.first - past.first, perhaps_the_end=False)]
                self._limits.pop(condition, None)
            case _:
                return
        self._events[condition, nth] = events
        self.changes += 1
        for event in events:
            debug.log(
                f"looking ahead found {event.file}:{event.line}, first at step {event.first}, "
                f"with period {event.period} and seconds {event.seconds}"
            )
            if self._looks_again and (later_look := _look_at(event, after=look)):
                self._plan(later_look)

    def _plan(self, look: range) -> None:
        traced_steps = set(look).union(*self._all_looks)
        if look not in self._all_looks and len(traced_steps) <= _MAX_TRACED_STEPS:
            self._all_looks.add(look)
            self._pending_looks.append(look)

    def _note_limit(
        self, test: Condition, timing: Timing, visit: Visit, length: int | None
    ) -> None:
        if test in self._limits:
            return
        function, steers = self._recorder.function_of[test], None
        if test.statement and not any(map(_NAME_OF_A_CAPACITY.match, names_in(test.expression))):
            steers = frozenset(names_in(test.statement))
        self._limits[test] = Limit(
            event=self._event(test, timing),
            file=function.code.co_filename,
            lines=function.lines,
            touched=frozenset(visit.touched),
            length=length,
            steers=steers,
        )

    def _event(self, condition: Condition, timing: Timing) -> Event:
        file = self._recorder.function_of[condition].code.co_filename
        with source.not_cached(file):
            text = source.line(file, condition.line)
        name = file.removeprefix(f"{self._root}{os.sep}").rpartition(f"-packages{os.sep}")[2]
        return Event(name.replace(os.sep, "/"), condition.line, text, **timing._asdict())


def _look_at(event: Event, after: range) -> range | None:
    """Returns the steps to trace in order to see what an event leads to, if any are worth it."""
    if event.period is None:
        # The steps after a late start may run other code, which is looked at as the first was.
        start = event.first + 1
        return range(start, start + _LATER_LOOK_STEPS) if after.step == 1 else None
    if event.period <= 1 or event.seconds:
        return None
    start = event.first if event.first > after[-1] else event.first + event.period
    passes = _LATER_LOOK_STEPS - 1 if event.period > _LONG_PERIOD else _LATER_LOOK_STEPS
    return range(start, start + passes * event.period, event.period)


def _may_show_an_event(steps: Sequence[Step]) -> bool:
    """Returns True if every step has passed a condition in which a number may be moving."""
    for condition in steps[0].visits:
        for visits in zip(*(step.visits.get(condition, ()) for step in steps), strict=False):
            by_leaf = zip(*(visit.readings for visit in visits), strict=True)
            if any(_may_move(condition, readings) for readings in by_leaf):
                return True
    return False


def _may_move(condition: Condition, readings: Sequence[Reading]) -> bool:
    if type(readings[-1]) is RandomDraw:
        return True
    # A loop moves towards its end although its length stays the same.
    stands_still = len(readings) > 1 and len(set(readings)) == 1 and condition.kind is not Kind.LOOP
    return is_number(readings[-1]) and not stands_still
