"""Pinned host memory, which another signal may have counted already."""

import re
from typing import Any

from .. import signals as s
from ..compat.torch_private import loaded
from ..support.unpatched import os, read_bytes
from .process import PROC

_MAPPING = re.compile(rb"^(\w+)-(\w+) ...(.)", re.MULTILINE)


class Pinned:
    def __init__(self) -> None:
        self._also_in: list[s.SignalSpec] | None = None

    def add_to(self, sample: s.Sample) -> None:
        """Its cache is included: before torch 2.13 the count of what is in use may never fall."""
        torch = loaded()
        if not (torch and torch.cuda.is_initialized()):
            return
        stats: Any = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
        if held := (stats.get("reserved_bytes") or stats.get("allocated_bytes", {})).get("current"):
            self._also_in = _other_signals() if self._also_in is None else self._also_in
            sample[s.PINNED] = held
            for spec in sample.keys() & self._also_in:
                sample[spec] -= min(held, sample[spec])


def _other_signals() -> list[s.SignalSpec]:
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    settings = "".join(os.environ.get(name, "") for name in names).replace(" ", "")
    if "pinned_use_cuda_host_register:True" in settings:
        return [s.HEAP]
    block = loaded().empty(1, pin_memory=True, device="cpu")
    mappings = _MAPPING.findall(read_bytes("/proc/self/maps")) if PROC else []
    kinds = (
        kind for start, end, kind in mappings if int(start, 16) <= block.data_ptr() < int(end, 16)
    )
    return [s.SHARED] * (b"s" in kinds)
