"""Follow the user's code line by line."""

import contextlib
import dis
import functools
import importlib.util
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from types import FrameType, ModuleType
from typing import Any

from ..errors import from_a_signal_handler
from ..torch_private import COMPILER, jit_is_tracing, loaded
from ..unpatched import time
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
    installed = any(part in path for part in ("site-packages", "dist-packages", "torchinductor_"))
    return not (
        installed or path.startswith("<") or os.path.realpath(path).startswith(_NOT_THE_USERS)
    )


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
        for outer, _ in traceback.walk_stack(frame):
            found = re.match(r".*(?:site|dist)-packages.(\w+)[./\\]", outer.f_code.co_filename)
            if found and not found[1].startswith((*frameworks, "pytest_memleak")):
                _adopted.append(found[0])
    is_user_file.cache_clear()
    is_user_module_name.cache_clear()


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def at_work() -> bool:
    return bool(_tracers)


def other_threads() -> bool:
    """Whether the user's code also runs on a thread that is not traced."""
    return sum(any(user_frames(top)) for top in sys._current_frames().values()) > 1


def time_of_other_threads() -> list[object]:
    """It differs between two calls if one of Python's other threads has run meanwhile."""
    others = [thread for thread in threading.enumerate() if thread.ident != threading.get_ident()]
    with contextlib.suppress(OSError):  # one has ended
        if sys.platform == "linux":  # whose clock for a thread follows from that one's id
            return [time.clock_gettime_ns(~(t.native_id or 0) << 3 | 6) for t in others]
    return [object() for _ in others]


def is_leaving(frame: FrameType) -> bool:
    """As an observer sees it."""
    return dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]].startswith("RETURN_")


def user_place(frame: FrameType | None) -> Place | None:
    """The innermost line of the user's on a stack."""
    return next(((f.f_code.co_filename, f.f_lineno) for f in user_frames(frame)), None)


@contextlib.contextmanager
def lines(observe: Observer, also: str = "") -> Iterator[None]:
    """Trace this thread. A debugger or coverage tracer is set aside, and put back afterwards.

    What a library does is charged to the user's line that called it. Its functions named
    `also` are observed as they begin and end.
    """
    running: Place | None = None
    errors: list[Exception] = []
    active = True

    def trace(frame: FrameType, event: str, value: object) -> Any:
        nonlocal running
        if errors or not active:
            return None
        try:
            if not jit_is_tracing():  # or looking at a tensor would enter the user's graph
                observe(running, frame, value if event == "return" else None)
        except Exception as error:  # it must never surface in the user's step
            if from_a_signal_handler(error):
                raise
            errors.append(error)
        running = user_place(frame.f_back if event == "return" else frame)
        return local

    def enter(frame: FrameType, event: str, value: object) -> Any:
        if not active:  # another thread has ended the block
            sys.settrace(previous)
        if is_user_file(frame.f_code.co_filename):
            return local(frame, event, value)
        if frame.f_code.co_name == also:
            frame.f_trace_lines = False
            return local(frame, event, value)
        return None

    local: Any = trace
    start: Any = enter
    if COMPILER in sys.modules:  # or torch.compile would try to compile the tracer
        local, start = map(loaded().compiler.disable, (trace, enter))
    previous = sys.gettrace()
    under_way = [(frame, frame.f_trace) for frame in user_frames(sys._getframe())]
    for frame, _ in under_way:  # such as the user's own loop
        frame.f_trace = local
    sys.settrace(start)
    _tracers.append(start)
    try:
        yield
    finally:
        active = False
        _tracers.remove(start)
        if sys.gettrace() is start:
            sys.settrace(previous)
        for frame, tracer in under_way:
            frame.f_trace = tracer
        under_way.clear()
    if errors:
        raise errors[0]
