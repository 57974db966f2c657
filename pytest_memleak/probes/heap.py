"""Reads the bytes in use in malloc, from whichever allocator's statistics are shown to work."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from .. import signals as s
from ..compat.torch_private import loaded
from .objects import ObjectsProbe, Usage, libc, python_objects
from .probe import Probe

# Statistics are tested with a block of this size. Freeing one of over 128 KiB would make glibc
# keep all blocks up to that size from then on.
TEST_BYTES = 100_000
# They must move by this share of it in one of this many tries, as other threads may free memory.
_TEST_SHARE = 0.9
_TEST_TRIES = 3

_CACHED_SIZES, _CACHED_BLOCKS = range(24, 1033, 16), 7  # in glibc's cache for a thread

OLD_GLIBC = "glibc before 2.33"
_MALLINFO_FIELDS = (
    *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
    *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
)

Reader = Callable[[], Usage]


@dataclass(frozen=True)
class Heap:
    """The statistics of the allocator that this process uses."""

    name: str
    read: Reader
    sees_tensors: bool  # torch has no allocator of its own beside this one
    knows_reserved: bool  # it also tells what it keeps of freed memory


class HeapProbe(Probe):
    """Reads `heap` and, if the allocators tell what they reserve, `free_heap` and `mapped`.

    It is read after `objects`, and after the probe that reads the address space.
    """

    def __init__(self, heap: Heap | None, objects: ObjectsProbe) -> None:
        self._heap, self._objects = heap, objects

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        if not self._heap:
            return
        used, reserved = self._heap.read()
        sample[s.HEAP] = used
        if self._heap.knows_reserved and self._objects.knows_reserved:
            sample[s.FREE_HEAP] = reserved - used
            sample[s.MAPPED] = sample[s.ADDRESS] - reserved - self._objects.reserved

    def notes(self) -> Iterator[str]:
        if self._heap and self._heap.name == OLD_GLIBC:
            yield "Before glibc 2.33, the heap is misread if it moves by 2 GiB between two samples."


@functools.cache
def find_heap() -> Heap | None:
    """Returns the statistics that move when memory is allocated, with a tensor if torch is loaded.

    They have to be tried, since those of glibc stand still under another malloc.
    """
    without_tensors = None
    for name, read in _candidates():
        if _moves(read, _tensor if loaded() else _malloc):
            return Heap(name, read, sees_tensors=True, knows_reserved=name.startswith("glibc"))
        if without_tensors is None and _moves(read, _malloc):
            without_tensors = Heap(name, read, sees_tensors=False, knows_reserved=False)
    return without_tensors


def sees_tensors(heap: Heap | None) -> bool:
    return heap is not None and heap.sees_tensors


def live_bytes() -> int:
    """Returns all that this process has allocated and not freed, as far as its allocators tell."""
    return sum(live_parts())


def live_parts() -> tuple[int, int]:
    """Returns the part of that which malloc has, and the part which Python's allocator has."""
    heap = find_heap()
    return heap.read().used if heap else 0, python_objects().read().used


def exact_live_bytes() -> int:
    """The same, but slower, and right to the block.

    glibc counts the freed blocks in a thread's cache as being in use. So that cache is filled
    first, and then counts the same at every reading.
    """
    in_objects, heap = python_objects().read().used, find_heap()
    if heap and heap.name.startswith("glibc"):
        c = _malloc_and_free()
        for size in _CACHED_SIZES:
            for block in [c.malloc(size) for _ in range(_CACHED_BLOCKS)]:
                c.free(block)
    return (heap.read().used if heap else 0) + in_objects


@functools.cache
def _malloc_and_free() -> Any:
    c = libc()
    c.malloc.restype, c.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return c


def trim() -> None:
    """Gives free heap back to the system, so that a leak cannot hide in it."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def _tensor() -> object:
    torch = loaded()
    return torch.empty(TEST_BYTES, dtype=torch.uint8, device="cpu")


def _malloc() -> object:
    return np.empty(TEST_BYTES, np.uint8)  # Python's own objects may go to another allocator


def _moves(read: Reader, allocate: Callable[[], object]) -> bool:
    for _ in range(_TEST_TRIES):
        before = read().used
        held = allocate()
        moved = read().used - before
        del held
        if moved >= _TEST_SHARE * TEST_BYTES:
            return True
    return False


def _candidates() -> Iterator[tuple[str, Reader]]:
    """Yields each allocator that the process has loaded, those that replace glibc's first."""
    c = libc()
    if hasattr(c, "mallctl"):
        yield "jemalloc", _jemalloc(c.mallctl)
    if hasattr(c, "MallocExtension_GetNumericProperty"):
        yield "tcmalloc", _tcmalloc(c.MallocExtension_GetNumericProperty)
    if hasattr(c, "mallinfo2"):
        yield "glibc", _glibc(c.mallinfo2, ctypes.c_size_t)
    elif hasattr(c, "mallinfo"):
        yield OLD_GLIBC, _unwrapped(_glibc(c.mallinfo, ctypes.c_uint))
    elif hasattr(psutil, "heap_info"):
        yield "system", _system


def _glibc(mallinfo: Any, counter: Any) -> Reader:
    fields = [(name, counter) for name in _MALLINFO_FIELDS]
    mallinfo.restype = type("Mallinfo", (ctypes.Structure,), {"_fields_": fields})

    def read() -> Usage:
        info = mallinfo()
        return Usage(info.uordblks + info.hblkhd, info.arena + info.hblkhd)

    return read


def _unwrapped(read: Reader) -> Reader:
    """Follows counters of 32 bits as they wrap, if they move by under 2 GiB between readings."""
    last = Usage(0, 0)

    def follow() -> Usage:
        nonlocal last
        pairs = zip(last, read(), strict=True)
        last = Usage(*[old + (new - old + 2**31) % 2**32 - 2**31 for old, new in pairs])
        return last

    return follow


def _system() -> Usage:
    info = psutil.heap_info()
    # On macOS the second figure is what the zones reserve, not more memory in use.
    used = info.heap_used + (0 if sys.platform == "darwin" else info.mmap_used)
    return Usage(used, used)


def _jemalloc(mallctl: Any) -> Reader:
    epoch, value = ctypes.c_uint64(1), ctypes.c_size_t()
    width, nothing = ctypes.c_size_t(ctypes.sizeof(value)), ctypes.c_size_t(0)

    def read() -> Usage:
        mallctl(b"thread.tcache.flush", None, None, None, nothing)  # cached blocks count as used
        mallctl(b"epoch", None, None, ctypes.byref(epoch), ctypes.c_size_t(8))
        mallctl(b"stats.allocated", ctypes.byref(value), ctypes.byref(width), None, nothing)
        return Usage(value.value, value.value)

    return read


def _tcmalloc(get: Any) -> Reader:
    value = ctypes.c_size_t()

    def read() -> Usage:
        get(b"generic.current_allocated_bytes", ctypes.byref(value))
        return Usage(value.value, value.value)

    return read
