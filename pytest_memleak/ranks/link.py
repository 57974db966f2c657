"""What a measurement needs from the other ranks. This base class is a rank that has none."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..unpatched import os

_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_DEFAULT = 2000


class Ballot(NamedTuple):
    """One rank's vote. Each flag is carried if any rank raises it."""

    more: bool = False
    capped: bool = False
    late: bool = False
    hurry: bool = False
    left: bool = False


class PeerLeft(Exception):
    """Another rank will take no more steps."""


class Link:
    rank = 0
    world_size = 1
    local_rank = 0
    local_size = 1
    batches = ""  # a digest of the first batches that this rank read from a loader
    pids: tuple[int, ...] = ()  # of the ranks on this machine
    ticket: int | None = None  # this rank's place in the order of faults
    stranded: str | None = None  # why this rank's collectives were cut
    _recorder_full = False

    def vote(self, ballot: Ballot) -> Ballot:
        return ballot

    def exchange(self, name: str, payload: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Every rank gives a JSON value, and gets back what rank 0 makes of them all."""
        return reduce([payload])

    def fault(self) -> None:
        """Say that this rank has raised or skipped."""

    def collectives(self) -> int:
        """How many collectives this process has started, on any of torch's groups."""
        if not (dist.is_available() and dist.is_initialized()):
            return 0
        return sum(sequence_number(group) for group in list(dist.distributed_c10d._world.pg_map))

    def fill_flight_recorder(self) -> None:
        """Fill torch's ring of recent collectives, so that it does not grow while we measure.

        Ranks that we start have it turned off. Elsewhere it is too late for that.
        """
        if Link._recorder_full or not (dist.is_available() and dist.is_initialized()):
            return
        Link._recorder_full = True
        size = next((os.environ[n] for n in _RECORDER_SIZES if n in os.environ), _RECORDER_DEFAULT)
        if int(size) and dist.is_gloo_available():
            alone = gloo_group(dist.HashStore(), 0, 1, 60)
            hook = None
            group: Any = dist.ProcessGroup
            recorder: Any = getattr(dist.distributed_c10d, "FlightRecorderHook", None)
            if hasattr(recorder, "attach"):  # torchcomms has a class of that name without it
                # In newer torch gloo records nothing itself: a hook on the whole group does.
                backend, alone = alone, group(dist.HashStore(), 0, 1)
                alone._register_backend(torch.device("cpu"), alone.BackendType.GLOO, backend)
                alone._set_default_backend(alone.BackendType.GLOO)
                alone._set_group_name("memleak")
                hook = recorder.attach(alone, [0])
            for _ in range(int(size)):
                alone.allreduce([torch.zeros(1, device="cpu")]).wait()
            del hook


def sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # a backend that keeps none
        return 0


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """A group that torch's registry never hears of, so the user's code cannot disturb it."""
    return dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=seconds))
