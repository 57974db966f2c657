"""Traces single steps, and reads the leaves of each condition that they pass."""

import collections
import inspect
import sys
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from ..compat import torch_private
from ..support import debug, text
from ..support.unpatched import time
from ..tracing import ownership, tracer
from .conditions import Condition, Function, Kind, Loop, analyse, last_line
from .values import Reader, Reading, ReturnedValues, is_number

# Tracing is slow, so these bound what one step may cost.
_MAX_VISITS = 32  # of a condition or a function; what runs more often is in an inner loop
_MAX_LINES = 5000  # of a frame that began within the step
_MAX_TRACER_EVENTS = 300_000  # They take a few seconds.
_MAX_NOTES = 2  # More would bury the verdict. The debug log has them all.

_COMPREHENSIONS = (
    "<listcomp>",
    "<dictcomp>",
    "<setcomp>",
    "<genexpr>",
)  # `conditions` unrolls them
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_START_OFFSET = 2  # A generator whose last instruction lies past this has run before.


class Visit(NamedTuple):
    """What was read when the code passed a condition once."""

    readings: tuple[Reading, ...]  # one for each leaf
    time: float
    touched: tuple[int, ...]  # the ids of the objects that were opened or measured


@dataclass
class Step:
    """What was seen in one step."""

    visits: dict[Condition, list[Visit]] = field(default_factory=dict)
    # These two are about `for` loops: how often each went round, and which began anew.
    rounds: collections.Counter[Condition] = field(default_factory=collections.Counter)
    entered: set[Condition] = field(default_factory=set)


