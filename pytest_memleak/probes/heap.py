"""Bytes in use in malloc and in Python's small-object allocator, checked before being trusted."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch

TEST_BYTES = 4_000_000
GUESSED_BLOCK_BYTES = 64


class Usage(NamedTuple):
    used: int
    reserved: int  # used, plus what the allocator keeps for later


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
    partial = None
    for name, read in _candidates():
        if _moves(read, lambda: torch.empty(TEST_BYTES, dtype=torch.uint8, device="cpu")):
            return Heap(name, read, sees_tensors=True, knows_reserved=name == "glibc")
        if partial is None and _moves(read, lambda: bytes(TEST_BYTES)):
            partial = Heap(name, read, sees_tensors=False, knows_reserved=False)
    return partial


def trim() -> None:
    """Give free heap back to the system, so that a leak cannot hide in it."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def _moves(read: Reader, allocate: Callable[[], object]) -> bool:
    for _ in range(3):  # another thread may free memory at the same moment
        before = read().used
        held = allocate()
        moved = read().used - before
        del held
        if moved >= 0.9 * TEST_BYTES:
            return True
    return False


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


def _libc() -> Any:
    # PyDLL keeps the interpreter lock, so no Python thread allocates in the middle of a reading.
    return None if sys.platform == "win32" else ctypes.PyDLL(None)


def _candidates() -> Iterator[tuple[str, Reader]]:
    libc = _libc()
    if hasattr(libc, "mallctl"):
        yield "jemalloc", _jemalloc(libc.mallctl)
    if hasattr(libc, "MallocExtension_GetNumericProperty"):
        yield "tcmalloc", _tcmalloc(libc.MallocExtension_GetNumericProperty)
    if hasattr(libc, "mallinfo2"):
        yield "glibc", _glibc(libc.mallinfo2)
    elif hasattr(psutil, "heap_info"):
        yield "system", _system


def _glibc(mallinfo2: Any) -> Reader:
    mallinfo2.restype = _Mallinfo2

    def read() -> Usage:
        info = mallinfo2()
        return Usage(info.uordblks + info.hblkhd, info.arena + info.hblkhd)

    return read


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


class SmallObjects:
    """Objects of up to 512 bytes, which live in Python's own arenas where malloc cannot see.

    CPython tells their size only in a printed table, so that is printed into a buffer.
    """

    _TOTALS = re.compile(rb"bytes/arena += +([\d,]+)\s+# bytes in allocated blocks += +([\d,]+)")

    def __init__(self) -> None:
        self._libc = _libc()
        self._print = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
        self._buffer = ctypes.create_string_buffer(16384)
        self.exact = False
        if self._print and hasattr(self._libc, "fmemopen"):
            self._libc.fmemopen.restype = ctypes.c_void_p
            self.exact = self._table() is not None
        # With PYTHONMALLOC=malloc there are no arenas and no blocks: malloc sees it all.
        self.exact = self.exact or not sys.getallocatedblocks()

    def read(self) -> Usage:
        if self.exact:
            return self._table() or Usage(0, 0)
        guess = sys.getallocatedblocks() * GUESSED_BLOCK_BYTES
        return Usage(guess, guess)

    def _table(self) -> Usage | None:
        if not self._print or not hasattr(self._libc, "fmemopen"):
            return None
        room = ctypes.c_size_t(len(self._buffer))
        stream = ctypes.c_void_p(self._libc.fmemopen(self._buffer, room, b"w"))
        if not stream:
            raise MemoryError("no memory left to read Python's allocator")
        self._print(stream)
        self._libc.fclose(stream)
        totals = self._TOTALS.search(self._buffer.value)
        if not totals:
            return None
        reserved, used = (int(figure.replace(b",", b"")) for figure in totals.groups())
        return Usage(used, reserved)


@functools.cache
def small_objects() -> SmallObjects:
    return SmallObjects()


def live_bytes() -> int:
    """All that this process has allocated and not freed, as far as its allocators tell."""
    heap = find_heap()
    return (heap.read().used if heap else 0) + small_objects().read().used
