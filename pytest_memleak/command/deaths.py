"""Finds out how a rank ended that did not say so itself.

A pipe into `tee` hides a trainer's death from the command's exit status. The rank is no child of
the watcher, so only a pidfd tells its fate, from Linux 6.15 on.
"""

import signal
import struct
from typing import NamedTuple

import psutil

from ..recording import BY_OPTIMIZER
from ..support import text
from ..support.debug import suppressed
from ..support.unpatched import os
from .journal import RankState
from .processes import has_signal_in

# From <linux/pidfd.h>: the request, and a struct with a mask first and the wait status last.
_GET_INFO, _WITH_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("Q52xi")


class _Followed(NamedTuple):
    """What is noted about a rank while it still runs."""

    pidfd: int | None
    is_managed: bool  # A Python has started it, or a script has put it in the background.


class Deaths:
    """Holds a pidfd of each running rank, until the rank ends in order or until `close`."""

    def __init__(self) -> None:
        self._followed: dict[int, _Followed] = {}

    def follow(self, state: RankState) -> None:
        """Call it while the process runs."""
        if state.exited:
            self._forget(state.pid)
        elif state.pid not in self._followed:
            pidfd = None
            with suppressed(OSError, AttributeError):
                pidfd = os.pidfd_open(state.pid)
            self._followed[state.pid] = _Followed(pidfd, _is_managed(state.pid))

    def close(self) -> None:
        for pid in list(self._followed):
            self._forget(pid)

    def describe(self, state: RankState, memory_ran_out: bool) -> str | None:
        """Returns how a process that has ended unannounced died, or None if that is no failure.

        A server or a pool's worker is ended with SIGTERM when its work is done. A trainer is not.
        """
        pidfd, is_managed = self._followed.get(state.pid, (None, False))
        code = None if pidfd is None else _exit_code(pidfd)
        is_a_helper = is_managed and state.recording.step_is != BY_OPTIMIZER
        if code is None:
            unknown = "ended without its exit handlers, as when SIGKILL or a crash ends a process"
            return None if is_a_helper and not memory_ran_out else unknown
        in_order = code >= 0 or (is_a_helper and code == -signal.SIGTERM)
        return None if in_order else text.ending(code)

    def _forget(self, pid: int) -> None:
        if (pidfd := self._followed.pop(pid, (None,))[0]) is not None:
            os.close(pidfd)


def _is_managed(pid: int) -> bool:
    # A script's shell makes what it starts with `&` ignore Ctrl-C.
    ours, theirs = (has_signal_in(one, b"SigIgn", signal.SIGINT) for one in (os.getpid(), pid))
    with suppressed(psutil.Error):
        parent = psutil.Process(psutil.Process(pid).ppid())
        if parent.pid != os.getpid() and "python" in os.path.basename(parent.exe()):
            return True
    return theirs and not ours


def _exit_code(pidfd: int) -> int | None:
    import fcntl

    with suppressed(OSError):
        mask, status = _INFO.unpack(fcntl.ioctl(pidfd, _GET_INFO, _INFO.pack(_WITH_EXIT, 0)))
        return os.waitstatus_to_exitcode(status) if mask & _WITH_EXIT else None
    return None
