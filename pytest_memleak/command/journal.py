"""What a rank of a watched job leaves on disk, so that it has a verdict however it ends.

Samples are appended as they are taken. The rest is small, and is replaced as a whole.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..recording import Recording
from ..result import Finding
from ..signals import Sample, SignalSpec
from ..support import codec
from ..support.errors import MemleakError
from ..support.unpatched import io, json, os, read_bytes


@dataclass
class State:
    recording: Recording
    pid: int
    script: str
    step_is: str
    began: float
    rank: int | None = None  # in a distributed job
    world_size: int = 1
    local_size: int | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    diagnosing: bool = False
    diagnosed: bool = False  # the growth that goes on now is that of the findings
    established: bool = False  # it has grown for as long as a test would have waited
    decided: bool = False  # the meter has ended, and so has any diagnosis
    notes: tuple[str, ...] = ()  # on how it ended
    exited: bool = False  # in an orderly way
    failure: str | None = None  # how it died, if it did; it completes "The process ..."
    launch: str = ""  # the same for all ranks that one torchrun has started, if one has
    attempt: int = 0  # how often torchrun had restarted them before


class Journal:
    def __init__(self, folder: str, name: str) -> None:
        self.name, self._path = name, f"{folder}/{name}"
        self._specs: dict[SignalSpec, None] = {}

    def add(self, step: int, sample: Sample) -> None:
        lines: list[object] = []
        if sample.keys() - self._specs.keys():
            self._specs |= dict.fromkeys(sample)
            lines.append({"specs": list(self._specs)})
        lines.append([step, *map(sample.get, self._specs)])
        # Not held open: a job may close descriptors that it does not know.
        with io.open(f"{self._path}.samples", "ab", buffering=0) as file:
            file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())

    def save(self, state: State) -> None:
        bare = replace(state, recording=replace(state.recording, specs=(), table=None))
        with io.open(f"{self._path}.new", "wb") as file:
            file.write(json.dumps(codec.encode(bare)).encode())
        os.replace(f"{self._path}.new", f"{self._path}.state")

    def discard(self) -> None:
        for suffix in ("state", "samples"):
            os.unlink(f"{self._path}.{suffix}")

    def state(self) -> State:
        return codec.decode(State, json.loads(read_bytes(f"{self._path}.state")))

    def read(self, final: bool) -> State:
        """While the rank runs, its last line may be on its way."""
        try:
            state, rows = self.state(), []
            specs: tuple[SignalSpec, ...] = ()
            *lines, rest = read_bytes(f"{self._path}.samples").split(b"\n")
            for line in map(json.loads, lines):
                if isinstance(line, dict):
                    specs = codec.decode(tuple[SignalSpec, ...], line["specs"])
                else:
                    rows.append(line)
            if (rest and final) or not rows:
                raise ValueError("it is cut off")
            table = np.array([row + [None] * (1 + len(specs) - len(row)) for row in rows], float).T
        except (OSError, ValueError) as error:
            raise MemleakError(f"a rank's recording cannot be read: {error}") from None
        steps = max(state.recording.steps, rows[-1][0])
        return replace(
            state, recording=replace(state.recording, specs=specs, table=table, steps=steps)
        )


def journals(folder: str) -> list[Journal]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [
        Journal(folder, name.removesuffix(".state")) for name in names if name.endswith(".state")
    ]
