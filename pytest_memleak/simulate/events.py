"""What the processes of a simulated job report. Each event is a line of JSON in one file."""

import msgspec

from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes


class _Event(msgspec.Struct, frozen=True, tag=True):
    pass


class Missing(_Event, frozen=True):
    """The job has made a call that the simulator does not provide."""

    call: str


class Failure(_Event, frozen=True):
    """The job could not be simulated, for another reason."""

    message: str


class Workspace(_Event, frozen=True):
    """A library may take this many more bytes from torch's allocator than we have estimated."""

    library: str
    bytes: int


class Tight(_Event, frozen=True):
    """With its cache given back, the job has left less free than a real GPU may lack."""

    gpu: int
    margin: int


class MadeUp(_Event, frozen=True):
    """A line has used a value that was not computed."""

    use: str  # "shape", "branch", "kernel", "library branch" or "read"
    file: str
    line: int


Event = Missing | Failure | Workspace | Tight | MadeUp


def post(folder: str, event: Event) -> None:
    with suppressed(OSError):  # A process may outlive the run.
        file = os.open(f"{folder}/events", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, msgspec.json.encode(event) + b"\n")
        finally:
            os.close(file)


def read(folder: str) -> list[Event]:
    """Returns each event once, in the order of their first posts."""
    with suppressed(OSError):
        whole_lines = read_bytes(f"{folder}/events").rpartition(b"\n")[0]
        return list(dict.fromkeys(msgspec.json.Decoder(Event).decode_lines(whole_lines)))
    return []
