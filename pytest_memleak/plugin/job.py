"""What a rank is told by its launcher, and the files through which it answers."""

from __future__ import annotations

import enum
import mmap
import pickle
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from ..result import Result
from ..settings import Settings
from ..support.unpatched import io, json

# Makes a rank write the stacks of all its threads.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", getattr(signal, "SIGUSR2", None))
# What a rank prints between two of these is the test's, and not pytest's.
OUTPUT_MARK = b"--- memleak ---\n"
_CHUNK = 2**20


@dataclass(frozen=True)
class Job:
    nodeid: str
    path: str
    names: tuple[str, ...]  # from the module down to the test
    parameters: str
    settings: Settings
    baseline: Result | None
    arguments: tuple[str, ...]
    plugins: tuple[str, ...]
    directory: str
    sys_path: tuple[str, ...]
    environment: dict[str, str]
    basetemp: str
    options: dict[str, Any]  # what plugins drew at random in the launcher
    attempt: int  # from 1

    def save(self, folder: Path) -> None:
        (folder / "job").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> Job:
        job: Job = pickle.loads((folder / "job").read_bytes())
        return job


def names_of(item: pytest.Item) -> tuple[str, ...]:
    chain = item.listchain()
    file = max(i for i, node in enumerate(chain) if isinstance(node, pytest.File))
    return tuple(node.name for node in chain[file + 1 :])


def parameters_of(item: pytest.Item) -> str:
    """The test's parameters, as far as they read the same in any process."""
    return _describe(getattr(getattr(item, "callspec", None), "params", {}))


def _describe(value: object, depth: int = 0) -> str:
    if isinstance(value, str | bytes | int | float | enum.Enum | None):
        return repr(value)
    if isinstance(value, dict | list | tuple | set | frozenset) and depth < 4:
        parts = [
            _describe(v, depth + 1) for v in (value.items() if isinstance(value, dict) else value)
        ]
        return f"({', '.join(parts if isinstance(value, list | tuple) else sorted(parts))})"
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


class Extent(NamedTuple):
    """Where captured output lies in a rank's folder."""

    file: str
    start: int
    size: int


class Outbox:
    """A rank's end. Its files are opened before a fixture can get in the way."""

    def __init__(self, folder: Path) -> None:
        self._events = io.open(folder / "events", "ab")
        self._output = io.open(folder / "output", "ab")
        self._folder = folder
        self._stored: dict[int, tuple[str, Extent]] = {}

    def post(self, kind: str, data: object = None) -> None:
        self._events.write(json.dumps([kind, data]).encode() + b"\n")
        self._events.flush()

    def capture_file(self, name: str) -> tuple[int, Callable[[], str]]:
        """Its descriptor, and a function that takes what has been written since its last call.

        The launcher reads the output where it lies. In the rank, hooks see only its end.
        """
        file, taken = io.FileIO(self._folder / name, "a+"), 0

        def take() -> str:
            nonlocal taken
            start, taken = taken, file.seek(0, io.SEEK_END)
            file.seek(max(start, taken - _CHUNK))
            output = file.readall().decode(errors="replace")
            if output and taken - start > _CHUNK:
                self._stored[id(output)] = output, Extent(name, start, taken - start)
            return output

        return file.fileno(), take

    def store(self, output: str) -> Extent:
        """Each report repeats the output of the phases before it."""
        if id(output) not in self._stored:
            start = self._output.tell()
            for at in range(0, len(output), _CHUNK):
                self._output.write(output[at : at + _CHUNK].encode(errors="replace"))
            self._output.flush()
            self._stored[id(output)] = output, Extent("output", start, self._output.tell() - start)
        return self._stored[id(output)][1]


def stored_output(folder: Path, name: str, start: int, size: int) -> str:
    if not size:
        return ""
    with io.FileIO(folder / name) as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # which spares a copy
    with pages, memoryview(pages) as view:
        return str(view[start : start + size], "utf-8", "replace")


def events(folder: Path, kind: str) -> list[Any]:
    """What a rank has posted. A line that a crash cut short is left out."""
    path, start = folder / "events", f'["{kind}"'
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line)[1] for line in lines if line.startswith(start)]
