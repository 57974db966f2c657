"""The GPUs that can be simulated. The manual says where the figures of the CSV come from."""

import csv
import functools
import re
from typing import NamedTuple

from .codec import decode
from .errors import MemleakError
from .unpatched import os, read_bytes

MOST_GPUS = 16  # torch supports no more in one machine.
# A real card's capacity varies with its driver, and its context grows as kernels are loaded.
MARGIN_MIB = 300


class GpuModel(NamedTuple):
    """A row of gpu_models.csv."""

    model: str
    name: str  # as torch reports it
    capacity_mib: int
    major: int  # with `minor`, its compute capability
    minor: int
    multiprocessors: int
    context_mib: int  # what a process takes before its first tensor

    @property
    def usable(self) -> int:
        """The bytes that tensors can be trusted to have."""
        return (self.capacity_mib - self.context_mib - MARGIN_MIB) * 2**20


class GpuChoice(NamedTuple):
    """The value of `simulate`."""

    model: GpuModel
    gpus: int | None  # None is one for each rank.

    @classmethod
    def parse(cls, text: str) -> "GpuChoice":
        """Reads "t4" or "8xa100-80gb", in any letter case."""
        found = re.fullmatch(r"(?:(\d{1,9}) ?x ?)?(.*)", text.strip().lower(), re.DOTALL)
        assert found
        count, model = int(found[1]) if found[1] else None, known().get(found[2])
        if model is None:
            raise MemleakError(
                f"names no known GPU; choose from {', '.join(known())}, or write 2xt4 for two"
            )
        if count is not None and not 1 <= count <= MOST_GPUS:
            raise MemleakError(f"must have from 1 to {MOST_GPUS} GPUs")
        return cls(model, count)

    def __str__(self) -> str:
        return f"{self.gpus}x{self.model.model}" if self.gpus else self.model.model


@functools.cache
def known() -> dict[str, GpuModel]:
    text = read_bytes(os.path.join(os.path.dirname(__file__), "gpu_models.csv")).decode()
    _, *rows = csv.reader(text.splitlines())
    return {row[0]: decode(GpuModel, row) for row in rows}
