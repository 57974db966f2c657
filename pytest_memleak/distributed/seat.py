"""A watched process's place in its job, as its launcher or its process group tells it."""

import re
from typing import NamedTuple

from ..compat.torch_private import loaded, process_groups
from ..support.unpatched import os

_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


class Seat(NamedTuple):
    rank: int | None = None  # in a distributed job
    world_size: int = 1
    local_size: int | None = None  # the ranks that the command itself starts on this machine


def seat() -> Seat:
    local = _number("LOCAL_WORLD_SIZE") or None
    # Ranks that meet on loopback, or in a file, are all on this machine.
    address = os.environ.get("MASTER_ADDR", "::1")
    all_here = address.startswith(("127.", "localhost", "::1")) and "SLURM_PROCID" not in os.environ
    if process_groups() and loaded().distributed.is_initialized():
        world = loaded().distributed.get_world_size()
        return Seat(loaded().distributed.get_rank(), world, local or (world if all_here else None))
    for rank, size in (map(_number, names) for names in _RANK_VARIABLES):
        if rank is not None and size is not None:
            return Seat(rank, size, local or (size if all_here else None))
    return Seat()


def ranks_on_this_machine(place: Seat) -> int:
    """Returns how many ranks share its memory, whichever launcher has started them."""
    if place.local_size:
        return place.local_size
    # Slurm writes "4(x2),3" for two nodes of four tasks and one of three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number("SLURM_NODEID") or 0
    for tasks, nodes in runs:
        if (node := node - int(nodes or 1)) < 0:
            return max(int(tasks), _number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)
    return _number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1


def attempt() -> tuple[str, int]:
    """Returns a name for the torchrun that started this process, and its restarts so far."""
    if (restarts := _number("TORCHELASTIC_RESTART_COUNT")) is None:
        return "", 0
    # The id is "none" unless the user gives one, but each launch has a log folder of its own.
    logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
    return f"{os.environ.get('TORCHELASTIC_RUN_ID')} {logs}", restarts


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else None
