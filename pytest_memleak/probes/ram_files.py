"""Reads the memory that a rank leaves outside its address space: /dev/shm, memfds and System V.

All processes share those places, so a file counts only if this rank is shown to have written it.
"""

import itertools
import math
import mmap
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator

from ..support.debug import suppressed
from ..support.keywords import SIMULATION_FILE
from ..support.unpatched import os, read_bytes
from . import writers
from .process import GONE, lineage

FOLDER = "/dev/shm"
# At most this many entries are looked at when the run starts and ends, which bounds the time.
_MOST_ENTRIES = 20_000
# Columns of /proc/sysvipc/shm.
_SIZE, _CREATOR, _ATTACHED = 3, 4, 6

_FileKey = tuple[int, int]  # device and inode


class RamFiles:
    """Follows the files in RAM that this rank holds open for writing, or has written by name."""

    def __init__(self, family: Callable[[], Collection[int]]) -> None:
        """`family` returns the ids of this process and its descendants."""
        self._family = family
        self._written: dict[str, int] = {}  # paths, with the bytes that are not this run's doing
        self._open: dict[_FileKey, int] = {}  # descriptors
        self._descriptors: int | None = None  # how many the process had when those were listed
        self._counted = 0
        self._used_at_start = _used()
        found = list(_walk(FOLDER))
        self._named_at_start = _bytes_in(found)
        self._writers: writers.Fanotify | writers.AuditHook | None = None
        with suppressed(OSError):
            self._writers = fanotify = writers.Fanotify()
            if not fanotify.watch(FOLDER):
                self.close()
        self._watch(found)
        # Where temporary files live here, pytest's captured output is among them.
        holds_temporaries = f"{tempfile.tempdir}/".startswith(f"{FOLDER}/")
        self._not_the_jobs = set(dict(_writable_files())) if holds_temporaries else set()

    def read(self, descriptors: int, mapped: Collection[int]) -> int:
        """Returns the bytes in the rank's files, but for the inodes that count as `mapped` memory.

        Open files are listed anew only when the process's number of `descriptors` has changed.
        """
        self._claim_written()
        sizes = self._open_sizes(descriptors) | self._written_sizes()
        own = {key: size for key, size in sizes.items() if key not in self._not_the_jobs}
        self._counted = sum(own.values())
        unmapped = sum(size for (_, inode), size in own.items() if inode not in mapped)
        return unmapped + self._system_v()

    def unclaimed(self) -> int:
        """Returns the bytes that have appeared in the folder, and are not known to be ours."""
        return _bytes_in(_walk(FOLDER)) - self._named_at_start - self._counted

    def close(self) -> None:
        source, self._writers = self._writers, None
        if source:
            source.close()

    def _open_sizes(self, descriptors: int) -> dict[_FileKey, int]:
        if descriptors != self._descriptors:
            self._descriptors = descriptors
            self._open = dict(_writable_files())
        sizes = {}
        for key, descriptor in self._open.items():
            with suppressed(OSError):
                if _key(info := os.fstat(descriptor)) == key:
                    sizes[key] = _size(info) if self._counts_while_open(info) else 0
            if key not in sizes:  # its number may stand for another of these files by now
                self._descriptors = None
        return sizes

    def _counts_while_open(self, info: os.stat_result) -> bool:
        """A file with a name may be a neighbour's too, so it is left to fanotify if that works."""
        return not info.st_nlink or not isinstance(self._writers, writers.Fanotify)

    def _written_sizes(self) -> dict[_FileKey, int]:
        sizes = {}
        for path, before in list(self._written.items()):
            try:
                info = os.lstat(path)
                sizes[_key(info)] = _size(info) - before
            except OSError:  # it was removed
                del self._written[path]
        return sizes

    def _claim_written(self) -> None:
        """Brings the paths that this rank has written up to date."""
        # An audit hook stays for good, so it waits for a change. A fall may hide a rise of ours.
        if self._writers is None and _used() != self._used_at_start:
            self._writers = writers.AuditHook(FOLDER)
        if self._writers is None:
            return
        known: dict[int, bool] = {}

        def is_ours(pid: int) -> bool:
            if pid not in known:
                known[pid] = self._is_in_family(pid)
            return known[pid]

        for path, created, ours in self._writers.writes(is_ours):
            if ours:
                with suppressed(OSError):
                    self._claim(path, created)
            elif created or self._written.get(path):  # unless it fills a file that we have made
                self._written.pop(path, None)

    def _claim(self, path: str, created: bool) -> None:
        info = os.lstat(path)
        if stat.S_ISDIR(info.st_mode):
            inside = [(path, info), *_walk(path)]
            self._watch(inside)
            self._written.update((name, 0) for name, _ in inside)
        else:
            self._written.setdefault(path, 0 if created else _size(info))

    def _is_in_family(self, pid: int) -> bool:
        """Whether it is one of the family, or a child of one that has not been seen yet."""
        family = self._family()
        with suppressed(*GONE):
            return pid in family or lineage(pid)[0] in family
        return False

    def _watch(self, found: list[tuple[str, os.stat_result]]) -> None:
        for path, info in found:
            if stat.S_ISDIR(info.st_mode) and isinstance(self._writers, writers.Fanotify):
                self._writers.watch(path)

    def _system_v(self) -> int:
        """Sums the segments that were made here, and that no process has attached."""
        rows = []
        with suppressed(OSError):
            rows = [line.split() for line in read_bytes("/proc/sysvipc/shm").splitlines()[1:]]
        if not rows:
            return 0
        family = self._family()
        ours = (row for row in rows if int(row[_CREATOR]) in family)
        return sum(int(row[_SIZE]) for row in ours if not int(row[_ATTACHED]))


def _writable_files() -> Iterator[tuple[_FileKey, int]]:
    """Yields the files in RAM that this process has open for writing, and a descriptor of each."""
    for name in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{name}"
        with suppressed(OSError):
            in_ram = (path := os.readlink(link)).startswith(("/memfd:", f"{FOLDER}/"))
            if in_ram and path != SIMULATION_FILE and os.lstat(link).st_mode & stat.S_IWUSR:
                yield _key(os.stat(link)), int(name)


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    return itertools.islice(_entries(top), _MOST_ENTRIES)


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppressed(OSError):
        for name in os.listdir(folder):
            with suppressed(OSError):
                yield (path := f"{folder}/{name}"), (info := os.lstat(path))
                if stat.S_ISDIR(info.st_mode):
                    yield from _entries(path)


def _bytes_in(found: Iterable[tuple[str, os.stat_result]]) -> int:
    return sum(_size(info) for _, info in found)


def _key(info: os.stat_result) -> _FileKey:
    return info.st_dev, info.st_ino


def _size(info: os.stat_result) -> int:
    """Returns a file's size in whole pages, written or not, as mapped shared memory is counted."""
    if not stat.S_ISREG(info.st_mode):
        return 0
    return math.ceil(info.st_size / mmap.PAGESIZE) * mmap.PAGESIZE


def _used() -> int:
    """Returns a figure that changes when the folder gains or loses a block or a file."""
    with suppressed(OSError):
        space = os.statvfs(FOLDER)
        return space.f_blocks - space.f_bfree + space.f_files - space.f_ffree
    return 0
