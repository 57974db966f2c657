"""Reads the bytes in use in Python's own allocator, where malloc cannot see."""

import ctypes
import functools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import signals as s
from .probe import Probe

# Where the allocator's table cannot be read, each block is taken to have this typical size.
GUESSED_BLOCK_BYTES = 64
_MOST_ESTIMATED_BLOCKS = 64  # The guess at their size is off by less than 30 KB.
_TABLE_BYTES = 16384  # several times the table's length
_PYMALLOC = re.compile(
    rb"bytes/arena += +(?P<reserved>[\d,]+)\s+# bytes in allocated blocks += +(?P<used>[\d,]+)"
)
_MIMALLOC = re.compile(rb"Overhead: (?P<used>\d+)\s+Bytes Reserved: (?P<reserved>\d+)")


class Usage(NamedTuple):
    """An allocator's bytes."""

    used: int
    reserved: int  # used, plus what the allocator keeps for later


def libc() -> Any:
    """Returns the C library, or None on Windows.

    Its calls keep the interpreter lock, so no Python thread allocates in the middle of a reading.
    """
    return None if sys.platform == "win32" else ctypes.PyDLL(None)


class PythonObjects:
    """Reads Python's allocator: pymalloc, for objects of up to 512 bytes, or mimalloc, for all.

    CPython tells their size only in a printed table, so that is printed into a buffer.
    """

    def __init__(self) -> None:
        self._libc = libc()
        self._print = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
        self._buffer = ctypes.create_string_buffer(_TABLE_BYTES)
        table = self._table()
        self.mimalloc = bool(_MIMALLOC.search(table))  # whose table is of one thread only
        self._totals = _MIMALLOC if self.mimalloc else _PYMALLOC
        # With PYTHONMALLOC=malloc there are no arenas and no blocks: malloc sees it all.
        self.guessed = not self._totals.search(table) and sys.getallocatedblocks() > 0

    def read(self) -> Usage:
        if self.guessed:
            guess = sys.getallocatedblocks() * GUESSED_BLOCK_BYTES
            return Usage(guess, guess)
        if not (totals := self._totals.search(self._table())):
            return Usage(0, 0)
        used, reserved = totals.group("used", "reserved")
        return Usage(int(used.replace(b",", b"")), int(reserved.replace(b",", b"")))

    def _table(self) -> bytes:
        if not self._print or not hasattr(self._libc, "fmemopen"):
            return b""
        self._libc.fmemopen.restype = ctypes.c_void_p
        room = ctypes.c_size_t(len(self._buffer))
        stream = ctypes.c_void_p(self._libc.fmemopen(self._buffer, room, b"w"))
        if not stream:
            raise MemoryError("no memory left to read Python's allocator")
        self._print(stream)
        self._libc.fclose(stream)
        return self._buffer.value


@functools.cache
def python_objects() -> PythonObjects:
    return PythonObjects()


class ObjectsProbe(Probe):
    """Reads `objects`.

    The allocator's table takes most of a sample's time, and a count of its blocks a quarter of
    that. So with `may_estimate`, the table is read only once the count has changed by some blocks.
    Only bounded growth can hide behind a constant count, since a block has at most 512 bytes.
    """

    def __init__(self, may_estimate: bool = False) -> None:
        self._objects = python_objects()
        self._may_estimate = may_estimate and not self._objects.mimalloc
        self._used, self._blocks = 0, -math.inf  # when the table was last read
        self.sees_one_thread_only = self._objects.mimalloc
        self.knows_reserved = not (self._objects.guessed or self._objects.mimalloc)
        self.reserved = 0  # bytes, at the last reading

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        blocks = sys.getallocatedblocks() if self._may_estimate else 0
        if not self._may_estimate or abs(blocks - self._blocks) > _MOST_ESTIMATED_BLOCKS:
            (self._used, self.reserved), self._blocks = self._objects.read(), blocks
        sample[s.OBJECTS] = self._used + (blocks - self._blocks) * GUESSED_BLOCK_BYTES

    def notes(self) -> Iterator[str]:
        if self._objects.mimalloc:
            yield (
                "Python's objects are in mimalloc, where those of any size count as small ones. "
                "Its statistics cover one thread only, so resident memory is judged too."
            )
        if self._objects.guessed:
            yield f"Small Python objects are counted at {GUESSED_BLOCK_BYTES} bytes each."
