"""Finds out which files under a folder this process and its children write.

`Fanotify` asks the kernel. Where that is refused, `AuditHook` sees what Python code opens.
"""

from __future__ import annotations

import ctypes
import select
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..support.debug import suppressed
from ..support.unpatched import os
from .objects import libc

# From <sys/fanotify.h>. With these flags Linux 5.13 and later ask for no privilege.
_CLOEXEC_NONBLOCK_AND_NAMES = 0x1 | 0x2 | 0xC00
_MODIFY, _MOVED_TO, _CREATE = 0x2, 0x80, 0x100
_ON_CHILD, _ON_DIR = 0x08000000, 0x40000000
_MARK_ADD, _CURRENT_FOLDER = 1, -100
_EVENT = struct.Struct("IBBHQii")  # length, version, unused, own length, mask, descriptor, pid
_HANDLE_AT = _EVENT.size + 12  # past the header of the record that follows, and its file system
_HANDLE_HEADER = struct.Struct("Ii")  # of a file handle: its length and type
_HANDLE_BYTES = 128
_READ_BYTES = 16384


class Write(NamedTuple):
    """A process has made or changed a file."""

    path: str
    created: bool
    ours: bool


class Fanotify:
    """Sees every write, of compiled code too. Making one raises OSError in most containers."""

    def __init__(self) -> None:
        self._libc = libc()
        self._folders: dict[bytes, str] = {}  # by the handle that events name them with
        start = getattr(self._libc, "fanotify_init", lambda *_: -1)
        self._descriptor: int = start(_CLOEXEC_NONBLOCK_AND_NAMES, os.O_RDONLY)
        if self._descriptor < 0:
            raise OSError("fanotify is not available")
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def watch(self, folder: str) -> bool:
        """Adds a folder, without those inside it. Returns False if that is refused."""
        name, mount = os.fsencode(folder), ctypes.c_int()
        header = _HANDLE_HEADER.pack(_HANDLE_BYTES, 0)
        handle = ctypes.create_string_buffer(header, len(header) + _HANDLE_BYTES)
        mask = ctypes.c_uint64(_MODIFY | _MOVED_TO | _CREATE | _ON_CHILD | _ON_DIR)
        if self._libc.name_to_handle_at(_CURRENT_FOLDER, name, handle, ctypes.byref(mount), 0):
            return False
        self._folders[_handle(handle.raw)] = folder
        return not self._libc.fanotify_mark(
            self._descriptor, _MARK_ADD, mask, _CURRENT_FOLDER, name
        )

    def writes(self, is_ours: Callable[[int], bool]) -> Iterator[Write]:
        """Yields the writes since the last call."""
        for mask, pid, record in self._events():
            if record and (folder := self._folders.get(handle := _handle(record))):
                name = os.fsdecode(record[len(handle) :].partition(b"\0")[0])
                yield Write(f"{folder}/{name}", bool(mask & (_CREATE | _MOVED_TO)), is_ours(pid))

    def close(self) -> None:
        if self._is_open():
            os.close(self._descriptor)

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each waiting event's mask, its process, and its folder's handle and file name."""
        with suppressed(BlockingIOError):
            while self._poll.poll(0) and self._is_open():
                if not (events := os.read(self._descriptor, _READ_BYTES)):
                    return
                at = 0
                while at < len(events):
                    length, _, _, _, mask, _, pid = _EVENT.unpack_from(events, at)
                    yield mask, pid, events[at + _HANDLE_AT : at + length]
                    at += length

    def _is_open(self) -> bool:
        """Whether the descriptor is still ours. A program may close it, and reuse its number."""
        with suppressed(OSError):
            return "[fanotify]" in os.readlink(f"/proc/self/fd/{self._descriptor}")
        return False


def _handle(data: bytes) -> bytes:
    """Returns the file handle at the start of `data`."""
    length, _ = _HANDLE_HEADER.unpack_from(data)
    return data[: _HANDLE_HEADER.size + length]


class AuditHook:
    """Sees what this process's Python code opens for writing. The newest one gets the events."""

    _active: AuditHook | None = None
    _hooked = False  # which cannot be undone

    def __init__(self, folder: str) -> None:
        self._prefix = f"{folder}/"
        self._writes: dict[str, Write] = {}
        self._outer, AuditHook._active = AuditHook._active, self
        if not AuditHook._hooked:
            AuditHook._hooked = True
            sys.addaudithook(_audit)
            with suppressed(ImportError):
                _audit_shm_open(__import__("_posixshmem"))

    def writes(self, is_ours: Callable[[int], bool]) -> Iterator[Write]:
        while self._writes:
            yield self._writes.popitem()[1]

    def close(self) -> None:
        AuditHook._active = self._outer

    def note(self, path: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.path.normpath(os.fsdecode(path))
            if name.startswith(self._prefix):
                self._writes.setdefault(name, Write(name, not os.access(name, os.F_OK), True))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and AuditHook._active and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        AuditHook._active.note(arguments[0])
    elif event == "os.rename" and AuditHook._active:
        AuditHook._active.note(arguments[1])


def _audit_shm_open(module: Any) -> None:
    """Wraps the function behind multiprocessing.shared_memory, which raises no audit event."""
    original = module.shm_open

    def shm_open(path: str, flags: int, mode: int = 0o777) -> Any:
        if flags & os.O_CREAT:
            _audit("open", (f"/dev/shm/{path}", None, flags))
        return original(path, flags, mode)

    module.shm_open = shm_open
