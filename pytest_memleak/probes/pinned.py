"""Reads pinned host memory, and takes it out of any other signal that has counted it."""

import re
from typing import Any

from .. import signals as s
from ..compat.torch_private import loaded
from ..support.unpatched import os, read_bytes
from .probe import Probe
from .process import PROC

_MAPPING = re.compile(rb"^(\w+)-(\w+) ...(.)", re.MULTILINE)


class PinnedProbe(Probe):
    """Reads `pinned`, once CUDA is in use.

    torch's cache of pinned blocks is included, since before torch 2.13 its count of those in use
    may never fall.
    """

    def __init__(self) -> None:
        self._also_in: list[s.SignalSpec] | None = None

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        torch = loaded()
        if not (torch and torch.cuda.is_initialized()):
            return
        stats: Any = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
        if held := (stats.get("reserved_bytes") or stats.get("allocated_bytes", {})).get("current"):
            if self._also_in is None:
                self._also_in = _other_signals()
            sample[s.PINNED] = held
            for spec in sample.keys() & self._also_in:
                sample[spec] -= min(held, sample[spec])


def _other_signals() -> list[s.SignalSpec]:
    """Returns the signals that see pinned memory too, which depends on how it is allocated."""
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    settings = "".join(os.environ.get(name, "") for name in names).replace(" ", "")
    if "pinned_use_cuda_host_register:True" in settings:
        return [s.HEAP]
    block = loaded().empty(1, pin_memory=True, device="cpu")
    mappings = _MAPPING.findall(read_bytes("/proc/self/maps")) if PROC else []
    for start, end, sharing in mappings:
        if int(start, 16) <= block.data_ptr() < int(end, 16) and sharing == b"s":
            return [s.SHARED]
    return []
