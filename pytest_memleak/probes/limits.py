"""How much memory and how many handles the process may still take."""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_UNLIMITED = 2**60


class Room(NamedTuple):
    free: int
    limit: int


def host_room() -> Room:
    """The tightest of the machine's memory, the cgroups' limits and the resource limits."""
    machine = psutil.virtual_memory()
    return min([Room(machine.available, machine.total), *cgroup_rooms(), *_rlimit_rooms()])


def shared_room() -> int:
    """Free space in /dev/shm, which containers often keep at 64 MB."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return _UNLIMITED


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return _UNLIMITED
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else _UNLIMITED


def task_room(root: Path = Path("/")) -> int:
    """How many more threads and processes the cgroups allow."""
    room = _UNLIMITED
    for folder in _cgroups(root, "pids"):
        with contextlib.suppress(OSError, ValueError):
            room = min(room, _integer(folder / "pids.max") - _integer(folder / "pids.current"))
    return room


def cgroup_rooms(root: Path = Path("/")) -> Iterator[Room]:
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, cache_key in (_CGROUP_V2, _CGROUP_V1):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limit = _integer(folder / limit_file)
                if limit < _UNLIMITED:
                    stat = (folder / "memory.stat").read_text()
                    cache = re.search(rf"^{cache_key} (\d+)", stat, re.MULTILINE)
                    used = _integer(folder / usage_file) - (int(cache[1]) if cache else 0)
                    yield Room(max(limit - used, 0), limit)


def _integer(path: Path) -> int:
    return int(path.read_text())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. A container sees its own as the top one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = Path(path).parts[1:]
            for depth in range(len(parts) + 1):
                yield root.joinpath("sys/fs/cgroup", controllers, *parts[:depth])


def _rlimit_rooms() -> Iterator[Room]:
    if sys.platform != "linux":
        return
    import resource

    usage = functools.cache(psutil.Process().memory_info)
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        limit = resource.getrlimit(kind)[0]
        if limit > 0:
            yield Room(max(limit - getattr(usage(), field), 0), limit)
