"""The files through which a rank and its launcher talk.

They use files, and no pipe, so that the launcher can read all that a rank wrote before a crash.
"""

from __future__ import annotations

import enum
import math
import mmap
import pickle
import signal
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from ..result import Result
from ..settings import Settings
from ..support.debug import suppressed
from ..support.unpatched import io, json

STREAMS = ("stdout", "stderr")
# This signal makes a rank write the stacks of all its threads. Windows has none.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", getattr(signal, "SIGUSR2", None))
# What a rank prints between two of these is the test's output. The rest is pytest's own.
OUTPUT_MARK = b"--- memleak ---\n"
# A rank handles output in pieces of this size, so that much output does not raise its peak.
_CHUNK_BYTES = 2**20
# A parameter may contain itself, so it is described only to this depth.
_MAX_PARAMETER_DEPTH = 4


@dataclass(frozen=True)
class ItemIdentity:
    """What a test is recognised by in another process, where its node id may differ."""

    names: tuple[str, ...]  # from the module down to the test
    parameters: str  # as far as they read the same in any process

    @classmethod
    def of(cls, item: pytest.Item) -> ItemIdentity:
        chain = item.listchain()
        file = max(index for index, node in enumerate(chain) if isinstance(node, pytest.File))
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return cls(tuple(node.name for node in chain[file + 1 :]), _describe(parameters))


def _describe(value: object, depth: int = 0) -> str:
    if isinstance(value, str | bytes | int | float | enum.Enum | None):
        return repr(value)
    if isinstance(value, dict | list | tuple | set | frozenset) and depth < _MAX_PARAMETER_DEPTH:
        members = value.items() if isinstance(value, dict) else value
        parts = [_describe(member, depth + 1) for member in members]
        if not isinstance(value, list | tuple):
            parts.sort()
        return f"({', '.join(parts)})"
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


@dataclass(frozen=True)
class Assignment:
    """The test that a rank is to run, and all it needs to start pytest as the launcher's was."""

    nodeid: str
    path: str
    identity: ItemIdentity
    settings: Settings
    baseline: Result | None
    attempt: int  # counted from 1, as pytest-rerunfailures does
    arguments: tuple[str, ...]
    plugins: tuple[str, ...]
    random_seeds: dict[str, Any]  # the options that plugins drew at random in the launcher
    directory: str
    sys_path: tuple[str, ...]
    environment: dict[str, str]  # added to the launcher's
    basetemp: str


class Event(str, enum.Enum):
    """The kinds of message that a rank posts to its launcher."""

    NOT_COLLECTED = "not-collected"  # with the reason, which completes "Rank 0 ..."
    STARTED = "started"  # Collection is over, and the test begins.
    REPORT = "report"  # with one of pytest's reports, and the extents of its output
    WARNING = "warning"  # with the warning's text, category and place
    EXIT = "exit"  # The test called `pytest.exit`; with the reason and the code.
    FINISHED = "finished"  # The test is torn down.
    FINISHED_ALONE = "finished-alone"  # The same, but the rank gave up waiting for the others.


class Extent(NamedTuple):
    """Where a piece of captured output lies in a rank's folder."""

    file: str
    start: int
    size: int


class RankFolder:
    """One rank's folder, which the launcher makes for one attempt at one test.

    It lies at SERVER/ATTEMPT/RANK, where SERVER is the folder that the server removes at its end.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.events_file = path / "events"
        self.progress_file = path / "progress"
        self.stacks_file = path / "stacks"  # written by faulthandler
        self.log_file = path / "log"  # in place of pytest's --log-file
        self.coverage_file = path / "coverage"
        self.store_file = path.parent / "store"  # where the ranks of the attempt meet
        self.server_folder = path.parents[1]

    def uncaptured(self, stream: str) -> Path:
        """Returns the file that is the rank's own "stdout" or "stderr"."""
        return self.path / stream

    def captured(self, stream: str) -> Path:
        """Returns the file into which the rank's pytest captures "stdout" or "stderr"."""
        return self.path / f"captured-{stream}"

    def create(self, assignment: Assignment) -> None:
        self.path.mkdir()
        for stream in STREAMS:
            self.uncaptured(stream).touch()
        (self.path / "assignment").write_bytes(pickle.dumps(assignment))

    def assignment(self) -> Assignment:
        assignment: Assignment = pickle.loads((self.path / "assignment").read_bytes())
        return assignment

    def events(self, kind: Event) -> list[Any]:
        """Returns the data of each event of a kind. A line that a crash cut short is left out."""
        *lines, _unfinished = tail(self.events_file).split("\n")
        return [json.loads(line)[1] for line in lines if line.startswith(f'["{kind.value}"')]

    def output(self, extent: Extent) -> str:
        """Returns a piece of captured output. The file is mapped, which spares a copy of it."""
        if not extent.size:
            return ""
        with io.FileIO(self.path / extent.file) as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with pages, memoryview(pages) as view:
            return str(view[extent.start : extent.start + extent.size], "utf-8", "replace")


