"""Reads how high memory rose between two moments, such as the start and the end of a line."""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterator
from typing import Any, Protocol

from ..compat import torch_private
from ..compat.torch_private import loaded
from ..support.debug import suppressed
from ..support.unpatched import os
from . import block_stacks, heap, process
from .objects import libc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the numbers of two of mallopt's parameters
_LARGE_BYTES = 64 * 1024
_USUAL_THRESHOLD = 32 * 2**20  # glibc's own threshold for mapping a block ends up here.
_STATUS_BYTES = 4096
_MAX_EVENTS, _BLOCK_BYTES = 100_000, 512  # of the CUDA allocator


class PeakReader(Protocol):
    """Is read at any moments of some steps, all within one `at_work` block."""

    side: str  # "host" or "cuda"

    def at_work(self) -> contextlib.AbstractContextManager[None]: ...

    def before_a_step(self) -> None: ...

    def read(self) -> tuple[int, int]:
        """Returns the bytes in use now, and the most that were since the last reading."""

    def exact_highs(self, highs: list[int]) -> list[int]:
        """Corrects the second figures of this step's readings, if it knows better by now."""
        return highs


class HostPeakReader(PeakReader):
    """Reads and resets the kernel's record, which sees inside an operator and any language.

    That record wanders with what malloc keeps of freed blocks. So meanwhile each large block is
    mapped by itself and given back at once, and the same step reads the same again. This changes
    the process, and is only for one that is about to end.
    """

    side = "host"

    def __init__(self) -> None:
        self._c = ctypes.CDLL(None)
        self._c.malloc.restype, self._c.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
        self._c.free.argtypes = [ctypes.c_void_p]
        self._filled_holes: list[int] = []
        self._status = self._reset = -1

    def open(self) -> "HostPeakReader":
        """Opens its files ahead of the work, since a sealed copy of the process can open none."""
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._reset = os.open("/proc/self/clear_refs", os.O_WRONLY)
        return self

    @staticmethod
    def works() -> bool:
        found = heap.find_heap()
        plain = found and found.knows_reserved and found.sees_tensors and hasattr(libc(), "mallopt")
        return bool(plain and process.PROC and process.reset_peak_resident())

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        if self._status < 0:
            self.open()
        self._c.mallopt(_MMAP_THRESHOLD, _LARGE_BYTES)
        try:
            yield
        finally:
            os.close(self._status)
            os.close(self._reset)
            while self._filled_holes:
                self._c.free(self._filled_holes.pop())
            self._c.mallopt(_MMAP_THRESHOLD, _USUAL_THRESHOLD)
            self._c.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_THRESHOLD)

    def before_a_step(self) -> None:
        """Malloc would use the heap's holes first, so they are taken, and left untouched."""
        found, size = heap.find_heap(), _USUAL_THRESHOLD
        assert found
        heap.trim()
        while size >= _LARGE_BYTES:
            before = found.read().reserved
            block = self._c.malloc(size)
            if block and found.read().reserved == before:
                self._filled_holes.append(block)
            else:
                self._c.free(block)
                size //= 2

    def read(self) -> tuple[int, int]:
        """Pages of files are left out, since a forked copy maps library code anew."""
        status = os.pread(self._status, _STATUS_BYTES, 0)
        os.write(self._reset, b"5")
        level, highest, files = (
            int((status.partition(name)[2] or b"0").split(None, 1)[0])
            for name in (b"VmRSS:", b"VmHWM:", b"RssFile:")
        )
        return 1024 * (level - files), 1024 * (highest - files)


class PassiveHostPeakReader(PeakReader):
    """Changes nothing in the process, and so suits a job that goes on afterwards.

    The level is that of the live bytes. What came and went between two readings shows in the pages
    that were touched for the first time, and can be no more than the kernel's record allows. A
    temporary that fits into memory which malloc had kept is missed, and raises no peak either.
    """

    side = "host"

    def __init__(self) -> None:
        self._level = self._resident = self._touched = 0

    @staticmethod
    def works() -> bool:
        found = heap.find_heap()
        return bool(process.PROC and found and found.sees_tensors)

    def at_work(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def before_a_step(self) -> None:
        pass

    def read(self) -> tuple[int, int]:
        import resource

        usage = resource.getrusage(resource.RUSAGE_SELF)
        touched = usage.ru_minflt * mmap.PAGESIZE
        highest = self._level + min(
            touched - self._touched, 1024 * usage.ru_maxrss - self._resident
        )
        self._level, self._touched = heap.live_bytes(), touched
        self._resident = process.quick_sample()[1]
        return self._level, max(highest, self._level)


class CudaPeakReader(PeakReader):
    """Leaves torch's record of the peak to the user.

    So a reading only bounds a rise by what was allocated. The allocator's history then gives the
    order of the allocations and frees between two readings, unless the job records one itself.
    """

    side = "cuda"

    def __init__(self, index: int) -> None:
        self._index, self._level, self._total = index, 0, 0
        self._is_recording = False
        self._readings: list[tuple[int, int]] = []  # the level, and the allocations so far

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        block_stacks.stop()
        with suppressed(RuntimeError):  # cudaMallocAsync keeps no history.
            if not torch_private.cuda_history_is_on():
                torch_private.record_cuda_history(context=None, max_entries=_MAX_EVENTS)
                self._is_recording = True
        try:
            yield
        finally:
            if self._is_recording:
                torch_private.record_cuda_history(enabled=None)

    def before_a_step(self) -> None:
        self._readings = []

    def read(self) -> tuple[int, int]:
        stats: Any = loaded().cuda.memory_stats_as_nested_dict(self._index)
        now = stats["allocated_bytes"]["all"]
        highest = min(self._level + now["allocated"] - self._total, now["peak"])
        self._level, self._total = now["current"], now["allocated"]
        self._readings.append((self._level, stats["allocation"]["all"]["allocated"]))
        return self._level, max(highest, self._level)

    def exact_highs(self, highs: list[int]) -> list[int]:
        if not self._is_recording:
            return highs
        moves = _allocations(torch_private.cuda_snapshot()["device_traces"][self._index])
        earlier = self._readings[-1][1] - (len(moves) - 1)  # allocations before the history
        if earlier >= self._readings[0][1]:
            return highs
        # The history has the sizes that were asked for, so its level drifts from the counter's.
        offset, exact = self._readings[-1][0] - moves[-1][0], []
        for (before, begin), (after, end) in reversed([*itertools.pairwise(self._readings)]):
            lowest, highest = moves[end - earlier][0], moves[end - earlier - 1][1]
            offset = after - min(max(after - offset, lowest), highest)
            tops = (top + offset for _, top in moves[begin - earlier : end - earlier])
            exact.append(max(before, after, *tops))
        return [min(pair) for pair in zip(highs, [highs[0], *reversed(exact)], strict=True)]


def _allocations(events: list[dict[str, Any]]) -> list[tuple[int, int]]:
    """Returns the level before and after each allocation of a history, and then its last level."""
    moves, level = [], 0
    for event in events:
        size = -(-event["size"] // _BLOCK_BYTES) * _BLOCK_BYTES
        if event["action"] == "alloc":
            moves.append((level, level := level + size))
        elif event["action"] == "free_requested":
            level -= size
    return [*moves, (level, level)]
