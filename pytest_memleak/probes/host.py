"""Read all host memory of a rank at once."""

from .. import signals as s
from ..compat.torch_private import loaded
from ..support import text
from ..support.unpatched import os
from . import heap, process
from .children import Children
from .collector import objects_but_tuples
from .objects import GUESSED_BLOCK_BYTES, Usage, python_objects
from .process import PROC, Process
from .ram_files import FOLDER, RamFiles

_UNCLAIMED_BYTES = 1_000_000


class HostProbe:
    def __init__(self) -> None:
        self.heap = heap.find_heap()
        self.children = Children()
        self._objects = python_objects()
        self._small = Usage(0, 0)
        self._sees_tensors = bool(self.heap and self.heap.sees_tensors)
        # Some live bytes are out of sight, so resident memory has to stand in.
        self.misses_live_bytes = not self._sees_tensors or self._objects.mimalloc
        self._process = Process(os.getpid())
        self.status = self._process.status()  # at the last reading
        self._files = RamFiles(self.children.family) if PROC else None

    def close(self) -> None:
        if self._files:
            self._files.close()

    @property
    def notes(self) -> list[str]:
        unclaimed = self._files.unclaimed() if self._files else 0
        mimalloc = self._objects.mimalloc
        notes = {
            "No allocator statistics see tensors here, so the signals used are resident memory "
            "and a count of the tensors that Python holds.": not self._sees_tensors,
            "Python's objects are in mimalloc, where those of any size count as small ones. Its "
            "statistics cover one thread only, so resident memory is judged too.": mimalloc,
            f"Small Python objects are counted at {GUESSED_BLOCK_BYTES} bytes each.": (
                self._objects.guessed
            ),
            "Before glibc 2.33, the heap is misread if it moves by 2 GiB between two samples.": (
                self.heap and self.heap.name == heap.OLD_GLIBC
            ),
            "Shared memory is not measured on this system.": not PROC,
            "Copy-on-write is not measured on this system.": not process.TELLS_PRIVATE,
            "Resident memory includes mapped files on this system, so reading a memory-mapped "
            "dataset can look like growth.": not process.TELLS_ANONYMOUS,
            f"{FOLDER} gained {text.size(unclaimed)} in files that were not shown to be this "
            "test's, so they are not counted.": unclaimed > _UNCLAIMED_BYTES,
        }
        return [note for note, holds in notes.items() if holds]

    def read(self, step: int) -> s.Sample:
        sample = self._read(step)
        status = self.status
        sample[s.RESIDENT], sample[s.ADDRESS] = status.resident, status.address
        if self.heap:
            usage = self.heap.read()
            sample[s.HEAP] = usage.used
            if self.heap.knows_reserved and not (self._objects.guessed or self._objects.mimalloc):
                sample[s.FREE_HEAP] = usage.reserved - usage.used
                sample[s.MAPPED] = status.address - usage.reserved - self._small.reserved
        return sample

    def _read(self, step: int) -> s.Sample:
        self._small = self._objects.read()
        status = self.status = self._process.status()
        descriptors = self._process.descriptors()
        sample: s.Sample = {s.OBJECTS: self._small.used}
        children = self.children.read(step)
        if self._files:
            segments = children.segments | self._process.shared_segments(status)
            sample[s.SHARED] = sum(segments.values())
            sample[s.RAM_FILES] = self._files.read(descriptors, {int(i) for i, _ in segments})
        if not self._sees_tensors:
            sample[s.TENSORS] = _young_tensor_bytes()
        if children.processes:
            sample[s.CHILDREN] = children.live
            sample[s.CHILDREN_RESIDENT] = children.resident
            sample[s.PROCESSES] = children.processes
        sample[s.DESCRIPTORS] = descriptors + children.descriptors
        sample[s.THREADS] = status.threads + children.threads
        return sample


def _young_tensor_bytes() -> int:
    """CPU tensors made since the collector was frozen, which is what makes this quick."""
    storages, plain = {}, loaded() and loaded().Tensor
    for candidate in objects_but_tuples():
        if type(candidate) is plain and candidate.is_cpu:
            try:
                storage = candidate.untyped_storage()
                if not storage.is_shared():
                    storages[storage.data_ptr()] = storage.nbytes()
            except RuntimeError:  # sparse, or inside a functorch transform
                continue
    return sum(storages.values())
