"""What the operating system says about one process.

On Linux psutil is not asked, since it reads /proc through an `open` that tests may have mocked.
"""

import mmap
import re
import sys
from typing import Any, NamedTuple

import psutil

from ..support.debug import suppressed
from ..support.unpatched import io, os, read_bytes

PROC = os.path.exists("/proc/self/statm")
GONE = (OSError, psutil.Error)
# gVisor has /proc, but neither of these.
TELLS_ANONYMOUS = b"RssAnon" in read_bytes("/proc/self/status") if PROC else sys.platform == "win32"
TELLS_PRIVATE = os.path.exists("/proc/self/smaps_rollup")

_STATUS = re.compile(rb"\n(Vm(?:Size|HWM|RSS|Data|Swap)|RssAnon|Threads):\s+(\d+)")
_SHARED = re.compile(
    rb"^(\w+)-(\w+) ...s (\w+) \S+ (\d+) +(?:/dev/shm/|/memfd:|/dev/zero|/SYSV|\[anon_shmem)",
    re.MULTILINE,
)


class Status(NamedTuple):
    resident: int  # anonymous pages, swapped ones included; mapped files are not counted
    address: int  # private writable address space
    other_mappings: int  # the rest of the address space
    threads: int
    quick_sample: tuple[int, int]  # as `glance` reads it
    peak: int = 0  # resident, where the kernel tells it here


def kilobytes(path: str, name: bytes) -> int:
    found = re.findall(rb"^" + name + rb":\s+(\d+)", read_bytes(path), re.MULTILINE)
    return 1024 * sum(map(int, found))


class Process:
    """Readings raise one of `GONE` once the process has ended."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._psutil: Any = None if PROC else psutil.Process(pid)
        self._segments: dict[tuple[bytes, bytes], int] = {}
        self._segments_read_at = -1

    def status(self) -> Status:
        if not PROC:
            info = self._psutil.memory_info()
            resident = int(getattr(info, "private", info.rss))
            return Status(resident, resident, 0, self._psutil.num_threads(), (info.vms, info.rss))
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
            (1024 * total, 1024 * int(fields[b"VmRSS"])),
            1024 * int(fields.get(b"VmHWM", 0)),
        )

    def shared_segments(self, status: Status) -> dict[tuple[bytes, bytes], int]:
        """Sizes of mapped shared memory, keyed so that two processes' views of one agree.

        Mapped, not resident: a batch that nobody read is resident in no process, yet it is held.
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
        """Returns this process's own. Where the system only counts them, they are numbered."""
        if not PROC:
            return set(range(self.descriptors()))
        os.close(listing := os.open(os.devnull, os.O_RDONLY))  # the number that the listing takes
        return {*map(int, os.listdir("/proc/self/fd"))} - {listing}

    def thread_ids(self) -> set[int]:
        if not PROC:
            return set(range(self.status().threads))
        return {*map(int, os.listdir(f"/proc/{self.pid}/task"))}

    def faulted_bytes(self) -> int:
        """An upper bound on the pages that copy-on-write has copied. Cheap; Linux only."""
        return int(_stat(self.pid)[7]) * mmap.PAGESIZE

    def private_bytes(self) -> int:
        """Written pages that no other process shares. Walks the page tables, so it is slow."""
        return kilobytes(f"/proc/{self.pid}/smaps_rollup", b"Private_Dirty")


def _stat(pid: int) -> list[bytes]:
    return read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def pids() -> set[int]:
    return {int(n) for n in os.listdir("/proc") if n.isdigit()} if PROC else set(psutil.pids())


def lineage(pid: int) -> tuple[int, int]:
    """A process's parent, and the leader of its session where that is known."""
    if not PROC:
        return psutil.Process(pid).ppid(), 0
    fields = _stat(pid)
    return int(fields[1]), int(fields[3])


def command(pid: int) -> list[str]:
    if not PROC:
        return psutil.Process(pid).cmdline()
    return os.fsdecode(read_bytes(f"/proc/{pid}/cmdline")).split("\0")


def peak_resident() -> int:
    """The highest resident memory of this process, as the kernel recorded it."""
    if PROC and (peak := kilobytes("/proc/self/status", b"VmHWM")):
        return peak
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_resident() -> bool:
    with suppressed(OSError), io.FileIO("/proc/self/clear_refs", "w") as file:
        return bool(file.write(b"5"))
    return False


def quick_sample() -> tuple[int, int]:
    """Address space and resident memory, in microseconds."""
    if not PROC:
        info = psutil.Process().memory_info()
        return info.vms, info.rss
    address, resident, _ = read_bytes("/proc/self/statm").split(maxsplit=2)
    return int(address) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE
