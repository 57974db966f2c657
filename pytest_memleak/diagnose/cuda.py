"""Record torch's CUDA allocator during a diagnosis, for PyTorch's memory viewer."""

import collections
import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

from ..compat import torch_private
from ..tracing.ownership import Place, is_user_file
from . import native
from .diagnosis import LEAST_SHARE, Diagnosis, Search

_GRAIN = 2 * 2**20
_EVENTS = 50_000  # each costs a few KB of host memory


@contextlib.contextmanager
def recorded(case: Diagnosis) -> Iterator[None]:
    if not case.leak.device.startswith("cuda") or case.leak.within_epoch:
        yield
        return
    try:
        if not (users_own := torch_private.cuda_history_is_on()):
            torch_private.record_cuda_history(stacks="python", max_entries=_EVENTS)
    except RuntimeError as error:  # cudaMallocAsync keeps no history
        case.remark("no-snapshot", error=str(error).splitlines()[0])
        yield
        return
    steps_before = case.steps_taken
    try:
        yield
    finally:
        snapshot = torch_private.cuda_snapshot()
        if not users_own:
            torch_private.record_cuda_history(enabled=None)
        if not case.explained and not users_own and (steps := case.steps_taken - steps_before):
            _blame_blocks(case, snapshot, steps)
        if case.artifact:
            case.artifact.parent.mkdir(parents=True, exist_ok=True)
            case.artifact.write_bytes(pickle.dumps(snapshot))
            case.remark("snapshot", file=case.artifact)


def outside(case: Diagnosis, rate: float) -> Search:
    """The line at which the driver hands out memory that torch's allocator does not get."""
    cuda, device = torch_private.loaded().cuda, case.leak.device

    def read(*_: object) -> list[float]:
        return [-cuda.mem_get_info(device)[0] - cuda.memory_reserved(device)]

    moved = yield from native.by_line(case, case.fitting(max(int(8 * _GRAIN / rate), 16), 2), read)
    for place, (taken,) in moved.items():
        if 0.7 * rate < taken < 1.3 * rate:
            case.found("cuda-outside", place, rate)


def _blame_blocks(case: Diagnosis, snapshot: dict[str, Any], steps: int) -> None:
    """Only blocks allocated since the recording began have frames."""
    sizes: dict[Place, list[int]] = collections.defaultdict(list)
    for segment in snapshot["segments"]:
        for block in segment["blocks"]:
            frame = next((f for f in block.get("frames", ()) if is_user_file(f["filename"])), None)
            if frame and block["state"] == "active_allocated":
                sizes[frame["filename"], frame["line"]].append(block["size"])
    for place, blocks in sorted(sizes.items(), key=lambda pair: -sum(pair[1])):
        rate = sum(blocks) / steps
        if (
            len(blocks) >= steps / (2 * (case.leak.cycle or 1))
            and rate >= LEAST_SHARE * case.leak.rate
        ):
            case.found("cuda-allocation", place, rate)
