"""Reads the memory of child processes, such as DataLoader workers.

A child counts by what it has gained since it was first seen. What it shares with its parent
from the fork is so never counted twice, and a worker that restarts begins again from nothing.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .. import signals as s
from ..compat.torch_private import COMPILE_POOL
from ..recording import Copying, Totals
from ..support import debug
from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes, time
from . import process
from .probe import Probe
from .process import GONE, PROC, Process, Segments, Status
from .workers import SharedPage

# A child is named as growing if it has gained over this share of what the fastest has.
_GROWING_SHARE = 0.5
# Any worker copies pages in this many steps, as it starts.
_START_UP_STEPS = 16
# Copying is first measured after page faults of this size, and reported from twice as much on.
_FIRST_COPY_BYTES = 2_000_000
_REPORTED_COPY_BYTES = 2 * _FIRST_COPY_BYTES
# Measuring it may take this share of the run's time.
_COPY_TIME_SHARE = 0.01


class Gains(NamedTuple):
    """What all children together have gained since each was first seen."""

    live: int
    resident: int
    descriptors: int  # of the child that has gained most
    threads: int  # likewise
    processes: int
    segments: Segments


_NO_GAINS = Gains(0, 0, 0, 0, 0, {})


class ChildrenProbe(Probe):
    """Reads `children`, `children_resident` and `processes`, and adds the children's handles."""

    def __init__(self, is_rank: Callable[[int], bool]) -> None:
        self._children = Children(is_rank)
        self.family = self._children.family
        self.segments: Segments = {}  # the children's shared memory, at the last reading
        self._was_diagnosed = False
        self._copying_before_diagnosis: Copying | None = None

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        gains = self._children.read(step)
        self.segments = gains.segments
        if gains.processes:
            sample[s.CHILDREN] = gains.live
            sample[s.CHILDREN_RESIDENT] = gains.resident
            sample[s.PROCESSES] = gains.processes
            sample[s.DESCRIPTORS] += gains.descriptors
            sample[s.THREADS] += gains.threads

    def before_diagnosis(self, step: int) -> None:
        # A diagnosis in a worker walks over its objects, which copies their pages.
        self._copying_before_diagnosis = self._copying(step)
        self._was_diagnosed = True

    def add_to_totals(self, step: int, totals: Totals) -> Totals:
        growing = tuple(self._children.growing())
        return replace(totals, growing_children=growing, copying=self._copying(step))

    def notes(self) -> Iterator[str]:
        if not process.TELLS_PRIVATE:
            yield "Copy-on-write is not measured on this system."

    def _copying(self, step: int) -> Copying | None:
        if self._was_diagnosed:
            return self._copying_before_diagnosis
        return self._children.copying(step)


class _CopyReading(NamedTuple):
    """How much copy-on-write had copied in a child by some step."""

    step: int
    faulted: int
    copied: int  # private memory that new allocations do not explain


@dataclass
class _Child:
    """A running child, as it was when first seen and with what it has gained since."""

    process: Process
    first: Status
    first_descriptors: int
    seen_at: int  # step
    parent: int
    resident: int = 0
    live: int = 0
    worker: int | None = None  # its id in a DataLoader
    faulted_at_start: int | None = None
    copy_readings: list[_CopyReading] = field(default_factory=list)

    @property
    def name(self) -> str:
        role = "child process" if self.worker is None else f"DataLoader worker {self.worker}"
        return f"{role} (pid {self.process.pid})"


