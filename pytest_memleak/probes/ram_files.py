"""Memory that a rank leaves outside its address space: in /dev/shm, a memfd or System V segments.

All processes share those places, so a file counts only if this rank is shown to have written it.
"""

import itertools
import mmap
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator

from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes
from . import writers
from .process import GONE, lineage

FOLDER = "/dev/shm"
_MOST_ENTRIES = 20_000  # that are looked at when the run starts and ends


class RamFiles:
    def __init__(self, family: Callable[[], Collection[int]]) -> None:
        self._family = family
        self._paths: dict[str, int] = {}  # with the bytes that are not this run's doing
        self._open: dict[tuple[int, int], int] = {}  # descriptors, by inode
        self._descriptors = -1
        self._counted = 0
        self._used_at_start = _used()
        found = list(_walk(FOLDER))
        self._named_at_start = _bytes_in(found)
        self._witness: writers.Kernel | writers.Interpreter | None = None
        with suppressed(OSError):
            self._witness = kernel = writers.Kernel()
            if not kernel.watch(FOLDER):
                self.close()
        self._watch(found)
        # Where temporary files live here, pytest's captured output is among them.
        temporary = f"{tempfile.tempdir}/".startswith(f"{FOLDER}/")
        self._harness = {key for key, _ in _writable_files()} if temporary else set()

    def close(self) -> None:
        witness, self._witness = self._witness, None
        if witness:
            witness.close()

    def read(self, descriptors: int, mapped: Collection[int]) -> int:
        """`mapped` are the inodes that count as shared memory already."""
        self._claim_written()
        if descriptors != self._descriptors:
            self._descriptors = descriptors
            self._open = dict(_writable_files())
        gains = {}
        for key, descriptor in self._open.items():
            with suppressed(OSError):
                if _key(info := os.fstat(descriptor)) == key:
                    gains[key] = _size(info) * self._is_private(info)
                    continue
            self._descriptors = -1  # the number may stand for another of these files by now
        for path, before in list(self._paths.items()):
            try:
                info = os.lstat(path)
                gains[_key(info)] = _size(info) - before
            except OSError:
                del self._paths[path]
        own = {key: gain for key, gain in gains.items() if key not in self._harness}
        self._counted = sum(own.values())
        return sum(gain for key, gain in own.items() if key[1] not in mapped) + self._system_v()

    def unclaimed(self) -> int:
        """What has appeared in the folder, and is not known to be this rank's."""
        return _bytes_in(_walk(FOLDER)) - self._named_at_start - self._counted

    def _claim_written(self) -> None:
        # An audit hook stays for good, so it waits for a change. A fall may hide a rise of ours.
        if self._witness is None and _used() != self._used_at_start:
            self._witness = writers.Interpreter(FOLDER)
        known: dict[int, bool] = {}

        def is_ours(pid: int) -> bool:
            if pid not in known:
                known[pid] = False
                with suppressed(*GONE):
                    known[pid] = pid in (family := self._family()) or lineage(pid)[0] in family
            return known[pid]

        for path, created, ours in self._witness.writes(is_ours) if self._witness else ():
            with suppressed(OSError):
                if not ours:
                    if created or self._paths.get(path):  # not a file of ours that it fills for us
                        self._paths.pop(path, None)
                elif stat.S_ISDIR((info := os.lstat(path)).st_mode):
                    inside = [(path, info), *_walk(path)]
                    self._watch(inside)
                    self._paths.update(dict.fromkeys(dict(inside), 0))
                else:
                    self._paths.setdefault(path, 0 if created else _size(info))

    def _is_private(self, info: os.stat_result) -> bool:
        """An open file with a name may be a neighbour's too, which only the kernel can tell."""
        return not info.st_nlink or not isinstance(self._witness, writers.Kernel)

    def _watch(self, found: list[tuple[str, os.stat_result]]) -> None:
        for path, info in found:
            if stat.S_ISDIR(info.st_mode) and isinstance(self._witness, writers.Kernel):
                self._witness.watch(path)

    def _system_v(self) -> int:
        """Segments that were made here, and that no process has attached."""
        try:
            rows = [line.split() for line in read_bytes("/proc/sysvipc/shm").splitlines()[1:]]
        except OSError:
            return 0
        family = self._family() if rows else ()
        return sum(int(row[3]) for row in rows if int(row[4]) in family and not int(row[6]))


def _writable_files() -> Iterator[tuple[tuple[int, int], int]]:
    """The files in RAM that this process has open for writing, and a descriptor of each."""
    for name in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{name}"
        with suppressed(OSError):
            in_ram = os.readlink(link).startswith(("/memfd:", f"{FOLDER}/"))
            if in_ram and os.lstat(link).st_mode & stat.S_IWUSR:
                yield _key(os.stat(link)), int(name)


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    def entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
        with suppressed(OSError):
            for name in os.listdir(folder):
                with suppressed(OSError):
                    yield (path := f"{folder}/{name}"), (info := os.lstat(path))
                    if stat.S_ISDIR(info.st_mode):
                        yield from entries(path)

    return itertools.islice(entries(top), _MOST_ENTRIES)


def _bytes_in(found: Iterable[tuple[str, os.stat_result]]) -> int:
    return sum(_size(info) for _, info in found)


def _key(info: os.stat_result) -> tuple[int, int]:
    return info.st_dev, info.st_ino


def _size(info: os.stat_result) -> int:
    """In whole pages, whether they were written or not, as with mapped shared memory."""
    return -(-info.st_size // mmap.PAGESIZE) * mmap.PAGESIZE * stat.S_ISREG(info.st_mode)


def _used() -> int:
    with suppressed(OSError):
        space = os.statvfs(FOLDER)
        return space.f_blocks - space.f_bfree + space.f_files - space.f_ffree
    return 0
