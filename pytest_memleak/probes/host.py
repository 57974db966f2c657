"""Read all host memory of a rank at once."""

from __future__ import annotations

import gc
import os

import torch

from . import heap
from .children import Children
from .process import PROC, Process


class HostProbe:
    def __init__(self) -> None:
        self.heap = heap.find_heap()
        self.blind = not (self.heap and self.heap.sees_tensors)
        self.children = Children()
        self._objects = heap.small_objects()
        self._process = Process(os.getpid())

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.blind:
            notes.append(
                "No allocator statistics see tensors here, so the signals used are resident "
                "memory and a count of the tensors that Python holds."
            )
        if not self._objects.exact:
            notes.append(
                f"Small Python objects are counted at {heap.GUESSED_BLOCK_BYTES} bytes each."
            )
        if not PROC:
            notes.append("Shared memory and copy-on-write are not measured on this system.")
        return notes

    def own_descriptors(self) -> int:
        return self._process.descriptors()

    def read(self, step: int) -> dict[str, float]:
        objects = self._objects.read()
        sample: dict[str, float] = {"objects": objects.used}
        usage = self.heap.read() if self.heap else None
        status = self._process.status()
        if usage:
            sample["heap"] = usage.used
        if usage and self.heap and self.heap.knows_reserved and self._objects.exact:
            sample["free_heap"] = usage.reserved - usage.used
            sample["mapped"] = status.address - usage.reserved - objects.reserved
        if self.blind:
            sample["tensors"] = _young_tensor_bytes()
        children = self.children.read(step)
        if PROC:
            segments = children.segments | self._process.shared_segments(status)
            sample["shared"] = sum(segments.values())
        if children.processes:
            sample["children"] = children.live
            sample["children_resident"] = children.resident
            sample["processes"] = children.processes
        sample["resident"] = status.resident
        sample["address"] = status.address
        sample["descriptors"] = self.own_descriptors() + children.descriptors
        sample["threads"] = status.threads + children.threads
        return sample


def _young_tensor_bytes() -> int:
    """CPU tensors made since the collector was frozen, which is what makes this quick."""
    storages = {}
    for candidate in gc.get_objects():
        if type(candidate) is torch.Tensor and candidate.is_cpu:
            try:
                storage = candidate.untyped_storage()
                if not storage.is_shared():
                    storages[storage.data_ptr()] = storage.nbytes()
            except RuntimeError:  # sparse, or inside a functorch transform
                continue
    return sum(storages.values())
