"""Reads what the operating system says about a process.

On Linux psutil is not asked, since it reads /proc through an `open` that tests may have mocked.
"""

import ctypes
import mmap
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil

from .. import signals as s
from ..support.debug import suppressed
from ..support.unpatched import io, os, read_bytes
from .objects import libc
from .probe import Probe

PROC = os.path.exists("/proc/self/statm")
# Reading a process that has ended raises one of these.
GONE = (OSError, psutil.Error)
# Whether the system tells memory from mapped files, and private pages from shared ones. gVisor has
# /proc, but tells neither.
TELLS_ANONYMOUS = b"RssAnon" in read_bytes("/proc/self/status") if PROC else sys.platform == "win32"
TELLS_PRIVATE = os.path.exists("/proc/self/smaps_rollup")

_STATUS = re.compile(rb"\n(Vm(?:Size|HWM|RSS|Data|Swap)|RssAnon|RssShmem|Threads):\s+(\d+)")
_SHARED = re.compile(
    rb"^(\w+)-(\w+) ...s (\w+) \S+ (\d+) +(?:/dev/shm/|/memfd:|/dev/zero|/SYSV|\[anon_shmem)",
    re.MULTILINE,
)
# Places among the fields of /proc/PID/stat that follow the command's name.
_PARENT, _SESSION, _FLAGS, _MINOR_FAULTS = 1, 3, 6, 7
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_ROLLUP = re.compile(rb"\n(Private_Dirty|Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)")
_RESET_PEAK = b"5"  # a command for /proc/PID/clear_refs

# The size of each mapped segment of shared memory, by its inode and offset.
Segments = dict[tuple[bytes, bytes], int]


class Status(NamedTuple):
    """A process's memory in bytes, and its threads."""

    resident: int  # anonymous pages, swapped ones included; mapped files are not counted
    address: int  # private writable address space
    other_mappings: int  # the rest of the address space
    threads: int
    resident_with_files: int
    peak: int = 0  # resident, with files, where the kernel tells it here
    shared: int = 0  # resident shared memory


class ProcessProbe(Probe):
    """Reads this process's `resident`, `address`, `descriptors` and `threads`."""

    def __init__(self) -> None:
        self._process = Process(os.getpid())
        # These two are of the last reading.
        self.status = self._process.status()
        self.descriptors = 0

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        status = self.status = self._process.status()
        sample[s.RESIDENT], sample[s.ADDRESS] = status.resident, status.address
        sample[s.DESCRIPTORS] = self.descriptors = self._process.descriptors()
        sample[s.THREADS] = status.threads

    def shared_segments(self) -> Segments:
        return self._process.shared_segments(self.status)

    def notes(self) -> Iterator[str]:
        if not TELLS_ANONYMOUS:
            yield (
                "Resident memory includes mapped files on this system, so reading a memory-mapped "
                "dataset can look like growth."
            )


def kilobytes(path: str, name: bytes) -> int:
    """Returns, in bytes, the sum of the fields of that name, which /proc gives in KiB."""
    found = re.findall(rb"^" + name + rb":\s+(\d+)", read_bytes(path), re.MULTILINE)
    return 1024 * sum(map(int, found))


