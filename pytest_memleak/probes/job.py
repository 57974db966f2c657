"""Reads the processes of a job from outside. It runs no code in them, and never stops them.

A page that several processes share counts once. A forked child is charged only with what it has
made or copied since the fork, and shared memory is divided among those that use it. Mapped files do
not count, since the kernel can take their pages back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import psutil

from ..support import debug
from ..support.debug import suppressed
from ..support.unpatched import time
from . import process
from .driver import Driver, Unavailable
from .process import GONE, Process, Status

# Counting what a process shares is slow, and may take this share of a core.
_SHARING_TIME_SHARE = 0.001
_FIRST_SHARING_SECONDS = 0.1  # which it may take in any case
_LEAST_SHARED_BYTES = 4_000_000
# A process may become another program, most likely in its first readings.
_FIRST_LOOKS, _LOOK_EVERY = 8, 16


class Reading(NamedTuple):
    """One process at one moment. Sizes are in bytes."""

    pid: int
    parent: int
    name: str
    resident: int
    gpu: int
    peak: int  # the kernel's record, with mapped files
    files: int  # the resident part of those


class Gpus(Protocol):
    """Tells who holds the memory of a machine's GPUs, as a `Driver` does."""

    def uuids(self) -> list[str]: ...

    def bytes_by_process(self, uuid: str) -> dict[int, int]: ...

    def room(self, uuid: str) -> tuple[int, int]: ...

    def close(self) -> None: ...


@dataclass
class _Member:
    process: Process
    parent: int
    name: str = ""
    is_a_fork: bool = False
    readings: int = 0
    shared: int | None = None  # of its resident bytes, those that count for another process
    shared_at: float = 0.0


class JobReader:
    """Follows one process and all that it starts, also once they have lost their parent."""

    def __init__(
        self,
        pid: int,
        name_of: Callable[[Sequence[str]], str],
        is_an_orphan: Callable[[int], bool] = lambda pid: False,
        gpus: Gpus | None = None,
    ) -> None:
        """`is_an_orphan` recognises a process of the job whose parent has already ended.

        Without `gpus`, NVML is asked about the machine's own.
        """
        self.unread_gpus = ""  # why GPU memory cannot be read, if there is a GPU
        self.gpu_rooms: dict[int, tuple[int, int]] = {}  # free and in all, on each pid's main GPU
        self._name_of, self._is_an_orphan = name_of, is_an_orphan
        self._members = {pid: _Member(Process(pid), 0)}
        self._seen: set[int] = set()
        self._began, self._spent_on_sharing = time.monotonic(), 0.0
        self._driver = gpus
        with suppressed(Unavailable):
            self._driver = gpus or Driver()

    def close(self) -> None:
        if self._driver:
            self._driver.close()

    def read(self) -> list[Reading]:
        """Returns the processes that are still running, parents first."""
        self._discover()
        statuses = {}
        for pid, member in list(self._members.items()):
            try:
                statuses[pid] = member.process.status()
                self._look_at(member)
            except GONE as error:
                debug.log_suppressed(error)
                statuses.pop(pid, None)
                del self._members[pid]
        self._count_what_is_shared(statuses)
        gpus = self._gpu_bytes()
        return [self._reading(pid, status, gpus.get(pid, 0)) for pid, status in statuses.items()]

    def _reading(self, pid: int, status: Status, gpu: int) -> Reading:
        member, own = self._members[pid], status.resident + status.shared
        if member.shared is None:  # Until it is counted, all that a fork has is its parent's.
            member.shared = own if member.is_a_fork else 0
        files = max(status.resident_with_files - own, 0)
        own = max(own - member.shared, 0)
        return Reading(pid, member.parent, member.name, own, gpu, status.peak, files)

    def _look_at(self, member: _Member) -> None:
        if member.readings < _FIRST_LOOKS or member.readings % _LOOK_EVERY == 0:
            pid = member.process.pid
            words = [word for word in process.command(pid) if word]
            member.name = self._name_of(words) if words else member.name
            is_a_fork = member.parent in self._members and process.is_a_fork(pid)
            if is_a_fork != member.is_a_fork:
                member.is_a_fork, member.shared, member.shared_at = is_a_fork, None, 0.0
        member.readings += 1

    def _discover(self) -> None:
        present, new = process.pids(), {}
        for pid in sorted(present - self._seen - self._members.keys()):
            with suppressed(*GONE):
                new[pid] = process.lineage(pid)[0]
        self._seen = present
        orphans = {pid for pid, parent in new.items() if parent not in new}
        orphans = {p for p in orphans if new[p] not in self._members and self._is_an_orphan(p)}
        # Each round finds one generation.
        while found := [pid for pid in new if new[pid] in self._members or pid in orphans]:
            for pid in found:
                parent = new.pop(pid)
                with suppressed(psutil.Error):
                    self._members[pid] = _Member(Process(pid), parent)

    def _count_what_is_shared(self, statuses: dict[int, Status]) -> None:
        """Counts it for as many processes as there is time for, those longest ago first."""
        if not process.TELLS_PRIVATE:
            return
        for pid in sorted(statuses, key=lambda pid: self._members[pid].shared_at):
            member, status, busy = self._members[pid], statuses[pid], time.thread_time()
            now = time.monotonic()
            allowed = _FIRST_SHARING_SECONDS + _SHARING_TIME_SHARE * (now - self._began)
            if not member.is_a_fork and status.shared < _LEAST_SHARED_BYTES:
                member.shared = 0
            elif self._spent_on_sharing < allowed:
                with suppressed(*GONE):
                    private, share_of_shared = member.process.own_pages()
                    own = share_of_shared + (private if member.is_a_fork else status.resident)
                    member.shared = max(status.resident + status.shared - own, 0)
                member.shared_at = now
                self._spent_on_sharing += time.thread_time() - busy

    def _gpu_bytes(self) -> dict[int, int]:
        """Returns each process's bytes on the GPU of which it has most."""
        most: dict[int, int] = {}
        try:
            for uuid in self._driver.uuids() if self._driver else ():
                assert self._driver
                held = self._driver.bytes_by_process(uuid)
                for pid in held.keys() & self._members.keys():
                    if held[pid] > most.get(pid, 0):
                        most[pid], self.gpu_rooms[pid] = held[pid], self._driver.room(uuid)
                if held and not held.keys() & self._seen:
                    self.unread_gpus = "NVML shows other process ids, as it does in a container"
        except Unavailable as reason:
            self.unread_gpus, self._driver = str(reason), None
        self.gpu_rooms = {pid: self.gpu_rooms[pid] for pid in most}
        return most
