"""Set a trace or profile function that leaves the variables of the traced frames alone.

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

TraceFunction = Callable[[FrameType, str, Any], Any]

# In the order of their numbers in the C interface.
_EVENTS = ("call", "exception", "line", "return", "c_call", "c_exception", "c_return", "opcode")
_SETTER = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)


class _Receiver:
    """Receives the events of the C interface, and passes them on as `sys.settrace` would.

    A ctypes callback would swallow the exceptions of the job's signal handlers, KeyboardInterrupt
    among them. So the C function is Python's own `PySequence_SetSlice`, whose signature fits: it
    turns an event into `receiver[frame:event] = value`, or into `del` if there is no value.
    """

    def __init__(self, function: TraceFunction, every_event: bool) -> None:
        self._function, self._every_event = function, every_event

    def __setitem__(self, key: slice, value: object = None) -> None:
        frame, event = sys._getframe(1), _EVENTS[key.stop % 256]
        if self._every_event:
            self._function(frame, event, value)
            return
        function = self._function if event == "call" else frame.f_trace
        if function is not None and (following := function(frame, event, value)) is not None:
            frame.f_trace = following
        if event == "call" and frame.f_trace is None:
            frame.f_trace_lines = False  # or every line of every library would come here
        elif event == "return":
            frame.f_trace_lines = True

    __delitem__ = __setitem__

    def __call__(self, frame: FrameType, event: str, value: object) -> Any:
        """Other code may save `sys.gettrace()` and set it again later."""
        return self._function(frame, event, value)

    def install(self, setter: str) -> None:
        receive = ctypes.cast(ctypes.pythonapi.PySequence_SetSlice, ctypes.c_void_p)
        _SETTER((setter, ctypes.pythonapi))(receive, self)


def prepared(function: TraceFunction) -> Any:
    """Returns what to give to `set_trace`, which is also what `sys.gettrace()` then returns."""
    function = torch_private.without_compiler(function)
    if sys.version_info >= (3, 13):
        return function
    torch_private.never_compile(_Receiver.__setitem__)
    return _Receiver(function, every_event=False)


def set_trace(function: Any) -> None:
    if type(function) is _Receiver:
        function.install("PyEval_SetTrace")
    else:
        sys.settrace(function)


def restore_trace(previous: Any) -> None:
    """Puts another tracer back, with the line events that we had turned off in running frames."""
    set_trace(previous)
    for frame in frames.stack(sys._getframe()):
        frame.f_trace_lines = True


def set_profile(function: TraceFunction) -> None:
    if sys.version_info >= (3, 13):
        sys.setprofile(function)
    else:
        _Receiver(function, every_event=True).install("PyEval_SetProfile")
