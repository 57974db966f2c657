"""Count this process's collectives, and keep torch's record of them from looking like a leak."""

import datetime
import functools
from typing import Any

from .. import torch_private
from ..unpatched import os

_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_DEFAULT = 2000


def started() -> int:
    return sum(map(torch_private.collectives_started, torch_private.process_groups()))


def fill_flight_recorder() -> None:
    """Fill torch's ring of recent collectives, so that it does not grow while we measure.

    Ranks that we start have it turned off. Elsewhere it is too late for that.
    """
    if torch_private.process_groups():
        _fill_once()


@functools.cache
def _fill_once() -> None:
    torch = torch_private.loaded()
    size = next((os.environ[n] for n in _RECORDER_SIZES if n in os.environ), _RECORDER_DEFAULT)
    if int(size) and torch.distributed.is_gloo_available():
        gloo = gloo_group(torch.distributed.HashStore(), 0, 1, 60)
        alone, _recorder = torch_private.with_flight_recorder(gloo)
        for _ in range(int(size)):
            alone.allreduce([torch.zeros(1, device="cpu")]).wait()


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """A group that torch's registry never hears of, so the user's code cannot disturb it."""
    make = torch_private.loaded().distributed.ProcessGroupGloo
    return make(store, rank, size, datetime.timedelta(seconds=seconds))
