"""Tries something out in a forked copy of this process, such as a container that is full or empty.

No code of the user's runs in the copy until it is sealed, so its steps leave no trace.
"""

import contextlib
import gc
import select
import signal
from collections.abc import Callable, Generator
from typing import TypeVar, cast

from ..compat.torch_private import loaded
from ..probes.objects import libc
from ..support import debug
from ..support.codec import decode, encode
from ..support.unpatched import json, os, time
from ..tracing import threads
from . import seal
from .diagnosis import Diagnosis

T = TypeVar("T")

_MAX_ANSWER_BYTES = 65_536  # A pipe takes this much at once.
_MAX_WAIT_SECONDS = 3600  # `poll` takes no endless time.
_IDLE_SECONDS = 0.02  # for which no other thread must have run

_is_a_copy = False


def result_in_a_copy(diagnosis: Diagnosis, kind: type[T], work: Callable[[], T]) -> T | None:
    """Returns what `work` returns in a copy, within half of the time that is left, or None."""

    def stepless() -> Generator[None, None, T]:
        yield from ()
        return work()

    if diagnosis.may_experiment:
        try:
            next(in_a_copy(kind, stepless(), max(diagnosis.budget.seconds_left(), 0) / 2))
        except StopIteration as end:
            return cast("T | None", end.value)
    return None


def is_a_copy() -> bool:
    """Returns True in a forked copy, and False in the process that made it."""
    return _is_a_copy


def in_a_copy(
    kind: type[T],
    work: Generator[None, None, T],
    seconds: float,
    prepare: Callable[[], object] = lambda: None,
    afterwards: contextlib.ExitStack | None = None,
) -> Generator[None, None, T | None]:
    """Runs `work` in a sealed copy, and returns its result, which crosses as JSON of type `kind`.

    The result is None if the work failed, took too long, or could not be tried. Only the copy
    yields, and so takes steps. What `prepare` opens before the seal stays open in it. Ending a copy
    takes as long as making it, so one that has answered may be waited for `afterwards`.
    """
    if not _may_fork():
        debug.log("sandbox: this process cannot be copied")
        return None
    try:
        answers, answer = os.pipe()
    except OSError as error:  # The job has taken all descriptors.
        debug.log_suppressed(error)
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
            said = _read(answers, min(seconds, _MAX_WAIT_SECONDS))
        finally:
            with debug.suppressed(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        if said and afterwards:
            afterwards.push(ending.pop_all())
    debug.log(f"sandbox: the copy answered with {len(said)} bytes")
    return decode(kind, json.loads(said)) if said else None


def _may_fork() -> bool:
    """Returns True if a copy can be sealed, and would neither break nor disturb the job.

    A CUDA context does not survive a fork, and OpenBLAS stops its threads for one.
    """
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
    global _is_a_copy
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    collects, child = gc.isenabled(), -1
    gc.disable()
    try:
        child = libc().fork()
        if not child:
            try:
                _is_a_copy = True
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
    return os.read(descriptor, _MAX_ANSWER_BYTES) if waiting.poll(1000 * seconds) else b""


def _reap(child: int) -> None:
    with debug.suppressed(ChildProcessError):  # the job ignores SIGCHLD, or has waited for it
        os.waitpid(child, 0)
