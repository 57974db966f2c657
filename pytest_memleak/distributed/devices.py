"""Choose each rank's device and the group's backend."""

import torch

from ..settings import Settings
from ..support import text
from ..support.errors import MemleakError


def check_cuda(settings: Settings) -> None:
    """Refuse settings that need CUDA where there is none."""
    wanted = next((d for d in settings.devices if d.startswith("cuda")), None)
    needs = (
        (wanted and f"device={wanted!r}")
        or settings.cuda_limit
        or (settings.backend == "nccl" and "backend='nccl'")
    )
    if needs and not torch.cuda.is_available():
        for_gpus = torch.version.cuda or torch.version.hip
        cause = "no GPU or driver was found" if for_gpus else "torch is a CPU build"
        raise MemleakError(f"{needs} needs CUDA, but {cause}, so nothing could be measured")
    visible = torch.cuda.device_count() if wanted else 0
    for name in settings.devices:
        if name.startswith("cuda:") and int(name[5:]) >= visible:
            raise MemleakError(f"device names {name}, but {_visible(visible)}")


def choose_device(settings: Settings, rank: int, local_rank: int, local_size: int) -> torch.device:
    check_cuda(settings)
    name = settings.device if isinstance(settings.device, str) else settings.device[rank]
    if name not in ("auto", "cuda"):
        return torch.device(name)
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible >= local_size:
        if not settings.ranks and torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cuda", local_rank)
    if name == "cuda" or settings.cuda_limit or settings.backend == "nccl":
        raise MemleakError(
            f"{local_size} ranks need a GPU each, but {_visible(visible)}; to share one, "
            f"list it for each rank: device={['cuda:0'] * 2}"
        )
    return torch.device("cpu")


def choose_backend(settings: Settings, device: torch.device) -> str:
    named = [name for name in settings.devices if ":" in name]
    shared = bool(named) and len(set(named)) < (settings.ranks or 1)  # which NCCL refuses
    return settings.backend or ("nccl" if device.type == "cuda" and not shared else "gloo")


def _visible(count: int) -> str:
    return f"only {text.plural(count, 'GPU')} {'is' if count == 1 else 'are'} visible"
