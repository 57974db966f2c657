"""Recognises an out-of-memory error, and reads who held the memory when it was raised."""

import re
import traceback
from collections.abc import Iterable
from dataclasses import replace

from ..compat.torch_private import is_torch
from ..probes.cuda import CudaProbe
from ..probes.model_state import ModelState
from ..recording import FullGpu, OutOfMemory
from ..support.unpatched import os
from ..tracing import ownership, source
from . import live_blocks, nearby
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


def read(
    error: BaseException, step: int, cuda: CudaProbe, context: Context, model: ModelState
) -> OutOfMemory | None:
    """Returns the facts of an out-of-memory error, or None for any other error."""
    if not is_one(error):
        return None
    stack = list(traceback.walk_tb(error.__traceback__))
    users = [
        (frame, line) for frame, line in stack if ownership.is_user_file(frame.f_code.co_filename)
    ]
    if model.is_empty:  # It has failed while the model was built, or before its first call ended.
        nearby.note_models(model, (), (frame for frame, _ in users))
    place = users and (users[-1][0].f_code.co_filename, users[-1][1])
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    failure = OutOfMemory(
        step,
        on_cuda=not _is_of_the_host(error),
        request=_size_in(error, _REQUEST),
        line=source.shown_line(place, context.root) if place else None,
        is_in_the_optimizer=_is_in_an_optimizer(modules),
        model=model.sizes(),
    )
    if not (gpu := _full_gpu(error, cuda, context) if failure.on_cuda else None):
        return failure
    return replace(failure, gpu=gpu, holders=live_blocks.by_origin(gpu.number, context.root))


def _is_in_an_optimizer(modules: Iterable[str]) -> bool:
    """An optimizer may run the forward pass too, through a closure, so the last module counts."""
    of_torch = [
        name for name in modules if name.startswith(("torch.optim", "torch.nn", "torch.autograd"))
    ]
    return bool(of_torch) and of_torch[-1].startswith("torch.optim")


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