class Children:
    """Finds this process's descendants as they appear, and follows them until they are reaped."""

    def __init__(self, is_rank: Callable[[int], bool] = lambda pid: False) -> None:
        """A child that `is_rank` measures itself, so it and its descendants are left out."""
        self._is_rank = is_rank
        self._of_other_ranks: set[int] = set()
        self._children: dict[int, _Child] = {}
        self._unreaped: set[int] = set()  # they have ended, yet each still takes a process id
        self._seen_pids: set[int] = set()
        self._newest_pid = b""
        self._copy_on_write = _CopyOnWrite()

    def read(self, step: int) -> Gains:
        self._discover(step)
        if not (self._children or self._unreaped):
            return _NO_GAINS
        page = SharedPage.current
        descriptors = threads = 0
        segments: Segments = {}
        for pid, child in list(self._children.items()):  # parents come first
            if child.parent in self._of_other_ranks or self._is_rank(pid):
                self._of_other_ranks.add(pid)
                del self._children[pid]
                continue
            try:
                status = child.process.status()
                opened = child.process.descriptors() - child.first_descriptors
                segments.update(child.process.shared_segments(status))
            except GONE as error:
                debug.log_suppressed(error)
                del self._children[pid]
                self._unreaped.add(pid)
                continue
            descriptors = max(descriptors, opened)
            threads = max(threads, status.threads - child.first.threads)
            child.live = child.resident = status.resident - child.first.resident
            if page and (reading := page.reading(pid)):
                child.worker, child.live = reading
        children = self._children.values()
        if page and children:
            page.request()
        self._copy_on_write.follow(children, step, is_final=False)
        live, resident = sum(c.live for c in children), sum(c.resident for c in children)
        self._unreaped = set(filter(self._is_ours, self._unreaped))
        processes = len(children) + len(self._unreaped)
        return Gains(live, resident, descriptors, threads, processes, segments)

    def family(self) -> set[int]:
        """Returns the ids of this process and its descendants."""
        return {os.getpid(), *self._children, *self._unreaped}

    def growing(self) -> list[str]:
        """Returns the names of the children that have gained most."""
        gains = {child.name: max(child.live, child.resident) for child in self._children.values()}
        most = max(gains.values(), default=0)
        return [name for name, gain in gains.items() if gain > _GROWING_SHARE * most]

    def copying(self, step: int) -> Copying | None:
        """Returns what copy-on-write takes in the workers, if that is worth a warning."""
        self._copy_on_write.follow(self._children.values(), step, is_final=True)
        return self._copy_on_write.worst

    def _is_ours(self, pid: int) -> bool:
        with suppressed(*GONE):
            parent, _ = process.lineage(pid)
            return parent == os.getpid() or parent in self._children
        return False

    def _discover(self, step: int) -> None:
        if not (may_have_children() or self._may_have_orphans()):
            return
        new, me = self._new_processes(), os.getpid()
        family = {me, *self._children}
        # Each round finds one generation. A daemon has left its parent, but if this process leads
        # a session, that still shows it.
        while found := [
            pid for pid, (parent, leader) in new.items() if parent in family or leader == me
        ]:
            for pid in found:
                parent, _ = new.pop(pid)
                try:
                    if not _is_compile_pool(pid):
                        family.add(pid)
                        child = Process(pid)
                        first, descriptors = child.status(), child.descriptors()
                        self._children[pid] = _Child(child, first, descriptors, step, parent)
                except GONE as error:
                    debug.log_suppressed(error)
                    self._unreaped.add(pid)

    def _new_processes(self) -> dict[int, tuple[int, int]]:
        """Returns the lineage of each process that is new, since asking all of them is slow."""
        present, new = process.pids(), {}
        for pid in present - self._seen_pids - {os.getpid()}:
            with suppressed(*GONE):
                new[pid] = process.lineage(pid)
        self._seen_pids = present
        self._of_other_ranks &= present
        return new

    def _may_have_orphans(self) -> bool:
        """Whether this process leads a session, and any process has started since the last call."""
        if not PROC or os.getsid(0) != os.getpid():
            return False
        before, self._newest_pid = self._newest_pid, read_bytes("/proc/loadavg").split()[-1]
        return before != self._newest_pid


class _CopyOnWrite:
    """Estimates how fast the workers copy the pages that they share with their parent.

    Counting a process's private pages is slow. So one worker stands for all, and it is read only
    when its page faults have doubled.
    """

    def __init__(self) -> None:
        self.worst: Copying | None = None
        self._rest_until = 0.0

    def follow(self, children: Collection[_Child], step: int, is_final: bool) -> None:
        if not children or not process.TELLS_PRIVATE:
            return
        child = min(children, key=lambda child: (child.worker is None, child.seen_at))
        if step < child.seen_at + _START_UP_STEPS:
            return
        with suppressed(*GONE):
            total, readings = child.process.faulted_bytes(), child.copy_readings
            child.faulted_at_start = child.faulted_at_start or total
            faulted = total - child.faulted_at_start
            is_due = faulted >= max([_FIRST_COPY_BYTES, *(2 * one.faulted for one in readings)])
            began = time.monotonic()
            if (is_final and readings) or (is_due and began >= self._rest_until):
                copied = child.process.private_bytes() - child.resident
                readings.append(_CopyReading(step, faulted, copied))
                self._rest_until = began + (time.monotonic() - began) / _COPY_TIME_SHARE
                workers = sum(one.worker is not None for one in children) or len(children)
                self._keep_if_worst(child, workers)

    def _keep_if_worst(self, child: _Child, workers: int) -> None:
        first, last = child.copy_readings[0], child.copy_readings[-1]
        copied = min(last.copied - first.copied, last.faulted - first.faulted)
        if copied < _REPORTED_COPY_BYTES or last.step <= first.step:
            return
        if workers * copied > (self.worst.copied if self.worst else 0):
            rate = workers * copied / (last.step - first.step)
            self.worst = Copying(rate, workers * copied, workers * child.first.resident, workers)


def may_have_children() -> bool:
    """Tells with one system call, where listing the processes takes a third of a sample's time."""
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which reaps none
    except ChildProcessError:
        return False
    return True


def _is_compile_pool(pid: int) -> bool:
    """Whether it is torch.compile's pool of helpers, which grows for seconds as it starts."""
    return any(part.endswith(COMPILE_POOL) for part in process.command(pid)[:2])
