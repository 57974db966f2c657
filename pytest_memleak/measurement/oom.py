"""Say why a step ran out of memory. Many such errors are no leak at all."""

import re
from collections.abc import Collection

from ..compat.torch_private import is_torch
from ..probes.cuda import CudaProbe
from ..result import RankResult
from ..settings import MB
from ..signals import LIVE, RESIDENT
from ..support import text
from ..verdict import messages
from ..verdict.decide import FEWEST_SAMPLES, Shapes

_HOST_TEXTS = ("can't allocate memory", "not enough memory", "Cannot allocate memory", "bad_alloc")
_CUDA_TEXTS = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB|TiB)"
_REQUEST = (f"to allocate {_SIZE}", f"Requested +: {_SIZE}")
_ALLOCATED = (f"{_SIZE} is allocated by PyTorch", f"Currently allocated +: {_SIZE}")
_ALLOWED = (f"{_SIZE} allowed",)
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def side(error: BaseException) -> str | None:
    """Which memory ran out: "cuda", "host", or None if this is another error."""
    said = str(error) if isinstance(error, RuntimeError | OSError) else ""
    if isinstance(error, MemoryError) or any(part in said for part in _HOST_TEXTS):
        return "host"
    if is_torch(type(error), "cuda.OutOfMemoryError") or any(part in said for part in _CUDA_TEXTS):
        return "cuda"
    return None


def explain(
    error: BaseException,
    shapes: Shapes,
    result: RankResult,
    cuda: CudaProbe,
    peers: Collection[int],
    world_size: int,
) -> tuple[bool, str]:
    """Whether growth was the cause, and the message. `peers` are the pids of the local ranks."""
    request = _size_in(error, _REQUEST)
    asked = f"A request for {text.size(request)}" if request else "A request"
    on_cuda = side(error) == "cuda"
    cuda.read()  # a device first used in the step that failed
    named = re.search(r"(?:GPU|device) (\d+)", str(error))
    devices = cuda.devices if on_cuda else {}
    device = devices.get(int(named[1]) if named else -1) or next(iter(devices.values()), None)
    place = (
        f"CUDA memory ({device.name})" if device else "CUDA memory" if on_cuda else "host memory"
    )
    head = f"Rank {result.rank} ran out of {place} in step {result.steps + 1:,}"

    # Not what is allocated now: the step's temporaries were freed as the error unwound it.
    peak, reserved = cuda.holdings(device) if device else (0, 0)
    allocated = _size_in(error, _ALLOCATED) or peak
    specs = [LIVE.on(device.index)] if device else [] if on_cuda else [LIVE, RESIDENT]
    for spec in (spec for spec in specs if spec in shapes and result.steps >= FEWEST_SAMPLES):
        shape = shapes[spec]
        grown = shape.y[-1] - shape.y[1]
        # Growth is the cause only if the request would have fitted without it.
        over = shape.drift.low > shapes.budget(spec) or grown > shape.y[-1] / 2
        if shape.steady and over and grown >= max(request or 0, MB) / 2:
            return True, _lines(
                f"{head}, because of growth.",
                f"It grows {text.rate(shape.drift.rate)}, {text.size(grown)} so far. "
                f"{asked} failed.",
                "Look for what each step keeps: a list of outputs, or a loss with its graph.",
            )

    if device:
        free = cuda.free_bytes(device)
        own, processes = cuda.processes(device)
        # Without NVML, this process's own context is taken to hold up to a gigabyte.
        others = device.total - free - (own or reserved + 10**9)
        # If the request fits in what is free, a limit on this process stopped it, not a neighbour.
        if others > device.total / 10 and free < (request or free + 1) <= free + others:
            ranks = sum(held for pid, held in processes.items() if pid in peers)
            return False, _lines(
                f"{head}, because of a neighbour.",
                f"Other processes hold {text.size(others)} of its {text.size(device.total)}"
                + (f", other ranks of this test {text.size(ranks)} of that" if ranks else "")
                + f"; this one holds {text.size(own or reserved)}. {asked} failed.",
                "Give each rank a GPU of its own, or choose a free one with CUDA_VISIBLE_DEVICES.",
            )
        if reserved - allocated >= max(request or 0, reserved / 5, 1):
            return False, _lines(
                f"{head}, because of fragmentation.",
                f"{asked} failed while {text.size(reserved - allocated)} of the "
                f"{text.size(reserved)} that torch has reserved was unallocated.",
                "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad to a few shapes.",
            )

    held = f"{text.size(allocated)} was allocated, of {text.size(device.total)}" if device else ""
    if device and (allowed := _size_in(error, _ALLOWED) or cuda.limit(device)) < device.total:
        held += f", of which set_per_process_memory_fraction allows {text.size(allowed)}"
    if not on_cuda:
        room = shapes.recording.totals.host_room
        held = f"{text.size(room.free)} was free, of {text.size(room.limit)}"
    flat = (
        "Memory was not growing"
        if result.steps >= FEWEST_SAMPLES
        else "It happened in the first steps"
    )
    return False, _lines(
        f"{head}, because it doesn't fit. This is no leak.",
        f"{flat}. {asked} failed" + (f" while {held}." if held else "."),
        messages.breakdown(result) if result.breakdown_mb else "",
        messages.remedy(result),
        "DDP copies the model to each GPU and doesn't pool their memory." * (world_size > 1),
    )


def _size_in(error: BaseException, patterns: tuple[str, ...]) -> float | None:
    found = next(filter(None, (re.search(pattern, str(error)) for pattern in patterns)), None)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _lines(*lines: str) -> str:
    return "\n  ".join(filter(None, lines))
