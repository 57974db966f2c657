"""Tells what the job's other threads are doing."""

import sys
import threading

from ..compat import frames
from ..support.debug import suppressed
from ..support.unpatched import time
from .ownership import running_user_frames, user_frames


def other_threads() -> bool:
    """Whether the user's code also runs on a thread that is not traced."""
    if not frames.other_threads_are_readable():
        return threading.active_count() > 1
    return len(running_user_frames()) > len([*user_frames(sys._getframe(1))])


def has_other_threads() -> bool:
    """Whether the job runs Python on any other thread, the user's code or a library's."""
    return bool(sys._current_frames().keys() - _our_threads())


def time_of_other_threads() -> list[object]:
    """It differs between two calls if one of Python's other threads has run meanwhile."""
    ours = _our_threads()
    others = [thread for thread in threading.enumerate() if thread.ident not in ours]
    with suppressed(OSError):  # one has ended
        if sys.platform == "linux":  # whose clock for a thread follows from that one's id
            return [time.clock_gettime_ns(~(t.native_id or 0) << 3 | 6) for t in others]
    return [object() for _ in others]


def _our_threads() -> set[int | None]:
    ours = (thread.ident for thread in threading.enumerate() if thread.name.startswith("memleak-"))
    return {threading.get_ident(), *ours}
