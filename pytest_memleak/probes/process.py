"""What the operating system says about one process."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from typing import NamedTuple

import psutil

PROC = os.path.exists("/proc/self/statm")
GONE = (OSError, psutil.Error)

_STATUS = re.compile(rb"\n(Vm(?:Size|RSS|Data|Swap)|RssAnon|Threads):\s+(\d+)")
_SHARED = re.compile(
    rb"^(\w+)-(\w+) ...s (\w+) \S+ (\d+) +(?:/dev/shm/|/memfd:|/dev/zero|/SYSV|\[anon_shmem)",
    re.MULTILINE,
)


class Status(NamedTuple):
    resident: int  # anonymous pages, swapped ones included; mapped files are not counted
    address: int  # private writable address space
    other_mappings: int  # the rest of the address space
    threads: int


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        parts = []
        while part := os.read(descriptor, 8192):
            parts.append(part)
        return b"".join(parts)
    finally:
        os.close(descriptor)


def _kilobytes(path: str, name: bytes) -> int:
    found = re.findall(rb"^" + name + rb":\s+(\d+)", _read(path), re.MULTILINE)
    return 1024 * sum(map(int, found))


class Process:
    """Readings raise one of `GONE` once the process has ended."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._psutil = psutil.Process(pid)
        self._segments: dict[tuple[bytes, bytes], int] = {}
        self._segments_read_at = -1

    def status(self) -> Status:
        if not PROC:
            info = self._psutil.memory_info()
            resident = int(getattr(info, "private", info.rss))
            return Status(resident, resident, 0, self._psutil.num_threads())
        fields = dict(_STATUS.findall(_read(f"/proc/{self.pid}/status")))
        if b"VmData" not in fields:
            raise ProcessLookupError(self.pid)  # a zombie
        resident = int(fields.get(b"RssAnon", fields[b"VmRSS"])) + int(fields.get(b"VmSwap", 0))
        data, total = int(fields[b"VmData"]), int(fields[b"VmSize"])
        return Status(1024 * resident, 1024 * data, 1024 * (total - data), int(fields[b"Threads"]))

    def shared_segments(self, status: Status) -> dict[tuple[bytes, bytes], int]:
        """Sizes of mapped shared memory, keyed so that two processes' views of one agree.

        Mapped, not resident: a batch that nobody read is resident in no process, yet it is held.
        """
        if PROC and status.other_mappings != self._segments_read_at:
            self._segments = {
                (inode, offset): int(end, 16) - int(start, 16)
                for start, end, offset, inode in _SHARED.findall(_read(f"/proc/{self.pid}/maps"))
            }
            self._segments_read_at = status.other_mappings
        return self._segments

    def descriptors(self) -> int:
        if sys.platform == "win32":
            return self._psutil.num_handles()
        # Since Linux 6.2 the folder's size is the count, which spares listing thousands.
        return (PROC and os.stat(f"/proc/{self.pid}/fd").st_size) or self._psutil.num_fds()

    def faulted_bytes(self) -> int:
        """An upper bound on the pages that copy-on-write has copied. Cheap; Linux only."""
        fields = _read(f"/proc/{self.pid}/stat").rpartition(b")")[2].split()
        return int(fields[7]) * mmap.PAGESIZE

    def private_bytes(self) -> int:
        """Written pages that no other process shares. Walks the page tables, so it is slow."""
        return _kilobytes(f"/proc/{self.pid}/smaps_rollup", b"Private_Dirty")


def resident_total() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident() -> int:
    """The highest resident memory of this process, as the kernel recorded it."""
    if PROC and (peak := _kilobytes("/proc/self/status", b"VmHWM")):
        return peak
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_resident() -> None:
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")


class Glance:
    """Address space and resident memory in a few microseconds: cheap enough for every step."""

    def __init__(self) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if PROC else None
        self._process = psutil.Process()

    def read(self) -> tuple[int, int]:
        if self._statm is None:
            info = self._process.memory_info()
            return info.vms, info.rss
        address, resident, _ = os.pread(self._statm, 64, 0).split(maxsplit=2)
        return int(address) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None
