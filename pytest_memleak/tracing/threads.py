"""Tells what the job's other threads are doing."""

import sys
import threading

from ..compat import frames
from ..support.debug import suppressed
from ..support.unpatched import time
from .ownership import running_user_frames, user_frames

_OUR_THREAD_NAMES = "memleak-"
# Linux makes the id of a CPU clock from a thread's id and three bits for the kind of clock.
_CLOCK_KIND_BITS = 3
_SCHEDULED_TIME_OF_A_THREAD = 0b110


def other_threads_run_user_code() -> bool:
    """Returns True if the user's code also runs on another thread, which is not traced."""
    if not frames.other_threads_are_readable():
        return threading.active_count() > 1
    return len(running_user_frames()) > len([*user_frames(sys._getframe(1))])


def other_threads_run_python() -> bool:
    """Returns True if the job runs Python on another thread, the user's code or a library's."""
    return bool(sys._current_frames().keys() - _this_thread_and_ours())


def time_of_other_threads() -> list[object]:
    """Returns a value that differs between two calls if another Python thread has run meanwhile.

    It is empty if there is no other thread. Where their clocks cannot be read, it always differs.
    """
    excluded = _this_thread_and_ours()
    others = [thread for thread in threading.enumerate() if thread.ident not in excluded]
    with suppressed(OSError):  # A thread has just ended.
        if sys.platform == "linux":
            return [time.clock_gettime_ns(_cpu_clock(thread)) for thread in others]
    return [object() for _ in others]


def _cpu_clock(thread: threading.Thread) -> int:
    """Returns the id of a thread's CPU clock on Linux.

    `time.pthread_getcpuclockid` gives the same, but can crash if the thread has ended.
    """
    return (~(thread.native_id or 0) << _CLOCK_KIND_BITS) | _SCHEDULED_TIME_OF_A_THREAD


def _this_thread_and_ours() -> set[int | None]:
    ours = (t.ident for t in threading.enumerate() if t.name.startswith(_OUR_THREAD_NAMES))
    return {threading.get_ident(), *ours}
