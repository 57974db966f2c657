"""Finds the lines that take GPU memory, from torch's allocator or past it from the driver."""

import collections
import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ... import signals as s
from ...compat import torch_private
from ...probes import block_stacks
from ...support import debug
from ...tracing.ownership import Place, is_user_file
from ..causes import Cause
from ..diagnosis import MIN_SHARE, SHORT_GAP, Diagnosis, FurtherSteps, matches
from .counters import rates_by_line

_MIN_DRIVER_BYTES = 16 * 2**20  # to be traced, as the driver's count moves 2 MiB at a time
_MAX_EVENTS = 50_000  # Each costs a few KB of host memory.


@dataclass(frozen=True, kw_only=True)
class CudaAllocation(Cause):
    """A line whose blocks in torch's allocator stay in use, though no owner of them was found."""

    kind = "cuda-allocation"

    def description(self) -> str:
        return f"CUDA blocks allocated here stay in use, {self.per_step}"

    def advice(self) -> str:
        return "Follow the tensors that this line makes to where they are kept."


@dataclass(frozen=True, kw_only=True)
class DriverAllocation(Cause):
    """A line at which the driver hands out memory that torch's allocator does not get."""

    kind = "cuda-outside"

    def description(self) -> str:
        return (
            f"This line takes {self.per_step} from the driver, past torch's allocator, and none is "
            "freed"
        )

    def advice(self) -> str:
        return "Free it in the extension that is called here, or make it once outside the step."


def find_in_the_driver(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the line after which the driver has less free memory, and torch's allocator no more."""
    leak, budget, cuda = diagnosis.leak, diagnosis.budget, torch_private.loaded().cuda
    expected = leak.rate_of(s.OUTSIDE.on(leak.signal.device))

    def read(*_: object) -> float:
        return float(-cuda.mem_get_info(leak.device)[0] - cuda.memory_reserved(leak.device))

    steps = budget.fitting(max(int(_MIN_DRIVER_BYTES / expected), SHORT_GAP), 2)
    rates = yield from rates_by_line(budget, steps, read)
    for place, rate in rates.items():
        if matches(rate, expected):
            diagnosis.add(DriverAllocation(place=place, rate=expected))


@contextlib.contextmanager
def allocations_recorded(diagnosis: Diagnosis) -> Iterator[None]:
    """Records torch's CUDA allocator during all searches, and saves that for torch's viewer.

    If no search explains the leak, the recording names the lines whose blocks are still in use.
    """
    if not diagnosis.leak.device.startswith("cuda") or diagnosis.leak.within_epoch:
        yield
        return
    block_stacks.stop()
    try:
        if not (job_records := torch_private.cuda_history_is_on()):
            torch_private.record_cuda_history(stacks="python", max_entries=_MAX_EVENTS)
    except RuntimeError as error:  # cudaMallocAsync keeps no history.
        debug.log_suppressed(error)
        diagnosis.remarks.append(f"No CUDA snapshot was saved: {str(error).splitlines()[0]}")
        yield
        return
    try:
        yield
    finally:
        snapshot = torch_private.cuda_snapshot()
        if not job_records:
            torch_private.record_cuda_history(enabled=None)
            if not diagnosis.explained and diagnosis.budget.steps_taken:
                _add_lines_of_live_blocks(diagnosis, snapshot)
        if file := diagnosis.artifact:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(snapshot))
            diagnosis.remarks.append(f"Open {file} at https://pytorch.org/memory_viz")


def _add_lines_of_live_blocks(diagnosis: Diagnosis, snapshot: dict[str, Any]) -> None:
    """Adds the lines that keep allocating. Only blocks from during the recording have frames."""
    leak, steps = diagnosis.leak, diagnosis.budget.steps_taken
    sizes: dict[Place, list[int]] = collections.defaultdict(list)
    for segment in snapshot["segments"]:
        for block in segment["blocks"]:
            frame = next((f for f in block.get("frames", ()) if is_user_file(f["filename"])), None)
            if frame and block["state"] == "active_allocated":
                sizes[frame["filename"], frame["line"]].append(block["size"])
    min_blocks = steps / (leak.cycle or 1) / 2  # one in every second cycle
    for place, blocks in sorted(sizes.items(), key=lambda line: -sum(line[1])):
        rate = sum(blocks) / steps
        if len(blocks) >= min_blocks and rate >= MIN_SHARE * leak.rate:
            diagnosis.add(CudaAllocation(place=place, rate=rate))
