"""Reads the few figures that the phases of a job are measured by. It is quicker than a sample."""

from ..compat import torch_private
from ..compat.torch_private import loaded
from ..phase_log import Levels
from ..support.unpatched import os
from . import heap, process
from .children import may_have_children
from .workers import SharedPage


class LevelReader:
    """Reads this process's live bytes on the host and on its GPUs, and the peaks of both."""

    def __init__(self) -> None:
        self.busiest_gpu = 0  # the one with the most allocated
        # The kernel's and torch's records, and what they have risen to since `take_peaks`.
        self._records = self._peaks = (0, 0)
        self._process = process.Process(os.getpid())

    def read(self) -> Levels:
        status = self._process.status()
        host = status.resident
        if heap.sees_tensors(heap.find_heap()):
            host = heap.live_bytes() + sum(self._process.shared_segments(status).values())
        allocated, cuda_record = self._read_cuda()
        now, records = (status.resident_with_files, allocated), (status.peak, cuda_record)
        host_peak, cuda_peak = (
            max(peak, value, record if 0 < earlier < record else 0)
            for peak, value, record, earlier in zip(
                self._peaks, now, records, self._records, strict=True
            )
        )
        self._records, self._peaks = records, (host_peak, cuda_peak)
        return Levels(host, allocated, status.resident, _read_workers())

    def take_peaks(self) -> tuple[int, int]:
        """Returns the highest host and CUDA memory that the readings since the last call show.

        A peak between two readings shows only if it has set a record.
        """
        peaks, self._peaks = self._peaks, (0, 0)
        return peaks

    def _read_cuda(self) -> tuple[int, int]:
        torch = loaded()
        if not (torch and torch.cuda.is_initialized() and torch_private.cuda_counts_bytes()):
            return 0, 0
        figures = {
            index: torch.cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]
            for index in filter(torch_private.cuda_has_context, range(torch.cuda.device_count()))
        }
        self.busiest_gpu = max(figures, key=lambda index: figures[index]["current"], default=0)
        allocated = sum(one["current"] for one in figures.values())
        return allocated, max((one["peak"] for one in figures.values()), default=0)


def _read_workers() -> int:
    """Returns what the running workers had gained when they last answered."""
    if not ((page := SharedPage.current) and may_have_children()):
        return 0
    gains = page.glance()
    return sum(gains[pid] for pid in gains.keys() & process.pids()) if gains else 0
