"""Makes a post-mortem of a report that its watcher was killed before finishing."""

import hashlib
import socket
from dataclasses import replace

import psutil

from ..probes import limits
from ..result import MemoryFailure, Result, Unfinished
from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes
from .processes import is_alive

_SAME_START_SECONDS = 2.0  # The system's clock may have been adjusted meanwhile.
_FILES_THAT_COUNT_KILLS = ("memory.events", "memory.oom_control", "vmstat")


def of_this_watcher(kills_file: str | None, kills: int | None, last_seen: str) -> Unfinished:
    began = psutil.Process().create_time()
    return Unfinished(_this_machine(), os.getpid(), began, kills_file, kills, last_seen)


def reviewed(result: Result) -> Result:
    """Begins the message of an unfinished result with what has become of its job."""
    if not (watcher := result.unfinished):
        return result
    is_here, failure = watcher.machine == _this_machine(), None
    if is_here and _still_runs(watcher):
        head = "The job is still running, and this is its verdict so far."
    elif is_here and _has_counted_a_kill(watcher):
        head = (
            "The job was killed together with its watcher, and the kernel has killed for memory "
            "there since this report was written."
        )
        cause = "growth" if result.verdict == "leak" else "does-not-fit"
        failure = MemoryFailure(cause=cause, allocated_mb=result.peak_host_mb)
    elif is_here:
        head = "The watcher was killed before the job's end, and the job most likely with it."
    else:
        head = (
            "This report was not finished: the job is still running on another machine, or it was "
            "killed together with its watcher."
        )
    message = "\n  ".join(filter(None, (head, watcher.last_seen, result.message)))
    verdict = "error" if result.passed else result.verdict
    return replace(
        result.failed_as(verdict, message),
        out_of_memory=failure or result.out_of_memory,
        unfinished=None,
    )


def _this_machine() -> str:
    """Reports get published, so this is a digest. It tells the containers of a machine apart."""
    words = socket.gethostname().encode()
    with suppressed(OSError):
        words += read_bytes("/proc/sys/kernel/random/boot_id") + os.readlink(b"/proc/self/ns/pid")
    return hashlib.sha256(words).hexdigest()[:12]


def _still_runs(watcher: Unfinished) -> bool:
    with suppressed(psutil.Error, ValueError, OverflowError):
        began = psutil.Process(watcher.pid).create_time()
        return is_alive(watcher.pid) and abs(began - watcher.began) < _SAME_START_SECONDS
    return False


def _has_counted_a_kill(watcher: Unfinished) -> bool:
    file = watcher.kills_file or ""
    is_the_kernels = os.path.realpath(file).startswith(("/sys/", "/proc/"))
    if watcher.kills is None or not (is_the_kernels and file.endswith(_FILES_THAT_COUNT_KILLS)):
        return False
    return (limits.kills(file) or 0) > watcher.kills
