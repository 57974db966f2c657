"""Recognises an out-of-memory error, and reads who held the memory when it was raised."""

import re
import traceback

from ..compat.torch_private import is_torch
from ..phase_log import SourceLine
from ..probes.cuda import CudaProbe
from ..recording import FullGpu, OutOfMemory
from ..support.unpatched import os
from ..tracing import ownership, source
from .inputs import Context

# torch raises a plain RuntimeError for most of these, so only its text tells.
_HOST_TEXTS = ("can't allocate memory", "not enough memory", "Cannot allocate memory", "bad_alloc")
_CUDA_TEXTS = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB|TiB)"
_REQUEST = (f"to allocate {_SIZE}", f"Requested +: {_SIZE}")
_ALLOCATED = (f"{_SIZE} is allocated by PyTorch", f"Currently allocated +: {_SIZE}")
_ALLOWED = (f"{_SIZE} allowed",)
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def is_one(error: BaseException) -> bool:
    return _is_of_the_host(error) or _is_of_cuda(error)


def read(error: BaseException, step: int, cuda: CudaProbe, context: Context) -> OutOfMemory | None:
    """Returns the facts of an out-of-memory error, or None for any other error."""
    if not is_one(error):
        return None
    request, line = _size_in(error, _REQUEST), _users_line(error, context)
    if _is_of_the_host(error):
        return OutOfMemory(step, False, request, line=line)
    return OutOfMemory(step, True, request, _full_gpu(error, cuda, context), line)


def _users_line(error: BaseException, context: Context) -> SourceLine | None:
    stack = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in stack]
    users = [place for place in places if ownership.is_user_file(place[0])]
    return source.shown_line(users[-1], context.root) if users else None


def _is_of_the_host(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _HOST_TEXTS)


def _is_of_cuda(error: BaseException) -> bool:
    return is_torch(type(error), "cuda.OutOfMemoryError") or _says(error, _CUDA_TEXTS)


def _says(error: BaseException, texts: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError | OSError) and any(text in str(error) for text in texts)


def _full_gpu(error: BaseException, cuda: CudaProbe, context: Context) -> FullGpu | None:
    cuda.read()  # This finds a device that was first used in the step that failed.
    if not cuda.devices:
        return None
    named = re.search(r"(?:GPU|device) (\d+)", str(error))
    device = (named and cuda.devices.get(int(named[1]))) or next(iter(cuda.devices.values()))
    # The peak stands in for what was allocated, since the error has freed the step's temporaries.
    peak, reserved = cuda.holdings(device)
    own, held_by_pid = cuda.processes(device)
    others = held_by_pid.keys() - {os.getpid()}
    ranks = (pid for pid in others if pid in context.link.pids or context.is_rank(pid))
    return FullGpu(
        number=device.index,
        name=device.name,
        total=device.total,
        free=cuda.free_bytes(device),
        allowed=_size_in(error, _ALLOWED) or cuda.limit(device),
        allocated=_size_in(error, _ALLOCATED) or peak,
        reserved=reserved,
        own=own,
        of_other_ranks=sum(held_by_pid[pid] for pid in ranks),
    )


def _size_in(error: BaseException, patterns: tuple[str, ...]) -> float | None:
    for pattern in patterns:
        if found := re.search(pattern, str(error)):
            return float(found[1]) * _UNITS[found[2]]
    return None
