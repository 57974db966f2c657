"""Bytes in use in Python's own allocator, where malloc cannot see."""

import ctypes
import functools
import re
import sys
from typing import Any, NamedTuple

GUESSED_BLOCK_BYTES = 64
_PYMALLOC = re.compile(
    rb"bytes/arena += +(?P<reserved>[\d,]+)\s+# bytes in allocated blocks += +(?P<used>[\d,]+)"
)
_MIMALLOC = re.compile(rb"Overhead: (?P<used>\d+)\s+Bytes Reserved: (?P<reserved>\d+)")


class Usage(NamedTuple):
    used: int
    reserved: int  # used, plus what the allocator keeps for later


def libc() -> Any:
    # PyDLL keeps the interpreter lock, so no Python thread allocates in the middle of a reading.
    return None if sys.platform == "win32" else ctypes.PyDLL(None)


class PythonObjects:
    """pymalloc keeps objects of up to 512 bytes, and mimalloc all of them.

    CPython tells their size only in a printed table, so that is printed into a buffer.
    """

    def __init__(self) -> None:
        self._libc = libc()
        self._print = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
        self._buffer = ctypes.create_string_buffer(16384)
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
