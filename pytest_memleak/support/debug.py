"""Logs each decision and each suppressed error to the file that `PYTEST_MEMLEAK_DEBUG` names.

The `logging` module is not used, since a job configures that, pytest captures it, and its handlers
hold a descriptor that would count as the job's. Every process appends whole lines to the one file.
"""

import collections
import contextlib
from types import TracebackType

from . import text
from .errors import MemleakError
from .unpatched import os, time

VARIABLE = "PYTEST_MEMLEAK_DEBUG"
# A walk over the heap suppresses the same error for thousands of objects.
_MAX_REPEATS = 3

_repeats: collections.Counter[tuple[str, type]] = collections.Counter()
_path = os.environ.get(VARIABLE, "")
if _path:  # A process that starts in another folder must find the same file.
    _path = os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(_path))


def is_on() -> bool:
    return bool(_path)


def check_writable() -> None:
    """Raises MemleakError if a log is asked for and cannot be written."""
    try:
        if _path:
            _append(b"")
    except OSError as error:
        raise MemleakError(f"cannot write {VARIABLE}={_path}: {error.strerror}") from None


def log(message: str) -> None:
    """Adds a line with the time and the process's id. It never raises."""
    if _path:
        line = f"{time.time():.3f} {os.getpid()} {text.printable(message)}\n"
        with contextlib.suppress(OSError):  # noqa: TID251 - a sealed copy can open no file
            _append(line.encode())


def log_suppressed(error: BaseException) -> None:
    """Logs an error that an `except` block is about to drop, with the line that caught it."""
    if _path and (trace := error.__traceback__):
        place = f"{trace.tb_frame.f_globals.get('__name__')}:{trace.tb_lineno}"
        _repeats[place, type(error)] += 1
        if _repeats[place, type(error)] <= _MAX_REPEATS:
            log(f"suppressed at {place}: {text.exception(error)}")


class suppressed:
    """Works as `contextlib.suppress` does, and logs what it suppresses."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, self._kinds):
            return False
        log_suppressed(error)
        return True


def _append(data: bytes) -> None:
    descriptor = os.open(_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)
