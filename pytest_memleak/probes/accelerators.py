"""Reads devices other than CUDA's, such as XPU and MPS. A build of torch has one kind at most."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from ..compat import torch_private
from ..support.debug import suppressed
from .collector import objects_but_tuples

# Modules that add devices which are not of torch's own accelerator.
_BACKENDS = {"torch_xla", torch_private.LAZY_BACKEND, "torch_directml"}
# A backend or a torch that lacks a function raises one of these, or NotImplementedError.
_LACKING = (AttributeError, RuntimeError)


def in_use(torch: Any) -> Iterator[tuple[str, int, bool]]:
    """Yields the family and index of each device in use, and whether torch counts its bytes."""
    family = _family(torch)
    if not family or not _has_started(module := getattr(torch, family)):
        return
    for index in range(module.device_count()):
        counted = stats(torch, index)
        if not counted and index == 0:  # without counters, only the first is taken to be in use
            yield family, index, False
        elif counted.get("allocated_bytes", {}).get("all", {}).get("peak"):
            yield family, index, True


def _has_started(module: Any) -> bool:
    if hasattr(module, "is_initialized"):
        return bool(module.is_initialized())
    if hasattr(module, "current_allocated_memory"):  # MPS
        return bool(module.current_allocated_memory())
    return True


def stats(torch: Any, index: int) -> dict[str, Any]:
    """Returns the allocator's statistics, nested as CUDA's are."""
    nested: dict[str, Any] = {}
    with suppressed(*_LACKING):
        for key, value in torch.accelerator.memory_stats(index).items():
            name, _, which = key.partition(".all.")
            nested.setdefault(name, {"all": {}})["all"][which] = value
    return nested


def total(torch: Any, index: int) -> int | None:
    with suppressed(*_LACKING):
        return int(torch.accelerator.get_memory_info(index)[1])
    return None


@functools.cache
def _family(torch: Any) -> str | None:
    """Returns the kind of accelerator that this build of torch has, unless that is CUDA."""
    if torch.version.cuda or torch.version.hip:
        return None
    with suppressed(*_LACKING):  # torch.accelerator is from 2.6
        if torch.accelerator.is_available():
            return str(torch.accelerator.current_accelerator().type)
    return next((name for name in ("xpu", "mps") if getattr(torch, name).is_available()), None)


def unknown_devices(torch: Any) -> set[tuple[str, int]]:
    """Returns the devices of young tensors that are not of torch's own accelerator, such as XLA's.

    Looking takes a while, so it is done only if a backend that has such devices is loaded.
    """
    if not (_BACKENDS & sys.modules.keys() or torch_private.has_a_private_backend()):
        return set()
    with torch_private.without_overrides():
        tensors = (o for o in objects_but_tuples() if issubclass(type(o), torch.Tensor))
        devices = {tensor.device for tensor in tensors}
    known = ("cpu", "cuda", "meta", _family(torch))
    return {(device.type, device.index or 0) for device in devices if device.type not in known}
