"""Traces the operations of the user's lines that may run foreign code.

An operation is a call, or an instruction that calls a special method, such as `a[i]` or `a.b = c`.
"""

import builtins
import contextlib
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Protocol

from ...compat import frames, torch_private, value_stack
from ...compat.value_stack import Instruction, Slot
from ...support.unpatched import time
from ...tracing import ownership, tracer
from ...tracing.ownership import Place
from .. import objects
from ..diagnosis import CannotTell
from . import callees
from .callees import MISSING, Callee

# For each instruction: the method that it calls, its operands, and the one that has the method.
_SPECIAL = {
    "BINARY_SUBSCR": ("__getitem__", 2, 0),
    "BINARY_SLICE": ("__getitem__", 3, 0),
    "STORE_SUBSCR": ("__setitem__", 3, 1),
    "STORE_SLICE": ("__setitem__", 4, 1),
    "DELETE_SUBSCR": ("__delitem__", 2, 0),
    "CONTAINS_OP": ("__contains__", 2, 1),
    "FOR_ITER": ("__next__", 1, 0),
    **dict.fromkeys(("GET_ITER", "UNPACK_SEQUENCE", "LIST_EXTEND"), ("__iter__", 1, 0)),
    **dict.fromkeys(("BEFORE_WITH", "SETUP_WITH"), ("__enter__", 1, 0)),
}
_OPERATORS = ("BINARY_", "INPLACE_", "COMPARE_OP")
_CONTAINER_NAMES = {kind.__name__ for kind in objects.CONTAINERS}
_METHODS = (types.FunctionType, types.MethodDescriptorType, classmethod, staticmethod)
_PLAIN = frozenset(
    (*objects.CONTAINERS, str, bytes, int, float, bool, range, slice, type(None), types.ModuleType)
)


@dataclass(eq=False)
class Operation:
    """One run of an instruction."""

    place: Place
    offset: int  # It tells the operations of one line apart.
    frame: int  # its id
    callee: Callee  # A library's function replaces it, if that is seen to run for it.
    operand_count: int
    has_a_result: bool
    notes: Any = None  # of the observer


class Moment(NamedTuple):
    """A frame that is about to run an instruction. It holds none of the frame's values."""

    frame: FrameType
    instruction: Instruction

    def stack(self) -> list[Slot]:
        return value_stack.slots(self.frame, self.instruction)

    def operands(self, operation: Operation) -> list[Any]:
        return [slot.value for slot in self.stack()[-operation.operand_count :]]

    def result(self, operation: Operation) -> Any:
        """Returns what an operation that has just ended has left on the stack, or None."""
        stack = self.stack()
        return stack[-1].value if stack and operation.has_a_result else None


class Observer(Protocol):
    """Sees each operation twice. It must keep neither the moment nor any of its values."""

    def before(self, operation: Operation, moment: Moment) -> None: ...

    def after(self, operation: Operation, moment: Moment) -> None: ...

    def called_back(self, operation: Operation, place: Place, returned: Any) -> None:
        """A function of the user's returns a value to the library that the operation runs."""


@contextlib.contextmanager
def traced(observer: Observer, seconds: float, only: Place | None = None) -> Iterator[None]:
    """Shows an observer the operations that this thread runs in the block, or those of one line.

    This makes the user's Python code many times slower, so it ends with CannotTell after `seconds`.
    """
    if not value_stack.is_readable():
        raise CannotTell("the calls within a line cannot be traced on this Python")
    subscriber = _Subscriber(observer, time.monotonic() + seconds, only)
    # Python 3.12 sends instructions only to a trace function that is set after a frame has asked.
    unstarted: Any = (None for _ in ())
    unstarted.gi_frame.f_trace_opcodes = True
    running = ownership.user_frames(sys._getframe())
    subscription = tracer.subscribe(subscriber, running, by_instruction=True)
    try:
        with contextlib.nullcontext() if only else tracer.working():
            yield
    finally:
        subscriber.observer = None
        subscription.close()
        for frame in frames.stack(sys._getframe()):
            frame.f_trace_opcodes = False
    if subscriber.error:
        raise subscriber.error


class _Subscriber:
    """Follows the user's frames, and names an operation after the library that it enters."""

    def __init__(self, observer: Observer, deadline: float, only: Place | None) -> None:
        self.observer: Observer | None = observer
        self.error: Exception | None = None
        self.deadline, self.only = deadline, only
        self.running: list[Operation] = []
        self._instructions: dict[types.CodeType, dict[int, Instruction]] = {}

    def follow(self, frame: FrameType, is_running: bool) -> tracer.Follower | None:
        code = frame.f_code
        if not self.observer:
            return None
        if not ownership.is_user_file(code.co_filename):
            if self.running and not self.running[-1].callee.is_foreign:
                self._rename(self.running[-1], frame)
            return None
        if self.only and self.only not in ((code.co_filename, n) for *_, n in code.co_lines()):
            return None
        if code not in self._instructions:
            self._instructions[code] = value_stack.instructions(code)
        frame.f_trace_opcodes = True
        return _Follower(self, self._instructions[code])

    def _rename(self, operation: Operation, entered: FrameType) -> None:
        # A list that is extended from a library's generator is still the one that keeps the items.
        is_of_a_container = operation.callee.name.partition(".")[0] in _CONTAINER_NAMES
        callee = callees.of_code(entered.f_code)
        is_a_candidate = callee.is_foreign and not is_of_a_container
        if is_a_candidate and id(next(ownership.user_frames(entered), None)) == operation.frame:
            operation.callee = callee

    def failed(self, error: Exception) -> None:
        self.observer, self.error = None, error


