"""Cuts a forked copy of this process off from the user's files, sockets and shared memory.

Compiled code can reach those past any hook in Python, so the kernel enforces it: a seccomp filter
allows the copy only the system calls that change nothing outside it.
"""

import ctypes
import functools
import mmap
import platform
import re
import signal
import struct
import sys
from collections.abc import Callable
from errno import EMFILE, ENOSYS
from typing import Any

from ..support.unpatched import os, read_bytes

# Each machine's mark in <linux/audit.h>. The tables below have a number for each, in this order.
_MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_HARMLESS = {
    # On descriptors, all of which lead to /dev/null.
    "read": (0, 63),
    "write": (1, 64),
    "pread": (17, 67),
    "pwrite": (18, 68),
    "readv": (19, 65),
    "writev": (20, 66),
    "close": (3, 57),
    "lseek": (8, 62),
    "ioctl": (16, 29),
    "fcntl": (72, 25),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    # On its own memory.
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "brk": (12, 214),
    "mremap": (25, 216),
    "madvise": (28, 233),
    "mbind": (237, 235),
    "get_mempolicy": (239, 236),
    # On its own threads and signals.
    "futex": (202, 98),
    "sched_yield": (24, 124),
    "set_robust_list": (273, 99),
    "rseq": (334, 293),
    "membarrier": (324, 283),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132),
    "restart_syscall": (219, 128),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    # Questions.
    "stat": (4, None),
    "fstat": (5, 80),
    "lstat": (6, None),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, None),
    "faccessat": (269, 48),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "getcwd": (79, 17),
    "getpid": (39, 172),
    "getppid": (110, 173),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getegid": (108, 177),
    "uname": (63, 160),
    "sysinfo": (99, 179),
    "getrusage": (98, 165),
    "times": (100, 153),
    "time": (201, None),
    "gettimeofday": (96, 169),
    "getcpu": (309, 168),
    "clock_gettime": (228, 113),
    "clock_getres": (229, 114),
    "getrandom": (318, 278),
    "sched_getaffinity": (204, 123),
}
# These fail, and are not fatal. The C library tries some files and can do without them, and from
# 3.14 on Python tries to name each thread that it starts.
_REFUSED = {"open": (2, None), "openat": (257, 56), "openat2": (437, 437), "prctl": (157, 167)}
_CLONE, _CLONE3 = (56, 220), (435, 435)  # a filter cannot read the flags of the second
_CLONE_THREAD = 0x10000

# From <linux/filter.h> and <linux/seccomp.h>.
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
# From <linux/prctl.h> and <sys/mman.h>.
_SET_DEATH_SIGNAL, _SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES = 1, 4, 22, 38
_FILTER_MODE, _MAP_FIXED = 2, 0x10

_SHARED = re.compile(rb"^(\w+)-(\w+) (.).(.)s", re.MULTILINE)
_MAX_COPIED_BYTES = 64_000_000  # more would take long, and could be a dataset of any size


def can_seal() -> bool:
    is_64_bit = ctypes.sizeof(ctypes.c_void_p) == ctypes.sizeof(ctypes.c_int64)
    return sys.platform == "linux" and platform.machine() in _MACHINES and is_64_bit


def seal(answer: int, prepare: Callable[[], object]) -> None:
    """Seals this process, or raises OSError if the kernel refuses.

    Only the descriptor `answer`, and what `prepare` opens, still lead anywhere.
    """
    _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {answer, nowhere}:
        os.dup2(nowhere, descriptor)
    _make_mappings_private()
    prepare()
    _prctl(_SET_DUMPABLE, 0)  # or a copy that the filter kills would leave a core file
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)
    instructions = _filter(platform.machine())
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    _prctl(_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(program))


def _filter(machine: str) -> list[tuple[int, int, int, int]]:
    """Returns the seccomp program for a machine.

    Each instruction is an operation, how many to skip if true and if false, and an operand.
    """
    column = list(_MACHINES).index(machine)
    outcomes = {numbers[column]: _ALLOW for numbers in _HARMLESS.values()}
    outcomes |= {numbers[column]: _FAIL | EMFILE for numbers in _REFUSED.values()}
    outcomes[_CLONE3[column]] = _FAIL | ENOSYS  # so that the C library uses the older call
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, _MACHINES[machine])]
    program += [(_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, _NUMBER_AT)]
    for number, outcome in outcomes.items():
        if number is not None:
            program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, outcome)]
    program += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)]
    program += [(_IF_SET, 0, 1, _CLONE_THREAD), (_RETURN, 0, 0, _ALLOW)]
    return [*program, (_RETURN, 0, 0, _KILL)]


def _make_mappings_private() -> None:
    """Replaces small shared mappings by copies, and makes the others read-only."""
    c, room = _libc(), _MAX_COPIED_BYTES
    mappings = [
        (int(end, 16) - int(start, 16), int(start, 16))
        for start, end, readable, executable in _SHARED.findall(read_bytes("/proc/self/maps"))
        if (readable, executable) == (b"r", b"-")
    ]
    for length, address in sorted(mappings):
        room -= length
        if room < 0:
            _checked(c.mprotect(address, length, mmap.PROT_READ))
            continue
        contents = ctypes.string_at(address, length)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _checked(c.mmap(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0))
        ctypes.memmove(address, contents, length)


def _prctl(option: int, first: int, second: int = 0) -> None:
    _checked(_libc().prctl(option, first, second, 0, 0))


def _checked(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), "the copy could not be sealed")


@functools.cache
def _libc() -> Any:
    c, word = ctypes.PyDLL(None, use_errno=True), ctypes.c_long
    c.prctl.argtypes, c.mprotect.argtypes, c.mmap.argtypes = [word] * 5, [word] * 3, [word] * 6
    c.mmap.restype = word
    return c
