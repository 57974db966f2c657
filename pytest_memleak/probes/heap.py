"""Bytes in use in malloc, checked before being trusted."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from ..compat.torch_private import loaded
from .objects import Usage, libc, python_objects

# Freeing a block of over 128 KiB would make glibc keep all blocks up to that size from then on.
TEST_BYTES = 100_000
OLD_GLIBC = "glibc before 2.33"

Reader = Callable[[], Usage]


@dataclass(frozen=True)
class Heap:
    name: str
    read: Reader
    sees_tensors: bool
    knows_reserved: bool


@functools.cache
def find_heap() -> Heap | None:
    """The statistics that move when memory is allocated. Under another malloc, glibc's don't."""
    partial, torch = None, loaded()

    def allocate() -> object:
        return torch.empty(TEST_BYTES, dtype=torch.uint8, device="cpu") if torch else _malloc()

    for name, read in _candidates():
        if _moves(read, allocate):
            return Heap(name, read, sees_tensors=True, knows_reserved=name.startswith("glibc"))
        if partial is None and _moves(read, _malloc):
            partial = Heap(name, read, sees_tensors=False, knows_reserved=False)
    return partial


def trim() -> None:
    """Give free heap back to the system, so that a leak cannot hide in it."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def _malloc() -> object:
    return np.empty(TEST_BYTES, np.uint8)  # Python's own objects may go to another allocator


def _moves(read: Reader, allocate: Callable[[], object]) -> bool:
    for _ in range(3):  # another thread may free memory at the same moment
        before = read().used
        held = allocate()
        moved = read().used - before
        del held
        if moved >= 0.9 * TEST_BYTES:
            return True
    return False


_MALLINFO_FIELDS = (
    *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
    *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
)


def _candidates() -> Iterator[tuple[str, Reader]]:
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
    """Follows counters of 32 bits, provided that they move by under 2 GiB between readings."""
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


def live_bytes() -> int:
    """All that this process has allocated and not freed, as far as its allocators tell."""
    heap = find_heap()
    return (heap.read().used if heap else 0) + python_objects().read().used
