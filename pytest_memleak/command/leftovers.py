"""Waits for processes that a command has left in the background, since they may yet take steps.

One that only serves, such as TensorBoard, never ends, so the wait has limits.
"""

import re
from dataclasses import dataclass

import psutil

from ..support.debug import suppressed
from ..support.unpatched import time
from .names import script_name
from .processes import JobProcesses

_MAY_START_A_TRAINER = re.compile(r"(python|pypy)[\d.t]*(\.exe)?|(ba|da|z|k)?sh")
_FIRST_LOOK_SECONDS = 2.0  # Any process is waited for this long, to see whether it is busy.
_EXEC_SECONDS = 0.02  # For a moment in `exec`, a process has no environment to be known by.
_BUSY_SHARE = 0.2  # of a core
_BUSY_TIMES_AS_LONG = 10  # A busy process is waited for this many times as long as an idle one.


@dataclass
class _Activity:
    """When a process was last seen to be busy. Until then, that is its start."""

    last_busy: float
    cpu_seconds: float
    read_at: float

    def update(self, cpu_seconds: float, now: float) -> None:
        if now - self.read_at < _FIRST_LOOK_SECONDS / 2:
            return
        if cpu_seconds - self.cpu_seconds > _BUSY_SHARE * (now - self.read_at):
            self.last_busy = now
        self.cpu_seconds, self.read_at = cpu_seconds, now


class Leftovers:
    """Says whether the watcher should wait on, once the command and all known ranks have ended."""

    def __init__(self, idle_seconds: float) -> None:
        """A Python or a shell is waited for until it has been idle for `idle_seconds`."""
        self.names: list[str] = []  # of the Pythons and shells that ran at the last look
        self._idle_seconds = max(idle_seconds, _FIRST_LOOK_SECONDS)
        self._activity: dict[int, _Activity] = {}  # by pid
        self._waiting_since: float | None = None

    def are_worth_waiting_for(self, job: JobProcesses) -> bool:
        if not (members := job.members()):
            time.sleep(_EXEC_SECONDS)
            members = job.members()
        now, is_wanted, self.names = time.time(), False, []
        self._waiting_since = self._waiting_since or now
        waited = now - self._waiting_since
        for process in members:
            with suppressed(psutil.Error):
                is_wanted |= self._may_yet_step(process, now) or waited < _FIRST_LOOK_SECONDS
        has_time = waited < _BUSY_TIMES_AS_LONG * self._idle_seconds
        return is_wanted and has_time and not job.was_signalled

    def start_over(self) -> None:
        """Call it while a rank runs, since a script in the background may start another next."""
        self._waiting_since = None
        for activity in self._activity.values():
            activity.last_busy = time.time()

    def _may_yet_step(self, process: psutil.Process, now: float) -> bool:
        cpu_seconds = sum(process.cpu_times()[:4])  # with the children that it has waited for
        first = _Activity(process.create_time(), cpu_seconds, now)
        activity = self._activity.setdefault(process.pid, first)
        activity.update(cpu_seconds, now)
        if not _MAY_START_A_TRAINER.fullmatch(re.split(r"[/\\]", process.exe())[-1]):
            return False
        self.names.append(script_name(process.cmdline() or [process.name()]))
        return now < activity.last_busy + self._idle_seconds
