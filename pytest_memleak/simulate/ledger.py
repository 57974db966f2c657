"""Reads who holds the simulated GPUs' memory, for a watcher that does not run over them itself."""

import struct
from pathlib import Path

import psutil

from ..support.debug import suppressed
from ..support.gpu_models import MOST_GPUS

# native/ledger.c writes a pid, the bytes held on each GPU, and the unused part of those.
_SEAT = struct.Struct(f"q{MOST_GPUS}Q{MOST_GPUS * 8}x")


class Ledger:
    """Answers as a connection to NVML does."""

    def __init__(self, file: Path, gpus: int, capacity: int) -> None:
        self._file, self._gpus, self._capacity = file, gpus, capacity

    def uuids(self) -> list[str]:
        return [str(gpu) for gpu in range(self._gpus)]

    def bytes_by_process(self, uuid: str) -> dict[int, int]:
        with suppressed(OSError):  # The first process to use a GPU makes the file.
            seats = _SEAT.iter_unpack(self._file.read_bytes())
            held = {pid: on_each[int(uuid)] for pid, *on_each in seats if on_each[int(uuid)]}
            return {pid: size for pid, size in held.items() if psutil.pid_exists(pid)}
        return {}

    def room(self, uuid: str) -> tuple[int, int]:
        return self._capacity - sum(self.bytes_by_process(uuid).values()), self._capacity

    def close(self) -> None:
        """There is nothing to close."""