class StepRecorder:
    """A subscriber of the line tracer that records the visits of conditions.

    `start` and `stop` enclose one step. What it learns about the code is kept from step to step,
    so that each function is parsed once, and a condition is the same object in every step.
    """

    def __init__(self) -> None:
        self.function_of: dict[Condition, Function] = {}
        self.outermost_loop: Loop | None = None  # Its end is the end of the job.
        self.schedules: set[CodeType] = set()  # the functions that only calculate a float
        self.notes: list[str] = []  # what may have been missed, in words for the report
        self._functions: dict[CodeType, Function | None] = {}  # None for one that is not followed
        self._returned = ReturnedValues()
        self._subscription: tracer.Subscription | None = None
        # The rest is about the step that is being recorded.
        self._step = Step()
        self._calls: collections.Counter[CodeType] = collections.Counter()
        self._without_numbers: set[Condition] = set()  # One visit of each of these is enough.
        self._tracer_events = 0

    def start(self) -> Step:
        """Begins to trace this thread. Returns the record, which is filled until `stop`."""
        self.stop()
        self._step, self._tracer_events, self.outermost_loop = Step(), 0, None
        self._calls.clear()
        self._without_numbers.clear()
        outermost_first = reversed(list(ownership.job_frames(sys._getframe(1))))
        self._subscription = tracer.subscribe(self, outermost_first)
        return self._step

    def stop(self) -> None:
        """Stops tracing, if it has not stopped already."""
        if self._subscription:
            self._subscription.close()
            self._subscription = None

    def forget_returned_values(self) -> None:
        """Forgets what functions have returned, which untraced steps will make stale."""
        self._returned = ReturnedValues()

    def follow(self, frame: FrameType, is_running: bool) -> tracer.Follower | None:
        """Returns a follower for a frame whose code may steer the job."""
        self.count_tracer_event()
        if self._tracer_events > _MAX_TRACER_EVENTS:
            self._note("a step was too long to follow to its end")
            self.stop()
            return None
        code, function = frame.f_code, self._function(frame)
        if function is None:
            return None
        if is_running:
            if self.outermost_loop is None:
                self.outermost_loop = function.outermost_loop_around(frame.f_lineno or 0)
            return _FrameFollower(self, function, frame, began_earlier=True)
        self._calls[code] += 1
        if self._calls[code] > _MAX_VISITS or torch_private.jit_is_tracing():
            return None
        is_resumed = bool(code.co_flags & _RESUMABLE) and frame.f_lasti > _START_OFFSET
        return _FrameFollower(self, function, frame, began_earlier=is_resumed)

    def failed(self, error: Exception) -> None:
        """Notes an error of ours. The step goes on without the frame in which it arose."""
        self._note(f"it raised {text.exception(error)}")

    def count_tracer_event(self) -> None:
        self._tracer_events += 1

    def record_return(self, function: Function, frame: FrameType, value: object) -> None:
        self._returned.note(frame, value)
        if function.only_calculates and type(value) is float:
            self.schedules.add(function.code)

    def record_visit(self, condition: Condition, frame: FrameType, came_from: int) -> None:
        """Reads a condition whose statement has just run, after the line `came_from`."""
        if condition.kind is Kind.LOOP and condition.loop:
            if condition.line < came_from <= last_line(condition.loop):
                self._step.rounds[condition] += 1
            else:
                self._step.entered.add(condition)
        earlier_visits = len(self._step.visits.get(condition, ()))
        if condition in self._without_numbers or earlier_visits >= _MAX_VISITS:
            return
        reader = Reader(frame, self._returned)
        readings: tuple[Reading, ...]
        if condition.kind is not Kind.LOOP:
            readings = tuple(
                reader.read_members(leaf) if leaf in condition.containers else reader.read(leaf)
                for leaf in condition.leaves
            )
        else:  # A loop's length is read only once in a step.
            readings = (None if earlier_visits else reader.read_length(condition.expression),)
        visit = Visit(readings, time.monotonic(), tuple(reader.touched))
        self._step.visits.setdefault(condition, []).append(visit)
        if not any(map(is_number, readings)):
            self._without_numbers.add(condition)

    def _function(self, frame: FrameType) -> Function | None:
        """Returns the analysis of a frame's code, or None if it is not to be followed."""
        code = frame.f_code
        if code in self._functions:
            return self._functions[code]
        self._functions[code] = None  # If the analysis raises an error, it is not tried again.
        if code.co_name in _COMPREHENSIONS or not ownership.may_steer_the_job(frame):
            return None
        function = self._functions[code] = analyse(code, frame.f_globals)
        if function:
            for head in function.heads.values():
                self.function_of.update(dict.fromkeys(head.conditions, function))
        elif not code.co_name.startswith("__"):  # A dataclass's methods have no source either.
            self._note(f"{code.co_name} in {code.co_filename} has no source to read")
        return function

    def _note(self, reason: str) -> None:
        note = text.printable(f"Looking ahead may have missed something: {reason}.")
        debug.log(note)
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)


class _FrameFollower:
    """Follows one frame, and has a statement's conditions read when the frame leaves its head.

    They are not read before the head runs, because only afterwards is it known what the functions
    and properties in it return.
    """

    def __init__(
        self, recorder: StepRecorder, function: Function, frame: FrameType, began_earlier: bool
    ) -> None:
        self._recorder, self._function, self._began_earlier = recorder, function, began_earlier
        self._line = (frame.f_lineno or 0) if began_earlier else 0  # the line that is running
        self._came_from = self._line  # the last line before the head that is running
        self._events = 0

    def on_event(self, frame: FrameType, event: str, value: object) -> bool:
        self._recorder.count_tracer_event()
        self._events += 1
        if self._events > _MAX_LINES and not self._began_earlier:
            return False
        if event not in ("line", "return"):
            return True
        head = self._function.heads.get(self._line)
        stays_in_the_head = event == "line" and head is not None and frame.f_lineno in head.lines
        if head and not stays_in_the_head:
            for condition in head.conditions:
                self._recorder.record_visit(condition, frame, self._came_from)
        if event == "return":
            self._recorder.record_return(self._function, frame, value)
        if not stays_in_the_head:
            self._came_from = self._line
        self._line = frame.f_lineno
        return True
