"""Read how high memory rose between two moments, so that the same step reads the same again."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from ..compat.torch_private import loaded
from ..support.unpatched import os
from . import heap, process
from .objects import libc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's
_LARGE = 64 * 1024
_USUAL = 32 * 2**20  # where glibc's own threshold ends up


class HostPeakReader:
    """The kernel's record, which sees inside an operator and any language's memory.

    It wanders with what malloc keeps of freed blocks. So meanwhile each large block is mapped by
    itself, and given back at once.
    """

    side = "host"

    def __init__(self) -> None:
        self._c = ctypes.CDLL(None)
        self._c.malloc.restype, self._c.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
        self._c.free.argtypes = [ctypes.c_void_p]
        self._plugs: list[int] = []
        self._status = self._reset = -1

    def open(self) -> "HostPeakReader":
        """Apart from the work, since a sealed copy of the process can open nothing."""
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
        self._c.mallopt(_MMAP_THRESHOLD, _LARGE)
        try:
            yield
        finally:
            os.close(self._status)
            os.close(self._reset)
            while self._plugs:
                self._c.free(self._plugs.pop())
            self._c.mallopt(_MMAP_THRESHOLD, _USUAL)
            self._c.mallopt(_TRIM_THRESHOLD, 2 * _USUAL)

    def before_a_step(self) -> None:
        """Malloc would use the heap's holes first, so they are taken, and left untouched."""
        found, size = heap.find_heap(), _USUAL
        assert found
        heap.trim()
        while size >= _LARGE:
            before = found.read().reserved
            block = self._c.malloc(size)
            if block and found.read().reserved == before:
                self._plugs.append(block)
            else:
                self._c.free(block)
                size //= 2

    def read(self) -> tuple[int, int]:
        """The level now, and the highest since the last reading.

        Both without pages of files: a forked copy maps library code anew as it first runs it.
        """
        status = os.pread(self._status, 4096, 0)
        os.write(self._reset, b"5")
        level, highest, files = (
            int((status.partition(name)[2] or b"0").split(None, 1)[0])
            for name in (b"VmRSS:", b"VmHWM:", b"RssFile:")
        )
        return 1024 * (level - files), 1024 * (highest - files)


class CudaPeakReader:
    """torch's record is the user's, so the highest level is bounded by what was allocated."""

    side = "cuda"

    def __init__(self, index: int) -> None:
        self._index, self._level, self._total = index, 0, 0

    def at_work(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def before_a_step(self) -> None:
        pass

    def read(self) -> tuple[int, int]:
        stats: Any = loaded().cuda.memory_stats_as_nested_dict(self._index)
        now = stats["allocated_bytes"]["all"]
        highest = min(self._level + now["allocated"] - self._total, now["peak"])
        self._level, self._total = now["current"], now["allocated"]
        return self._level, max(highest, self._level)
