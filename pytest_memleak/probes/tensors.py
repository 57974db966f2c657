"""Counts the CPU tensors that Python holds, on systems where no allocator's statistics see them."""

from collections.abc import Iterator

from .. import signals as s
from ..compat.torch_private import loaded
from ..support.debug import suppressed
from .collector import objects_but_tuples
from .heap import Heap, sees_tensors
from .probe import Probe


class TensorsProbe(Probe):
    """Reads `tensors`, unless `heap` has them."""

    def __init__(self, heap: Heap | None) -> None:
        self._is_needed = not sees_tensors(heap)

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        if self._is_needed:
            sample[s.TENSORS] = _young_tensor_bytes()

    def notes(self) -> Iterator[str]:
        if self._is_needed:
            yield (
                "No allocator statistics see tensors here, so the signals used are resident memory "
                "and a count of the tensors that Python holds."
            )


def _young_tensor_bytes() -> int:
    """Sums the CPU tensors made since the collector was frozen, which is what makes this quick."""
    if not (torch := loaded()):
        return 0
    sizes, plain_tensor = {}, torch.Tensor
    for candidate in objects_but_tuples():
        if type(candidate) is plain_tensor and candidate.is_cpu:
            with suppressed(RuntimeError):  # it is sparse, or inside a functorch transform
                storage = candidate.untyped_storage()
                if not storage.is_shared():
                    sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())
