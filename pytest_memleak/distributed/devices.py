"""Chooses each rank's device and the group's backend. Importing this does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..compat import torch_private
from ..settings import Settings
from ..support import text
from ..support.errors import MemleakError

if TYPE_CHECKING:
    import torch


def check_cuda(settings: Settings) -> None:
    """Raises MemleakError if a keyword needs CUDA, or a GPU, that this machine lacks."""
    keyword = _keyword_that_needs_cuda(settings)
    if not keyword:
        return
    torch = torch_private.require(keyword)
    if not torch.cuda.is_available():
        is_gpu_build = torch.version.cuda or torch.version.hip
        cause = "no GPU or driver was found" if is_gpu_build else "torch is a CPU build"
        raise MemleakError(f"{keyword} needs CUDA, but {cause}, so nothing could be measured")
    for name in settings.devices:
        kind, _, index = name.partition(":")
        if kind == "cuda" and index and int(index) >= torch.cuda.device_count():
            raise MemleakError(f"device names {name}, but {_visible(torch.cuda.device_count())}")


def choose_device(settings: Settings, rank: int, local_rank: int, local_size: int) -> torch.device:
    """Returns the device of one rank. With "auto" that is a GPU if each local rank can have one."""
    check_cuda(settings)
    torch_private.require("memleak.device")
    import torch

    name = settings.device if isinstance(settings.device, str) else settings.device[rank]
    if name not in ("auto", "cuda"):
        return torch.device(name)
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible >= local_size:
        if not settings.ranks and torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cuda", local_rank)
    if _keyword_that_needs_cuda(settings):
        raise MemleakError(
            f"{local_size} ranks need a GPU each, but {_visible(visible)}; to share one, "
            f"list it for each rank: device={['cuda:0'] * 2}"
        )
    return torch.device("cpu")


def choose_backend(settings: Settings, device: torch.device) -> str:
    """Returns the backend that was asked for, or else nccl if each rank has a GPU of its own."""
    if settings.backend:
        return settings.backend
    numbered = {name for name in settings.devices if ":" in name}
    ranks_share_a_gpu = 0 < len(numbered) < (settings.ranks or 1)  # NCCL refuses that.
    return "nccl" if device.type == "cuda" and not ranks_share_a_gpu else "gloo"


def _keyword_that_needs_cuda(settings: Settings) -> str | None:
    for name in settings.devices:
        if name.startswith("cuda"):
            return f"device={name!r}"
    if settings.cuda_limit:
        return settings.cuda_limit
    return "backend='nccl'" if settings.backend == "nccl" else None


def _visible(count: int) -> str:
    return f"only {text.plural(count, 'GPU')} {'is' if count == 1 else 'are'} visible"
