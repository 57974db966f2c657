"""Wait for processes that a command has left in the background, since they may yet take steps.

One that only serves, such as TensorBoard, never ends, so the wait has limits.
"""

import re
from dataclasses import dataclass

import psutil

from ..support.debug import suppressed
from ..support.unpatched import time
from .job import Job
from .names import script_name

_MAY_START_A_TRAINER = re.compile(r"(python|pypy)[\d.t]*(\.exe)?|(ba|da|z|k)?sh")
_LOOK_SECONDS = 2.0  # for which any process is looked at, to see whether it is busy
_EXEC_SECONDS = 0.02
_BUSY_SHARE = 0.2  # of a core
_TIMES_AS_LONG = 10  # as an idle process, that a busy one is waited for


@dataclass
class _Seen:
    cpu_seconds: float
    at: float
    busy_at: float  # the last time that it was, or its start


class Leftovers:
    def __init__(self, patience: float) -> None:
        """An idle Python or shell is waited for until it is `patience` seconds old."""
        self.names: list[str] = []  # of the Pythons and shells that ran at the last look
        self._patience = max(patience, _LOOK_SECONDS)
        self._seen: dict[int, _Seen] = {}
        self._since: float | None = None

    def worth_waiting_for(self, job: Job) -> bool:
        # For a moment in `exec`, a process shows no environment, by which it would be known.
        if not (members := job.members()):
            time.sleep(_EXEC_SECONDS)
            members = job.members()
        now, wanted, self.names = time.time(), False, []
        self._since = self._since or now
        for process in members:
            with suppressed(psutil.Error):
                wanted |= self._is_wanted(process, now) or now < self._since + _LOOK_SECONDS
        return wanted and not job.signalled and now < self._since + _TIMES_AS_LONG * self._patience

    def reset(self) -> None:
        """A rank runs, and after it a script in the background may start another."""
        self._since = None
        for seen in self._seen.values():
            seen.busy_at = time.time()

    def _is_wanted(self, process: psutil.Process, now: float) -> bool:
        cpu_seconds = sum(process.cpu_times()[:4])  # with the children that it has waited for
        seen = self._seen.setdefault(process.pid, _Seen(cpu_seconds, now, process.create_time()))
        if now - seen.at >= _LOOK_SECONDS / 2:
            busy = cpu_seconds - seen.cpu_seconds > _BUSY_SHARE * (now - seen.at)
            seen.cpu_seconds, seen.at, seen.busy_at = (
                cpu_seconds,
                now,
                now if busy else seen.busy_at,
            )
        if not _MAY_START_A_TRAINER.fullmatch(re.split(r"[/\\]", process.exe())[-1]):
            return False
        self.names.append(script_name(process.cmdline() or [process.name()]))
        return now < seen.busy_at + self._patience
