"""Memory of child processes, such as DataLoader workers.

A child counts by what it has gained since it was first seen. What it shares with its parent
from the fork is so never counted twice, and a worker that restarts begins again from nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..compat.torch_private import COMPILE_POOL
from ..recording import Copying
from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes, time
from .process import GONE, PROC, TELLS_PRIVATE, Process, Status, command, lineage, pids
from .workers import SharedPage

_START_UP_STEPS = 16
_COPY_THRESHOLD = 2_000_000
_COPY_TIME_SHARE = 0.01


class Gains(NamedTuple):
    live: int
    resident: int
    descriptors: int  # of the child that has gained most
    threads: int
    processes: int
    segments: dict[tuple[bytes, bytes], int]


class _Mark(NamedTuple):
    step: int
    faulted: int
    copied: int  # private memory that new allocations don't explain


@dataclass
class _Child:
    process: Process
    first: Status
    first_descriptors: int
    seen_at: int
    parent: int
    resident: int = 0  # gained since first seen
    live: int = 0
    worker: int | None = None
    faulted_at_start: int | None = None
    marks: list[_Mark] = field(default_factory=list)

    @property
    def name(self) -> str:
        role = "child process" if self.worker is None else f"DataLoader worker {self.worker}"
        return f"{role} (pid {self.process.pid})"


def may_have_children() -> bool:
    """One system call, where listing the processes takes a third of a sample's time."""
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which reaps none
    except ChildProcessError:
        return False
    return True


def _compiles(pid: int) -> bool:
    """torch.compile's pool of helpers takes seconds to start, whatever the steps do."""
    return any(part.endswith(COMPILE_POOL) for part in command(pid)[:2])


class Children:
    def __init__(self) -> None:
        self.is_rank: Callable[[int], bool] = lambda pid: False  # it then answers for itself
        self._of_other_ranks: set[int] = set()
        self._children: dict[int, _Child] = {}
        self._unreaped: set[int] = set()  # ended, yet each still takes a process id
        self._seen_pids: set[int] = set()
        self._copying: Copying | None = None
        self._rest_until = 0.0
        self._newest_pid = b""

    def read(self, step: int) -> Gains:
        self._discover(step)
        page = SharedPage.current
        descriptors = threads = 0
        segments: dict[tuple[bytes, bytes], int] = {}
        for pid, child in list(self._children.items()):  # parents come first
            if child.parent in self._of_other_ranks or self.is_rank(pid):
                self._of_other_ranks.add(pid)
                del self._children[pid]
                continue
            try:
                status = child.process.status()
                descriptors = max(
                    descriptors, child.process.descriptors() - child.first_descriptors
                )
                segments.update(child.process.shared_segments(status))
            except GONE:
                del self._children[pid]
                self._unreaped.add(pid)
                continue
            threads = max(threads, status.threads - child.first.threads)
            child.live = child.resident = status.resident - child.first.resident
            if page and (reading := page.reading(pid)):
                child.worker, child.live = reading
        if page and self._children:
            page.request()
        self._follow_copying(step, last=False)
        children = self._children.values()
        live, resident = sum(c.live for c in children), sum(c.resident for c in children)
        self._unreaped = set(filter(self._is_ours, self._unreaped))
        processes = len(children) + len(self._unreaped)
        return Gains(live, resident, descriptors, threads, processes, segments)

    def family(self) -> set[int]:
        return {os.getpid(), *self._children, *self._unreaped}

    def _is_ours(self, pid: int) -> bool:
        with suppressed(*GONE):
            parent = lineage(pid)[0]
            return parent == os.getpid() or parent in self._children
        return False

    def growing(self) -> list[str]:
        """The children that have gained most, by name."""
        gains = {c.name: max(c.live, c.resident) for c in self._children.values()}
        most = max(gains.values(), default=0)
        return [name for name, gain in gains.items() if gain > most / 2]

    def copying(self, step: int) -> Copying | None:
        self._follow_copying(step, last=True)
        return self._copying

    def _discover(self, step: int) -> None:
        """Look only at processes that are new, since asking each for its parent is slow."""
        if not (may_have_children() or self._may_have_orphans()):
            return
        present, new = pids(), {}
        for pid in present - self._seen_pids:
            with suppressed(*GONE):
                new[pid] = lineage(pid)
        self._seen_pids = present
        self._of_other_ranks &= present
        me = os.getpid()
        new.pop(me, None)
        family = {me, *self._children}
        # A daemon has left its parent. If this process leads a session, that still shows it.
        while found := [
            p for p, (parent, leader) in new.items() if parent in family or leader == me
        ]:
            for pid in found:
                parent, _ = new.pop(pid)
                try:
                    if not _compiles(pid):
                        family.add(pid)
                        process = Process(pid)
                        self._children[pid] = _Child(
                            process, process.status(), process.descriptors(), step, parent
                        )
                except GONE:
                    self._unreaped.add(pid)

    def _may_have_orphans(self) -> bool:
        if not PROC or os.getsid(0) != os.getpid():
            return False
        before, self._newest_pid = self._newest_pid, read_bytes("/proc/loadavg").split()[-1]
        return before != self._newest_pid

    def _follow_copying(self, step: int, last: bool) -> None:
        """Read one worker's private memory whenever its page faults have doubled."""
        if not TELLS_PRIVATE or not self._children:
            return
        child = min(self._children.values(), key=lambda c: (c.worker is None, c.seen_at))
        if step < child.seen_at + _START_UP_STEPS:
            return
        with suppressed(*GONE):
            total = child.process.faulted_bytes()
            child.faulted_at_start = child.faulted_at_start or total
            faulted = total - child.faulted_at_start
            due = faulted >= max([_COPY_THRESHOLD, *(2 * mark.faulted for mark in child.marks)])
            began = time.monotonic()
            if (last and child.marks) or (due and began >= self._rest_until):
                copied = child.process.private_bytes() - child.resident
                child.marks.append(_Mark(step, faulted, copied))
                self._rest_until = began + (time.monotonic() - began) / _COPY_TIME_SHARE
                self._note_copying(child)

    def _note_copying(self, child: _Child) -> None:
        first, last = child.marks[0], child.marks[-1]
        copied = min(last.copied - first.copied, last.faulted - first.faulted)
        workers = sum(c.worker is not None for c in self._children.values()) or len(self._children)
        worst = self._copying.copied if self._copying else 0
        if copied >= 2 * _COPY_THRESHOLD and workers * copied > worst and last.step > first.step:
            rate = workers * copied / (last.step - first.step)
            self._copying = Copying(rate, workers * copied, workers * child.first.resident, workers)
