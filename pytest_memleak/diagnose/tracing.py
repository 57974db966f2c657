"""Follow the user's code line by line."""

import contextlib
import dis
import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator
from types import FrameType, ModuleType
from typing import Any

from .. import frames, trace_hook
from ..errors import from_a_signal_handler
from ..torch_private import jit_is_tracing, without_compiler, without_overrides
from ..unpatched import time
from . import installed
from .case import Place

# Called once a line has run: (that line, the frame now running, the value if it is returning).
Observer = Callable[[Place | None, FrameType, object], None]

_NOT_THE_USERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")),
        os.path.dirname(os.path.dirname(__file__)),
        *getattr(importlib.util.find_spec("torch"), "submodule_search_locations", ()),
    )
)
_tracers: list[object] = []  # those at work
_adopted: list[str] = []  # installed packages that count as the user's


@functools.cache
def is_user_file(path: str) -> bool:
    if path.startswith(tuple(_adopted)):
        return True
    if path.startswith("<") or "torchinductor_" in path or installed.package_of(path):
        return False
    return not os.path.realpath(path).startswith(_NOT_THE_USERS)


def is_user_module(module: object) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    path = object.__getattribute__(module, "__dict__").get("__file__")  # wakes no lazy module
    return isinstance(path, str) and os.path.isabs(path) and is_user_file(path)


@functools.cache
def is_user_module_name(name: object) -> bool:
    return is_user_module(sys.modules.get(str(name)))


def adopt_the_trainer(frame: FrameType, frameworks: Collection[str]) -> None:
    """If only a script's top level is the user's, the packages that it runs are theirs too."""
    if all(user.f_code.co_name == "<module>" for user in user_frames(frame)):
        for outer in frames.stack(frame):
            folder, package = installed.package_of(outer.f_code.co_filename) or ("", "")
            if package and not package.startswith((*frameworks, "pytest_memleak")):
                _adopted.extend((f"{folder}{package}.", f"{folder}{package}{os.sep}"))
    is_user_file.cache_clear()
    is_user_module_name.cache_clear()


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    return (outer for outer in frames.stack(frame) if is_user_file(outer.f_code.co_filename))


def running_user_frames() -> list[FrameType]:
    """Returns the user's frames on this thread, then those on the others, the innermost first."""
    others = sys._current_frames() if frames.other_threads_are_readable() else {}
    others.pop(threading.get_ident(), None)
    tops = [sys._getframe(1), *others.values()]
    return [frame for top in tops for frame in user_frames(top)]


def at_work() -> bool:
    return bool(_tracers)


def other_threads() -> bool:
    """Whether the user's code also runs on a thread that is not traced."""
    if not frames.other_threads_are_readable():
        return threading.active_count() > 1
    return len(running_user_frames()) > len([*user_frames(sys._getframe(1))])


def has_other_threads() -> bool:
    """Whether the job runs Python on any other thread, the user's code or a library's."""
    return bool(sys._current_frames().keys() - _our_threads())


def _our_threads() -> set[int | None]:
    ours = (thread.ident for thread in threading.enumerate() if thread.name.startswith("memleak-"))
    return {threading.get_ident(), *ours}


def time_of_other_threads() -> list[object]:
    """It differs between two calls if one of Python's other threads has run meanwhile."""
    ours = _our_threads()
    others = [thread for thread in threading.enumerate() if thread.ident not in ours]
    with contextlib.suppress(OSError):  # one has ended
        if sys.platform == "linux":  # whose clock for a thread follows from that one's id
            return [time.clock_gettime_ns(~(t.native_id or 0) << 3 | 6) for t in others]
    return [object() for _ in others]


def is_entering(frame: FrameType) -> bool:
    """As an observer sees it: none of the function's own lines has run."""
    return frame.f_lineno == frame.f_code.co_firstlineno


def is_leaving(frame: FrameType) -> bool:
    """As an observer sees it."""
    return dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]].startswith("RETURN_")


def user_place(frame: FrameType | None) -> Place | None:
    """The innermost line of the user's on a stack."""
    return next(((f.f_code.co_filename, f.f_lineno) for f in user_frames(frame)), None)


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
