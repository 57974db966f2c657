"""Passes an error of ours from inside a job to its watcher, so that the job runs on unharmed."""

import contextlib
from collections.abc import Iterator

from ..support import text
from ..support.debug import suppressed
from ..support.errors import from_a_signal_handler
from ..support.unpatched import os

FOLDER_VARIABLE = "PYTEST_MEMLEAK_JOB"
SLOT = "no-fault"  # a file that the watcher makes, and that the first fault renames
_PREFIX = "fault-"
_NAME_BYTES = 240


@contextlib.contextmanager
def kept_from_the_job(folder: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if from_a_signal_handler(error):
            raise
        post(folder, error)


def post(folder: str, error: Exception) -> None:
    """Tells the watcher of the first error. It goes into a file's name, as the disk may be full."""
    message = text.exception(error).encode("ascii", "replace").decode().replace("/", "\\")
    path = f"{folder}/{_PREFIX}{message[:_NAME_BYTES]}"
    with suppressed(OSError):
        if not _posted(folder):
            try:
                os.rename(f"{folder}/{SLOT}", path)
            except FileNotFoundError:  # A cleaner of temporary files has removed it.
                os.mkdir(path)


def posted(folder: str) -> str | None:
    """Returns what has gone wrong inside the job, if anything has."""
    try:
        return _posted(folder)
    except OSError:
        return "its temporary folder was removed"


def _posted(folder: str) -> str | None:
    message = (
        name.removeprefix(_PREFIX) for name in os.listdir(folder) if name.startswith(_PREFIX)
    )
    return next(message, "").replace("\\", "/") or None
