"""Try something out in a forked copy of this process, such as a container that is full or empty.

No code of the user's runs in the copy until it is sealed, so its steps leave no trace.
"""

import collections
import contextlib
import copy
import gc
import itertools
import operator
import select
import signal
import sys
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from ..compat.torch_private import loaded
from ..probes import collector, heap
from ..probes.objects import libc
from ..support.codec import decode, encode
from ..support.debug import suppressed
from ..support.unpatched import json, os, time
from ..tracing import threads
from . import objects, seal
from .diagnosis import Diagnosis

T = TypeVar("T")

_MOST_BYTES = 65_536  # of an answer, which a pipe takes at once
_LONGEST_WAIT = 3600  # seconds
_IDLE_SECONDS = 0.02  # for which no other thread must have run
_copy: list[bool] = []
_STEPS = 64
_MODELS = 64  # the newest items, which are copied in turn


def saved_when_full(
    case: Diagnosis, step: Callable[[], object], full: Any, length: int
) -> float | None:
    """By how many bytes a step the growth falls, or None if that could not be tried."""
    steps = case.fitting(_STEPS, 4)

    def saved() -> float:
        before = _gain(step, steps)
        _pad(full, length)
        return before - _gain(step, steps)

    paddable = objects.container_base(type(full)) in (list, dict, collections.deque)
    return result_in_a_copy(case, float, saved) if paddable else None


def freed_by_emptying(case: Diagnosis, container: Any) -> float | None:
    """Bytes an item, whether Python can see them or not."""

    def freed() -> float:
        base = objects.container_base(type(container))
        items = dict.values(container) if base is dict else base.__iter__(container)
        # The others, such as those that the diagnosis holds, would not be freed.
        alone = operator.countOf(map(sys.getrefcount, items), 2)
        before = heap.live_bytes()
        base.clear(container)
        return (before - heap.live_bytes()) / alone

    return result_in_a_copy(case, float, freed)


def result_in_a_copy(case: Diagnosis, kind: type[T], work: Callable[[], T]) -> T | None:
    """Gives `work` half of the time that the diagnosis has left."""

    def stepless() -> Generator[None, None, T]:
        yield from ()
        return work()

    if not case.gentle:
        try:
            next(in_a_copy(kind, stepless(), max(case.deadline - time.monotonic(), 0) / 2))
        except StopIteration as end:
            return cast("T | None", end.value)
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
    if not _may_fork():
        return None
    try:
        answers, answer = os.pipe()
    except OSError:  # the job has taken all descriptors
        return None
    child = _fork_and_seal(answer, prepare)
    if not child:
        try:
            if loaded():
                loaded().set_num_threads(1)  # OpenMP's threads were not copied
            os.write(answer, json.dumps(encode((yield from work))).encode())
        finally:
            os._exit(0)
    os.close(answer)
    with contextlib.ExitStack() as ending:
        ending.callback(os.close, answers)
        if child < 0:
            return None
        ending.callback(_reap, child)
        try:
            said = _read(answers, min(seconds, _LONGEST_WAIT))
        finally:
            with suppressed(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        if said and afterwards:
            afterwards.push(ending.pop_all())
    return decode(kind, json.loads(said)) if said else None


def _may_fork() -> bool:
    """A CUDA context does not survive a fork, and OpenBLAS stops its threads for one."""
    if not seal.can_seal() or (loaded() and loaded().cuda.is_initialized()):
        return False
    if before := threads.time_of_other_threads():
        time.sleep(_IDLE_SECONDS)
    return before == threads.time_of_other_threads()


def _fork_and_seal(answer: int, prepare: Callable[[], object]) -> int:
    """Returns the copy's id, or -1 if there is none. In the sealed copy itself it returns 0.

    `os.fork` would run the user's fork hooks, and a signal or a collection would run the user's
    handlers and finalizers, all before the seal. So the C library forks, with both held off.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    collects, child = gc.isenabled(), -1
    gc.disable()
    try:
        child = libc().fork()
        if not child:
            try:
                _copy.append(True)
                gc.freeze()
                seal.seal(answer, prepare)
            except BaseException:
                os._exit(0)
        return int(child)
    finally:
        if collects:
            gc.enable()
        if child:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _read(descriptor: int, seconds: float) -> bytes:
    waiting = select.poll()  # `select` itself takes no descriptor above 1,023
    waiting.register(descriptor, select.POLLIN)
    return os.read(descriptor, _MOST_BYTES) if waiting.poll(1000 * seconds) else b""


def _reap(child: int) -> None:
    with suppressed(ChildProcessError):  # the job ignores SIGCHLD, or has waited for it
        os.waitpid(child, 0)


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
    collector.thaw()  # or an evicted item that is in a cycle would stay


def _gain(step: Callable[[], object], steps: int) -> float:
    readings = []
    for count in (min(steps, 4), steps):
        for _ in range(count):
            step()
        collector.collect()
        readings.append(heap.live_bytes())
    return (readings[1] - readings[0]) / steps