class Process:
    """One process. Reading it raises one of `GONE` once it has ended."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._psutil: Any = None if PROC else psutil.Process(pid)
        self._segments: Segments = {}
        self._segments_read_at = -1  # the value of `Status.other_mappings` then

    def status(self) -> Status:
        if not PROC:
            info = self._psutil.memory_info()
            resident = int(getattr(info, "private", info.rss))
            return Status(resident, resident, 0, self._psutil.num_threads(), info.rss)
        fields = dict(_STATUS.findall(read_bytes(f"/proc/{self.pid}/status")))
        if not int(fields.get(b"VmSize", 0)):
            raise ProcessLookupError(self.pid)  # a zombie
        resident = int(fields.get(b"RssAnon", fields[b"VmRSS"])) + int(fields.get(b"VmSwap", 0))
        data, total = int(fields[b"VmData"]), int(fields[b"VmSize"])
        return Status(
            1024 * resident,
            1024 * data,
            1024 * (total - data),
            int(fields[b"Threads"]),
            1024 * int(fields[b"VmRSS"]),
            1024 * int(fields.get(b"VmHWM", 0)),
            1024 * int(fields.get(b"RssShmem", 0)),
        )

    def shared_segments(self, status: Status) -> Segments:
        """Returns the mapped shared memory, keyed so that two processes' views of it agree.

        All that is mapped counts, since a batch that nobody read is held, yet resident nowhere.
        """
        if PROC and status.other_mappings != self._segments_read_at:
            self._segments = {
                (inode, offset): int(end, 16) - int(start, 16)
                for start, end, offset, inode in _SHARED.findall(
                    read_bytes(f"/proc/{self.pid}/maps")
                )
            }
            self._segments_read_at = status.other_mappings
        return self._segments

    def descriptors(self) -> int:
        if not PROC:
            return int((getattr(self._psutil, "num_handles", None) or self._psutil.num_fds)())
        # Since Linux 6.2 the folder's size is the count, which spares listing thousands.
        folder = f"/proc/{self.pid}/fd"
        return os.stat(folder).st_size or len(os.listdir(folder))

    def open_descriptors(self) -> set[int]:
        """Returns our own process's descriptors, or as many numbers where they are only counted."""
        if not PROC:
            return set(range(self.descriptors()))
        os.close(listing := os.open(os.devnull, os.O_RDONLY))  # the number that the listing takes
        return {*map(int, os.listdir("/proc/self/fd"))} - {listing}

    def thread_ids(self) -> set[int]:
        if not PROC:
            return set(range(self.status().threads))
        return {*map(int, os.listdir(f"/proc/{self.pid}/task"))}

    def faulted_bytes(self) -> int:
        """Returns an upper bound on what copy-on-write has copied. It is quick, and needs Linux."""
        return int(_stat(self.pid)[_MINOR_FAULTS]) * mmap.PAGESIZE

    def private_bytes(self) -> int:
        """Returns the written pages that no other process shares. Counting them is slow."""
        return kilobytes(f"/proc/{self.pid}/smaps_rollup", b"Private_Dirty")

    def own_pages(self) -> tuple[int, int]:
        """Returns its unshared anonymous bytes, and its share of shared memory. It is slow."""
        found = _ROLLUP.findall(read_bytes(f"/proc/{self.pid}/smaps_rollup"))
        sizes = {name: 1024 * int(value) for name, value in found}
        private = sizes.get(b"Private_Dirty", 0)
        private = min(private, sizes.get(b"Pss_Anon", private))
        return private + sizes.get(b"SwapPss", 0), sizes.get(b"Pss_Shmem", 0)


def _stat(pid: int) -> list[bytes]:
    return read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def pids() -> set[int]:
    return {int(n) for n in os.listdir("/proc") if n.isdigit()} if PROC else set(psutil.pids())


def lineage(pid: int) -> tuple[int, int]:
    """Returns a process's parent, and the leader of its session where that is known."""
    if not PROC:
        return psutil.Process(pid).ppid(), 0
    fields = _stat(pid)
    return int(fields[_PARENT]), int(fields[_SESSION])


def is_a_fork(pid: int) -> bool:
    """Whether a process still runs its parent's program, and so shares its pages."""
    return PROC and bool(int(_stat(pid)[_FLAGS]) & _FORKED_WITHOUT_EXEC)


def command(pid: int) -> list[str]:
    if not PROC:
        return psutil.Process(pid).cmdline()
    return os.fsdecode(read_bytes(f"/proc/{pid}/cmdline")).split("\0")


def peak_resident() -> int:
    """Returns the highest resident memory of this process, as the kernel recorded it."""
    if PROC and (peak := kilobytes("/proc/self/status", b"VmHWM")):
        return peak
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_resident() -> bool:
    """Resets the kernel's record of the peak. Returns False where that cannot be done."""
    with suppressed(OSError), io.FileIO("/proc/self/clear_refs", "w") as file:
        return bool(file.write(_RESET_PEAK))
    return False


def resident_bytes_of(address: int, size: int) -> int | None:
    """Returns how much of a stretch of our own memory is resident, or None if Linux cannot tell."""
    if not PROC:
        return None
    start = address - address % mmap.PAGESIZE
    length = address + size - start
    pages = np.empty(-(-length // mmap.PAGESIZE), np.uint8)
    arguments = ctypes.c_void_p(start), ctypes.c_size_t(length), ctypes.c_void_p(pages.ctypes.data)
    if libc().mincore(*arguments):
        return None
    return min(int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE, size)


def quick_sample() -> tuple[int, int]:
    """Returns the address space and the resident memory. It takes microseconds."""
    if not PROC:
        info = psutil.Process().memory_info()
        return info.vms, info.rss
    address, resident, _ = read_bytes("/proc/self/statm").split(maxsplit=2)
    return int(address) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE
