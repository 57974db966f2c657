"""Reads how much memory and how many handles the process may still take."""

import re
import sys
from collections.abc import Iterator

import psutil

from ..recording import UNLIMITED, Room
from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes
from .process import PROC, kilobytes

# The files with the limit and the usage, and the key of the page cache. That is part of the usage,
# but the kernel can take it back.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", rb"total_(?:in)?active_file")
_CGROUP_V2 = ("memory.max", "memory.current", rb"(?:in)?active_file")
MOST_LIBRARY_BYTES = 256_000_000  # More resident files than this are data, which can be let go.


def host_room() -> Room:
    """Returns the tightest of the machine's memory, the cgroups' limits and the resource limits."""
    return min([machine_room(), *_rlimit_rooms()]) if PROC else machine_room()


def machine_room(pid: int | str = "self") -> Room:
    """Returns the tighter of the machine's memory and the limits of a process's cgroups."""
    if not PROC:
        machine = psutil.virtual_memory()
        return Room(machine.available, machine.total)
    whole = Room(*(kilobytes("/proc/meminfo", name) for name in (b"MemAvailable", b"MemTotal")))
    return min([whole, *cgroup_rooms(pid=pid)])


def kills_file(pid: int | str = "self", root: str = "/") -> str | None:
    """Returns the file that counts kills for memory in a process's cgroup, or else in all."""
    nearest = _cgroups(root, "memory", pid)[::-1]
    files = [f"{f}/{name}" for f in nearest for name in ("memory.events", "memory.oom_control")]
    if not os.path.exists(f"{root}/proc/{pid}"):
        return None
    return next((f for f in (*files, f"{root}/proc/vmstat") if kills(f) is not None), None)


def kills(file: str | None) -> int | None:
    """Returns how many processes the kernel has killed for memory, by a `kills_file`."""
    with suppressed(OSError):
        return next(iter(_figures(file, b"oom_kill")), None) if file else None
    return None


def shared_room() -> int:
    """Returns the free space in /dev/shm, which containers often keep at 64 MB."""
    with suppressed(OSError, AttributeError):
        space = os.statvfs("/dev/shm")
        return space.f_bavail * space.f_frsize
    return UNLIMITED


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return UNLIMITED
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else UNLIMITED


def task_room(root: str = "/") -> int:
    """Returns how many more threads and processes the cgroups allow."""
    room = UNLIMITED
    for folder in _cgroups(root, "pids"):
        with suppressed(OSError, ValueError):
            room = min(room, _integer(f"{folder}/pids.max") - _integer(f"{folder}/pids.current"))
    return room


def cgroup_rooms(root: str = "/", pid: int | str = "self") -> Iterator[Room]:
    """Yields the room in each cgroup around a process that limits memory."""
    for folder in _cgroups(root, "memory", pid):
        for limit_file, usage_file, cache_key in (_CGROUP_V2, _CGROUP_V1):
            with suppressed(OSError, ValueError):  # absent, or "max"
                limit = _integer(f"{folder}/{limit_file}")
                if limit < UNLIMITED:
                    cache = sum(_figures(f"{folder}/memory.stat", cache_key))
                    used = _integer(f"{folder}/{usage_file}") - cache
                    yield Room(max(limit - used, 0), limit)


def _integer(path: str) -> int:
    return int(read_bytes(path))


def _figures(path: str, key: bytes) -> list[int]:
    return list(map(int, re.findall(rb"^%b (\d+)" % key, read_bytes(path), re.MULTILINE)))


def _cgroups(root: str, controller: str, pid: int | str = "self") -> list[str]:
    """Returns the folders of the cgroups from the top one, or a container's own, down to ours."""
    lines = []
    with suppressed(OSError):
        lines = os.fsdecode(read_bytes(f"{root}/proc/{pid}/cgroup")).splitlines()
    folders = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [f"{root}/sys/fs/cgroup/{controllers}", *filter(None, path.split("/"))]
            folders += ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    return folders


def _rlimit_rooms() -> Iterator[Room]:
    import resource

    for kind, field in ((resource.RLIMIT_AS, b"VmSize"), (resource.RLIMIT_DATA, b"VmData")):
        limit = resource.getrlimit(kind)[0]
        if limit > 0:
            yield Room(max(limit - kilobytes("/proc/self/status", field), 0), limit)