def tail(path: Path, size: int = sys.maxsize) -> str:
    """Returns the last `size` bytes of a file as text, or "" if there is no such file."""
    if not path.exists():
        return ""
    with suppressed(FileNotFoundError), io.open(path, "rb") as file:
        file.seek(max(file.seek(0, io.SEEK_END) - size, 0))
        return file.read().decode(errors="replace")
    return ""


class Outbox:
    """Writes a rank's events and captured output to its folder.

    The files are opened at once, since a fixture may later replace the file system.
    """

    def __init__(self, folder: RankFolder) -> None:
        self._folder = folder
        self._events = io.open(folder.events_file, "ab")
        self._output = io.open(folder.path / "output", "ab")
        # The key is a text's id. The text is kept too, so that no other one can take that id.
        self._stored: dict[int, tuple[str, Extent]] = {}

    def post(self, kind: Event, data: object = None) -> None:
        self._events.write(json.dumps([kind.value, data]).encode() + b"\n")
        self._events.flush()

    def open_capture(self, stream: str) -> tuple[int, Callable[[], str]]:
        """Returns a capture file's descriptor, and a function that reads what is new in it.

        That function returns only the end of long output, which is all that hooks in the rank see.
        The launcher reads the whole of it from the file.
        """
        path = self._folder.captured(stream)
        file, end = io.FileIO(path, "a+"), 0

        def read_new() -> str:
            nonlocal end
            start, end = end, file.seek(0, io.SEEK_END)
            file.seek(max(start, end - _CHUNK_BYTES))
            output = file.readall().decode(errors="replace")
            if output and end - start > _CHUNK_BYTES:
                self._stored[id(output)] = output, Extent(path.name, start, end - start)
            return output

        return file.fileno(), read_new

    def store(self, output: str) -> Extent:
        """Writes output to the folder, once: each report repeats that of the earlier phases."""
        if id(output) not in self._stored:
            start = self._output.tell()
            for at in range(0, len(output), _CHUNK_BYTES):
                self._output.write(output[at : at + _CHUNK_BYTES].encode(errors="replace"))
            self._output.flush()
            self._stored[id(output)] = output, Extent("output", start, self._output.tell() - start)
        return self._stored[id(output)][1]


class RankProgress(NamedTuple):
    """How far a rank has come."""

    steps: int
    rate: float  # NaN until there is one
    diagnosing: bool
    waiting: bool  # for the other ranks


class ProgressFile:
    """A rank's progress, in a mapped file, which it updates at each step without a system call."""

    _WHOLE = struct.Struct("qd??")
    _WITHOUT_WAITING = struct.Struct("qd?")

    def __init__(self, folder: RankFolder) -> None:
        if not folder.progress_file.exists():
            folder.progress_file.write_bytes(self._WHOLE.pack(0, math.nan, False, False))
        with folder.progress_file.open("r+b") as file:
            self._page = mmap.mmap(file.fileno(), self._WHOLE.size)

    def stepped(self, steps: int, rate: float, diagnosing: bool) -> None:
        self._WITHOUT_WAITING.pack_into(self._page, 0, steps, rate, diagnosing)

    def waiting(self, waiting: bool) -> None:
        self._page[self._WITHOUT_WAITING.size] = waiting

    def read(self) -> RankProgress:
        return RankProgress(*self._WHOLE.unpack_from(self._page))

    def close(self) -> None:
        self._page.close()
