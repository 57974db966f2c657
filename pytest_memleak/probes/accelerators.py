"""Devices other than CUDA's, such as XPU and MPS. A build of torch has one kind at most."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

_LACKING = (AttributeError, RuntimeError)  # NotImplementedError is one


def in_use(torch: Any) -> Iterator[tuple[str, int, bool]]:
    """The family and index of each, and whether torch counts its bytes."""
    if family := _family(torch):
        module = getattr(torch, family)
        started = getattr(module, "is_initialized", None) or getattr(
            module, "current_allocated_memory", lambda: True
        )
        for index in range(module.device_count() if started() else 0):
            if not (counted := stats(torch, index)) and not index:
                yield family, index, False
            elif counted.get("allocated_bytes", {}).get("all", {}).get("peak"):
                yield family, index, True


def stats(torch: Any, index: int) -> dict[str, Any]:
    """Nested, as CUDA's are."""
    nested: dict[str, Any] = {}
    with contextlib.suppress(*_LACKING):
        for key, value in torch.accelerator.memory_stats(index).items():
            name, _, which = key.partition(".all.")
            nested.setdefault(name, {"all": {}})["all"][which] = value
    return nested


def total(torch: Any, index: int) -> int | None:
    with contextlib.suppress(*_LACKING):
        return int(torch.accelerator.get_memory_info(index)[1])
    return None


@functools.cache
def _family(torch: Any) -> str | None:
    if torch.version.cuda or torch.version.hip:
        return None
    with contextlib.suppress(*_LACKING):  # torch.accelerator is from 2.6
        if torch.accelerator.is_available():
            return str(torch.accelerator.current_accelerator().type)
    return next((name for name in ("xpu", "mps") if getattr(torch, name).is_available()), None)
