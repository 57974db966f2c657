"""Sets a trace or profile function that leaves the variables of the traced frames alone.

Before Python 3.13, `sys.settrace` and `sys.setprofile` put a step around the function that copies a
frame's variables out and writes them back, with the harm that `frames` describes. A function that
is set through the C interface has no such step, so on those versions ours are set in that way.
"""

import ctypes
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import frames, torch_private

TraceFunction = Callable[[FrameType, Any, Any], Any]  # of a frame, an event's name and a value

_NEEDS_THE_C_INTERFACE = sys.version_info < (3, 13)
# These are in the order of their numbers in the C interface.
_EVENTS = ("call", "exception", "line", "return", "c_call", "c_exception", "c_return", "opcode")
# An event's number is passed as an int and read as a ssize_t, whose upper bytes are undefined.
_EVENT_MASK = 0xFF
_SETTER = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)


class _Receiver:
    """Receives the events of the C interface, and passes them on to a Python function.

    A ctypes callback would swallow the exceptions of the job's signal handlers, KeyboardInterrupt
    among them. So the C function is Python's own `PySequence_SetSlice`, whose signature fits: it
    turns an event into `receiver[frame:event] = value`, or into `del` if there is no value.
    """

    def __init__(self, function: TraceFunction) -> None:
        self._function = function

    def __call__(self, frame: FrameType, event: str, value: object) -> Any:
        """Acts as the function itself, since other code may set `sys.gettrace()` again later."""
        return self._function(frame, event, value)

    def install(self, setter_name: str) -> None:
        """Makes the named function of the C interface send this thread's events here."""
        set_slice = ctypes.cast(ctypes.pythonapi.PySequence_SetSlice, ctypes.c_void_p)
        _SETTER((setter_name, ctypes.pythonapi))(set_slice, self)


class _TraceReceiver(_Receiver):
    """Passes events on as `sys.settrace` does: a call to the function, the rest to `f_trace`."""

    def __setitem__(self, key: slice, value: object = None) -> None:
        frame, event = sys._getframe(1), _EVENTS[key.stop & _EVENT_MASK]
        function = self._function if event == "call" else frame.f_trace
        if function is not None and (following := function(frame, event, value)) is not None:
            frame.f_trace = following
        if event == "call" and frame.f_trace is None:
            frame.f_trace_lines = False  # Otherwise every line of every library would come here.
        elif event == "return":
            frame.f_trace_lines = True

    __delitem__ = __setitem__


class _ProfileReceiver(_Receiver):
    """Passes every event on to the function, as `sys.setprofile` does."""

    def __setitem__(self, key: slice, value: object = None) -> None:
        self._function(sys._getframe(1), _EVENTS[key.stop & _EVENT_MASK], value)

    __delitem__ = __setitem__


def prepared(function: TraceFunction) -> TraceFunction:
    """Returns what to give to `set_trace`, which is also what `sys.gettrace()` then returns.

    torch.compile sees neither the result nor anything that it calls.
    """
    function = torch_private.without_compiler(function)
    if not _NEEDS_THE_C_INTERFACE:
        return function
    torch_private.never_compile(_TraceReceiver.__setitem__)
    return _TraceReceiver(function)


def set_trace(function: TraceFunction | None) -> None:
    """Sets this thread's trace function, which may be a `prepared` one or any other."""
    if isinstance(function, _TraceReceiver):
        function.install("PyEval_SetTrace")
    else:
        sys.settrace(function)


def resume_line_events() -> None:
    """Turns line events on again in the running frames that a `prepared` function had skipped."""
    if _NEEDS_THE_C_INTERFACE:
        for frame in frames.stack(sys._getframe()):
            frame.f_trace_lines = True


def set_profile(function: TraceFunction) -> None:
    """Sets this thread's profile function. `sys.setprofile(None)` removes it."""
    if _NEEDS_THE_C_INTERFACE:
        _ProfileReceiver(function).install("PyEval_SetProfile")
    else:
        sys.setprofile(function)
