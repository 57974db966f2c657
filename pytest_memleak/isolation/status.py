"""A rank's progress, in a small mapped file that its launcher reads. It survives a crash."""

import math
import mmap
import struct
from pathlib import Path
from typing import NamedTuple

_LAYOUT = struct.Struct("qd??")
_WAITING_AT = _LAYOUT.size - 1
_STEP = struct.Struct("qd?")


class Progress(NamedTuple):
    steps: int
    rate: float  # NaN until there is one
    diagnosing: bool
    waiting: bool  # for other ranks


class Status:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.write_bytes(_LAYOUT.pack(0, math.nan, False, False))
        with path.open("r+b") as file:
            self._page = mmap.mmap(file.fileno(), _LAYOUT.size)

    def stepped(self, steps: int, rate: float, diagnosing: bool) -> None:
        _STEP.pack_into(self._page, 0, steps, rate, diagnosing)

    def waiting(self, waiting: bool) -> None:
        self._page[_WAITING_AT] = waiting

    def read(self) -> Progress:
        return Progress(*_LAYOUT.unpack_from(self._page))

    def close(self) -> None:
        self._page.close()
