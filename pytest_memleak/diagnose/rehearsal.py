"""Try something out in a forked copy of this process, such as a container that is full or empty.

The copy can open nothing, and what was open leads nowhere, so its steps leave no trace.
"""

import collections
import contextlib
import copy
import ctypes
import gc
import itertools
import mmap
import operator
import re
import select
import signal
import sys
import warnings
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from ..codec import decode, encode
from ..probes import heap
from ..probes.objects import libc
from ..torch_private import loaded
from ..unpatched import json, os, read_bytes, time
from . import objects
from .case import Case

T = TypeVar("T")

_MOST_BYTES = 65_536  # of an answer, which a pipe takes at once
_SHARED = re.compile(rb"^(\w+)-(\w+) rw.s", re.MULTILINE)
_copy: list[bool] = []
_STEPS = 64
_MODELS = 64  # the newest items, which are copied in turn
_CHANGES_THE_WORLD = ("os.", "shutil.", "subprocess.", "socket.", "sqlite3.", "signal.")
_ONLY_READS = ("os.listdir", "os.scandir", "os.walk", "os.getxattr")


def saved_when_full(case: Case, step: Callable[[], object], full: Any, length: int) -> float | None:
    """By how many bytes a step the growth falls, or None if that could not be tried."""
    steps = case.fitting(_STEPS, 4)

    def saved() -> float:
        before = _gain(step, steps)
        _pad(full, length)
        return before - _gain(step, steps)

    paddable = objects.container_base(type(full)) in (list, dict, collections.deque)
    return _in_a_copy(case, saved) if paddable else None


def freed_by_emptying(case: Case, container: Any) -> float | None:
    """Bytes an item, whether Python can see them or not."""

    def freed() -> float:
        base = objects.container_base(type(container))
        items = dict.values(container) if base is dict else base.__iter__(container)
        # The others, such as those that the diagnosis holds, would not be freed.
        alone = operator.countOf(map(sys.getrefcount, items), 2)
        before = heap.live_bytes()
        base.clear(container)
        return (before - heap.live_bytes()) / alone

    return _in_a_copy(case, freed)


def _in_a_copy(case: Case, work: Callable[[], float]) -> float | None:
    def stepless() -> Generator[None, None, float]:
        yield from ()
        return work()

    if not case.gentle:
        try:
            next(in_a_copy(float, stepless(), max(case.deadline - time.monotonic(), 0) / 2))
        except StopIteration as end:
            return cast("float | None", end.value)
    return None


def is_a_copy() -> bool:
    return bool(_copy)


def in_a_copy(
    kind: type[T],
    work: Generator[None, None, T],
    seconds: float,
    prepare: Callable[[], object] = bool,
    afterwards: contextlib.ExitStack | None = None,
) -> Generator[None, None, T | None]:
    """Only the copy yields, and so takes steps. What `prepare` opens stays open in it.

    None if it failed, took too long, or could not be tried. Ending a copy takes as long as making
    it, so one that has answered may be waited for `afterwards`.
    """
    torch = loaded()
    if not hasattr(os, "fork") or (torch and torch.cuda.is_initialized()):
        return None  # a process with a CUDA context must not be forked
    answers, answer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which it does not need
        child = os.fork()
    if not child:
        try:
            _copy.append(True)
            gc.freeze()
            _seal(answer, prepare)
            os.write(answer, json.dumps(encode((yield from work))).encode())
        finally:
            os._exit(0)
    os.close(answer)
    with contextlib.ExitStack() as ending:
        ending.callback(os.waitpid, child, 0)
        try:
            ready = select.select([answers], [], [], min(seconds, 3600))[0]
            said = os.read(answers, _MOST_BYTES) if ready else b""
        finally:
            os.close(answers)
            os.kill(child, signal.SIGKILL)
        if said and afterwards:
            afterwards.push(ending.pop_all())
    return decode(kind, json.loads(said)) if said else None


def _seal(answer: int, prepare: Callable[[], object]) -> None:
    import resource

    if loaded():
        loaded().set_num_threads(1)  # OpenMP's threads were not copied
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {answer, nowhere}:
        os.dup2(nowhere, descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for start, end in _SHARED.findall(read_bytes("/proc/self/maps")):  # a write now ends the copy
        address, length = int(start, 16), int(end, 16) - int(start, 16)
        libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(length), mmap.PROT_READ)
    prepare()
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))

    def refuse(event: str, _: object) -> None:
        if event.startswith(_CHANGES_THE_WORLD) and event not in _ONLY_READS:
            os._exit(0)

    sys.addaudithook(refuse)


def _pad(container: Any, length: int) -> None:
    base = objects.container_base(type(container))
    newest = [
        *itertools.islice(reversed(dict.values(container) if base is dict else container), _MODELS)
    ]
    copies = map(copy.deepcopy, itertools.cycle(newest))
    for item in itertools.islice(copies, max(length - objects.length(container), 0)):
        if base is dict:
            ordered = isinstance(container, collections.OrderedDict)
            (collections.OrderedDict if ordered else dict).__setitem__(container, object(), item)
        else:
            base.append(container, item)
    gc.unfreeze()  # or an evicted item that is in a cycle would stay


def _gain(step: Callable[[], object], steps: int) -> float:
    readings = []
    for count in (min(steps, 4), steps):
        for _ in range(count):
            step()
        gc.collect()
        readings.append(heap.live_bytes())
    return (readings[1] - readings[0]) / steps
