"""Reads the reference count of an object that we know only by its address.

A reference of ours would keep the object alive, and not every type allows a weak one. The memory is
read through the kernel, so an address that has been unmapped is no crash.
"""

import ctypes
import struct

from ..support.debug import suppressed
from ..support.unpatched import os

_HEADER = struct.Struct("qQ")  # the count, and the address of the type
_MOST_REFERENCES = 2**20  # An allocator writes a pointer over the count of an object that has died.


class Headers:
    """Raises OSError on a system where a process cannot read its own memory as a file."""

    def __init__(self) -> None:
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)

    def references(self, address: int, type_address: int) -> int:
        """Returns 0 if no object of that type is at the address any more."""
        with suppressed(OSError):
            count, kind = _HEADER.unpack(os.pread(self._memory, _HEADER.size, address))
            return count if kind == type_address and 0 < count < _MOST_REFERENCES else 0
        return 0

    def close(self) -> None:
        os.close(self._memory)


def destroy(address: int, type_address: int) -> bool:
    """Frees an object although it is in use, which only a copy of the process may do."""
    count, kind = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    if kind != type_address or not 0 < count < _MOST_REFERENCES:
        return False
    for _ in range(count):
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
    return True
