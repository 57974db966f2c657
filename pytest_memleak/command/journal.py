"""What a watcher and the ranks of its job write for each other.

The watcher writes the `Instructions`. Each rank writes a `Journal`, which is the one format in
which a recording is stored.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..recording import Recording, Setup
from ..result import Result
from ..settings import Settings, merge, parse
from ..signals import Sample, SignalSpec
from ..support import codec, keywords
from ..support.errors import MemleakError
from ..support.unpatched import io, json, os, read_bytes

_MOST_SAMPLES = 4096  # Memory that surges again and again is sampled each time.


@dataclass(frozen=True)
class Instructions:
    """What each rank must know of the command line."""

    FILE = "job"

    settings: dict[str, Any]
    root: str  # Findings name files relative to this.
    stop: bool
    baseline: Result | None
    is_a_command_line: bool  # Hints then name `--set`, and no marker.

    def adopted_settings(self) -> Settings:
        """Returns the settings, and makes this process word its hints as the watcher does."""
        if self.is_a_command_line:
            keywords.spell_for_the_command_line()
        return merge(parse(self.settings))

    def text(self) -> str:
        return json.dumps(codec.encode(self))

    @classmethod
    def read(cls, folder: str) -> "Instructions":
        return codec.decode(cls, json.loads(read_bytes(f"{folder}/{cls.FILE}")))


class Status(enum.Enum):
    """How far a rank has come."""

    MEASURING = "measuring"
    LEAKING = "leaking"  # Memory has grown for as long as a test would have waited.
    DECIDED = "decided"  # It has its verdict, and any diagnosis has ended.


@dataclass
class RankState:
    """A rank's recording, with who it is and what has become of it."""

    recording: Recording = field(default_factory=lambda: Recording(Setup(), (), None, 0))
    pid: int = 0
    script: str = ""
    began: float = 0.0
    rank: int | None = None  # in a distributed job
    world_size: int = 1
    local_size: int | None = None  # the ranks that the command itself starts on this machine
    launch: str = ""  # the same for all ranks that one torchrun has started, if one has
    attempt: int = 0  # how often torchrun had restarted them before
    environment: dict[str, Any] = field(default_factory=dict)
    status: Status = Status.MEASURING
    exited: bool = False  # It has ended in order.
    notes: tuple[str, ...] = ()  # on how it ended
    failure: str | None = None  # how it died, if it did; it completes "The process ..."


class Journal:
    """Two files, from which a rank has a verdict however it ends.

    NAME.samples gains a line of JSON for each sample, and one that lists the signals whenever
    there are new ones. NAME.state has all the rest, which is small, and is replaced as a whole.
    """

    def __init__(self, folder: str, name: str) -> None:
        self.name, self._path = name, f"{folder}/{name}"
        self._specs: dict[SignalSpec, None] = {}
        self._samples_written = 0

    def add(self, step: int, sample: Sample) -> None:
        lines: list[object] = []
        if sample.keys() - self._specs.keys():
            self._specs |= dict.fromkeys(sample)
            lines.append({"specs": list(self._specs)})
        lines.append([step, *map(sample.get, self._specs)])
        # The file is not held open, since a job may close descriptors that it does not know.
        with io.open(f"{self._path}.samples", "ab", buffering=0) as file:
            file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        self._samples_written += 1
        if self._samples_written == _MOST_SAMPLES:
            self._drop_every_other_sample()

    def save(self, state: RankState) -> None:
        bare = replace(state, recording=replace(state.recording, specs=(), table=None))
        with io.open(f"{self._path}.new", "wb") as file:
            file.write(json.dumps(codec.encode(bare)).encode())
        os.replace(f"{self._path}.new", f"{self._path}.state")

    def discard(self) -> None:
        for suffix in ("state", "samples"):
            os.unlink(f"{self._path}.{suffix}")

    def version(self) -> tuple[int, int]:
        """Returns a value that changes whenever the state is saved."""
        found = os.stat(f"{self._path}.state")
        return found.st_ino, found.st_mtime_ns + found.st_size

    def state(self) -> RankState:
        """Returns the state without its samples."""
        return codec.decode(RankState, json.loads(read_bytes(f"{self._path}.state")))

    def read(self, is_final: bool = True) -> RankState:
        """Returns the state with its samples. Unless it is final, the last line may be partial."""
        try:
            state = self.state()
            specs, rows = self._samples(is_final)
            table = np.array([row + [None] * (1 + len(specs) - len(row)) for row in rows], float).T
        except (OSError, ValueError) as error:
            raise MemleakError(f"a rank's recording cannot be read: {error}") from None
        steps = max(state.recording.steps, rows[-1][0])
        recording = replace(state.recording, specs=specs, table=table, steps=steps)
        return replace(state, recording=recording)

    def _drop_every_other_sample(self) -> None:
        lines = read_bytes(f"{self._path}.samples").splitlines(keepends=True)
        *_, specs = (line for line in lines if line.startswith(b"{"))
        first, *others = (line for line in lines if not line.startswith(b"{"))
        with io.open(f"{self._path}.new", "wb") as file:
            file.writelines([specs, first, *others[::2]])
        os.replace(f"{self._path}.new", f"{self._path}.samples")
        self._samples_written //= 2

    def _samples(self, is_final: bool) -> tuple[tuple[SignalSpec, ...], list[list[Any]]]:
        specs: tuple[SignalSpec, ...] = ()
        rows = []
        *lines, rest = read_bytes(f"{self._path}.samples").split(b"\n")
        for line in map(json.loads, lines):
            if isinstance(line, dict):
                specs = codec.decode(tuple[SignalSpec, ...], line["specs"])
            else:
                rows.append(line)
        if (rest and is_final) or not rows:
            raise ValueError("it is cut off")
        return specs, rows


def journals(folder: str) -> list[Journal]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [
        Journal(folder, name.removesuffix(".state")) for name in names if name.endswith(".state")
    ]