class _Follower:
    """Follows one frame. An operation ends where the frame's next instruction begins."""

    def __init__(self, subscriber: _Subscriber, instructions: dict[int, Instruction]) -> None:
        self._subscriber, self._instructions = subscriber, instructions
        self._operation: Operation | None = None

    def on_event(self, frame: FrameType, event: str, value: object) -> bool:
        subscriber = self._subscriber
        if event == "return" or not subscriber.observer:
            frame.f_trace_opcodes = False
            self._take_the_operation()
            around = subscriber.running[-1] if subscriber.running else None
            if subscriber.observer and around and around.callee.is_foreign and value is not None:
                place = frame.f_code.co_filename, frame.f_lineno
                with torch_private.without_overrides():
                    subscriber.observer.called_back(around, place, value)
            return False
        if time.monotonic() > subscriber.deadline:
            raise CannotTell("tracing each call would take too long")
        instruction = self._instructions.get(frame.f_lasti)
        if event == "opcode" and instruction and not torch_private.jit_is_tracing():
            with torch_private.without_overrides():
                self._on_instruction(subscriber.observer, Moment(frame, instruction))
        return True

    def _on_instruction(self, observer: Observer, moment: Moment) -> None:
        if ended := self._take_the_operation():
            observer.after(ended, moment)
        del ended  # An observer that counts bytes would see it freed during the next operation.
        (frame, instruction), only = moment, self._subscriber.only
        place, count = (frame.f_code.co_filename, frame.f_lineno), _operand_count(instruction)
        if not count or (only and place != only):
            return
        if callee := _callee(instruction, [slot.value for slot in moment.stack()[-count:]]):
            has_a_result = not instruction.name.startswith(("STORE_", "DELETE_", "LIST_"))
            self._operation = Operation(
                place, frame.f_lasti, id(frame), callee, count, has_a_result
            )
            observer.before(self._operation, moment)
            self._subscriber.running.append(self._operation)

    def _take_the_operation(self) -> Operation | None:
        operation, self._operation = self._operation, None
        if operation in self._subscriber.running:
            self._subscriber.running.remove(operation)
        return operation


def _is_a_call(instruction: Instruction) -> bool:
    name = instruction.name
    return name.startswith("CALL") and not name.startswith("CALL_INTRINSIC")


def _operand_count(instruction: Instruction) -> int:
    """Returns 0 for an instruction that is no operation."""
    name = instruction.name
    if _is_a_call(instruction):
        return 1 - instruction.effect
    if name in _SPECIAL:
        return _SPECIAL[name][1]
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return 1
    return 2 if name == "STORE_ATTR" or name.startswith(_OPERATORS) else 0


def _callee(instruction: Instruction, operands: Sequence[Any]) -> Callee | None:
    """Returns None if the instruction will run nothing but Python's own code or the user's."""
    if _is_a_call(instruction):
        return _called(*(operand for operand in operands if operand is not None))
    if instruction.name in _SPECIAL:
        method, _, index = _SPECIAL[instruction.name]
        kind = type(operands[index])
        return None if kind in _PLAIN else callees.of_method(kind, method)
    if instruction.name.startswith(_OPERATORS):
        kind = next((type(one) for one in operands if type(one) not in _PLAIN), type(None))
        callee = callees.of_method(kind, "")._replace(name=f"an operator of {kind.__name__}")
        return None if kind in _PLAIN else callee
    owner, name = operands[-1], instruction.argument
    if type(owner) in _PLAIN or issubclass(type(owner), type):
        return None
    if instruction.name != "STORE_ATTR" and _is_only_looked_up(owner, name):
        return None
    return callees.of_method(type(owner), name)


def _called(function: Any = None, *arguments: Any) -> Callee | None:
    callee = callees.of_function(function)
    inner = function.__func__ if type(function) is types.MethodType else function
    if type(inner) is types.FunctionType and ownership.is_user_file(callee.file):
        return None
    # A function such as `str` or `list` leaves the work to its argument.
    if arguments and vars(builtins).get(callee.name) is function:
        kind = type(arguments[0])
        return callees.of_method(kind, "")._replace(name=f"{callee.name}({kind.__name__})")
    return callee


def _is_only_looked_up(owner: Any, name: str) -> bool:
    found = callees.in_class(type(owner), name)
    if found is MISSING:
        return name in objects.attributes(owner)
    return type(found) in _METHODS or callees.in_class(type(found), "__get__") is MISSING
