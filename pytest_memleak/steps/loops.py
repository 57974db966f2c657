"""Takes steps for as long as a measurement wants them: by calling a function, or in a `for`."""

import dis
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType

from ..compat.trace_hook import set_profile
from ..measurement.finish import is_incidental
from ..measurement.measurement import Measurement
from ..support.errors import MemleakError
from ..tracing import ownership
from .unrun import refuse_unrun

# The instructions with which Python code asks an iterator for its next item.
_ITERATES = ("FOR_ITER", "SEND", "YIELD_FROM", "YIELD_VALUE")
_MOVES_A_VALUE = ("STORE_FAST", "LOAD_FAST", "UNPACK_SEQUENCE", "BUILD_TUPLE")


def as_step(step: object) -> Callable[[], object]:
    """Returns `step`, or raises MemleakError if it cannot be called."""
    if not callable(step):
        raise MemleakError(
            f"the step must be a function, not {type(step).__name__}: pass `step`, not `step()`"
        )
    return step


def call_repeatedly(measurement: Measurement) -> Exception | None:
    """Calls the workload's step until the measurement is done.

    An error in a step is raised. One that only cut a diagnosis short is returned instead.
    """
    __tracebackhide__ = True
    step = measurement.workload.step
    assert step
    try:
        measurement.start()
        while measurement.wants_steps:
            refuse_unrun(step())
            measurement.tick()
    except Exception as error:
        if not is_incidental(measurement, error):
            raise
        return error
    return None


class StepNumbers:
    """The numbers of a measurement's steps, for `for` and for `async for`."""

    def __init__(self, measurement: Measurement, when_done: Callable[[], object]) -> None:
        self._numbers = _refusing_eager_use(_numbers(measurement, when_done))
        self.close = self._numbers.close

    def __iter__(self) -> Iterator[int]:
        return self._numbers

    def __next__(self) -> int:
        __tracebackhide__ = True
        return next(self._numbers)

    def __aiter__(self) -> "StepNumbers":
        return self

    async def __anext__(self) -> int:
        __tracebackhide__ = True
        for number in self._numbers:
            return number
        raise StopAsyncIteration


def _numbers(measurement: Measurement, when_done: Callable[[], object]) -> Iterator[int]:
    __tracebackhide__ = True
    measurement.start()
    try:
        while measurement.wants_steps:
            yield measurement.steps
            measurement.tick()
    except GeneratorExit:  # The user's loop was left, and what follows it is no step.
        measurement.end()
        raise
    when_done()


def _refusing_eager_use(steps: Iterator[int]) -> Generator[int, None, None]:
    """Yields the same steps, unless no work is done between them, as in `list(steps)`."""
    __tracebackhide__ = True
    current, following = _instructions_of_the_consumer(sys._getframe(1))
    is_eager = False
    if current in _ITERATES:
        is_eager = current == "FOR_ITER" and following in ("LIST_APPEND", "SET_ADD")
    elif sys.getprofile() is None:
        # A builtin asks for the steps. Whether it does any work shows in the calls between two.
        first, calls = next(steps), list[str]()
        set_profile(lambda frame, event, _: _note_the_first_call(frame, event, calls))
        try:
            yield first
        finally:
            if not calls:
                sys.setprofile(None)
        is_eager = not calls
    if is_eager:
        raise MemleakError(
            "memleak.steps() was collected before any work was done, as by list(), so nothing "
            "would be measured; loop over it directly: `for i in memleak.steps(): ...`"
        )
    yield from steps


def _instructions_of_the_consumer(frame: FrameType) -> tuple[str, str]:
    """Returns the instruction that asks for a step, and the first after it that does something."""
    if frame.f_globals is globals() and frame.f_back:  # It asks through a method of `StepNumbers`.
        frame = frame.f_back
    instructions = list(dis.get_instructions(frame.f_code))
    so_far = [one.opname for one in instructions if one.offset <= frame.f_lasti]
    ahead = (one.opname for one in instructions[len(so_far) :])
    working = itertools.dropwhile(lambda name: name.startswith(_MOVES_A_VALUE), ahead)
    return so_far[-1], next(working, "")


def _note_the_first_call(frame: FrameType, event: str, calls: list[str]) -> None:
    if event in ("call", "c_call", "c_return") and not ownership.is_our_frame(frame):
        calls.append(event)
        sys.setprofile(None)
