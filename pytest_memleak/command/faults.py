"""A fault of ours inside a job must not harm it, and must not be lost."""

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
    """The message goes into a file's name, which works on a full disk too."""
    said = text.exception(error).encode("ascii", "replace").decode().replace("/", "\\")
    path = f"{folder}/{_PREFIX}{said[:_NAME_BYTES]}"
    with suppressed(OSError):
        if not _posted(folder):
            try:
                os.rename(f"{folder}/{SLOT}", path)
            except FileNotFoundError:  # a cleaner of temporary files has taken it
                os.mkdir(path)


def posted(folder: str) -> str | None:
    try:
        return _posted(folder)
    except OSError:
        return "its temporary folder was removed"


def _posted(folder: str) -> str | None:
    said = (name.removeprefix(_PREFIX) for name in os.listdir(folder) if name.startswith(_PREFIX))
    return next(said, "").replace("\\", "/") or None
