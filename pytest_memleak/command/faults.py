"""A fault of ours inside a job must not harm it, and must not be lost."""

import contextlib
from collections.abc import Iterator

from .. import text
from ..errors import from_a_signal_handler
from ..unpatched import os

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
    with contextlib.suppress(OSError):
        os.rename(f"{folder}/{SLOT}", f"{folder}/{_PREFIX}{said[:_NAME_BYTES]}")


def posted(folder: str) -> str | None:
    if os.path.exists(f"{folder}/{SLOT}"):
        return None
    names = os.listdir(folder) if os.path.isdir(folder) else []
    said = (name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX))
    return next(said, "its temporary folder was removed").replace("\\", "/")
