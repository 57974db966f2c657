"""Follow the user's code line by line."""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..compat import frames, trace_hook
from ..compat.torch_private import jit_is_tracing, without_compiler, without_overrides
from ..support.errors import from_a_signal_handler
from .ownership import Place, is_user_file, user_frames, user_place

# Called once a line has run: (that line, the frame now running, the value if it is returning).
Observer = Callable[[Place | None, FrameType, object], None]

_tracers: list[object] = []  # those at work


def at_work() -> bool:
    return bool(_tracers)


def is_entering(frame: FrameType) -> bool:
    """As an observer sees it: none of the function's own lines has run."""
    return frame.f_lineno == frame.f_code.co_firstlineno


def is_leaving(frame: FrameType) -> bool:
    """As an observer sees it."""
    return dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]].startswith("RETURN_")


@contextlib.contextmanager
def lines(observe: Observer, also: str = "", overrides: bool = False) -> Iterator[None]:
    """Trace this thread. A debugger or coverage tracer is set aside, and put back afterwards.

    What a library does is charged to the user's line that called it. Its functions named
    `also` are observed as they begin and end. No frame is kept, as that would keep its variables.
    The user's tensor subclasses and modes do not see the observer, unless it wants `overrides`.
    """
    running: Place | None = None
    errors: list[Exception] = []
    observers = [observe]  # empty once the block is over

    def trace(frame: FrameType, event: str, value: object) -> Any:
        nonlocal running
        if errors or not observers:
            return None
        try:
            if not jit_is_tracing():  # or looking at a tensor would enter the user's graph
                with contextlib.nullcontext() if overrides else without_overrides():
                    observers[0](running, frame, value if event == "return" else None)
        except Exception as error:  # it must never surface in the user's step
            if from_a_signal_handler(error):
                raise
            error.__context__ = error.__traceback__ = None  # both lead to the user's frames
            errors.append(error)
        running = user_place(frame.f_back if event == "return" else frame)
        return local

    def enter(frame: FrameType, event: str, value: object) -> Any:
        if not observers:  # another thread has ended the block
            trace_hook.restore_trace(previous)
        if is_user_file(frame.f_code.co_filename):
            return trace(frame, event, value)
        if frame.f_code.co_name == also:
            frame.f_trace_lines = False
            return trace(frame, event, value)
        return None

    local, start, previous = without_compiler(trace), trace_hook.prepared(enter), sys.gettrace()
    set_aside = _follow_running_frames(local)
    trace_hook.set_trace(start)
    _tracers.append(start)
    try:
        yield
    finally:
        observers.clear()
        _tracers.remove(start)
        if sys.gettrace() is start:
            trace_hook.restore_trace(previous)
        for frame in frames.stack(sys._getframe()):
            if frame.f_trace is local:
                frame.f_trace = set_aside.get(id(frame))
    if errors:
        raise errors[0]


def _follow_running_frames(local: Any) -> dict[int, Any]:
    """Traces the frames that have begun already, and returns the tracers that they had."""
    set_aside = {}
    for frame in user_frames(sys._getframe()):
        set_aside[id(frame)], frame.f_trace = frame.f_trace, local
    return set_aside
