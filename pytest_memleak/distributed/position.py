"""Reads a process's position in its job from its process group, or its launcher's variables."""

import re
from typing import NamedTuple

from ..compat.torch_private import loaded, process_groups
from ..support.unpatched import os

_RANK_AND_SIZE = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
_LOOPBACK = ("127.", "localhost", "::1")


class Position(NamedTuple):
    """A process's place among the ranks of its job."""

    rank: int | None = None  # None outside a distributed job
    world_size: int = 1
    local_size: int | None = None  # the ranks that one command starts on this machine, if known
    local_rank: int = 0


def of_a_watched_process() -> Position:
    if process_groups() and (distributed := loaded().distributed).is_initialized():
        return _position(distributed.get_rank(), distributed.get_world_size())
    for rank, size in (map(_number, names) for names in _RANK_AND_SIZE):
        if rank is not None and size is not None:
            return _position(rank, size)
    return Position()


def ranks_on_this_machine(position: Position) -> int:
    """Returns how many ranks share its memory, whichever launcher has started them."""
    return position.local_size or max(_slurm_tasks(), _number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)


def torchrun_attempt() -> tuple[str, int]:
    """Returns a name for the torchrun that started this process, and its restarts so far."""
    if (restarts := _number("TORCHELASTIC_RESTART_COUNT")) is None:
        return "", 0
    # The id is "none" unless the user gives one, but each launch has a log folder of its own.
    logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
    return f"{os.environ.get('TORCHELASTIC_RUN_ID')} {logs}", restarts


def _position(rank: int, world_size: int) -> Position:
    # Ranks that meet on loopback, or in a file, are all on this machine.
    meet_here = os.environ.get("MASTER_ADDR", "::1").startswith(_LOOPBACK)
    are_all_here = meet_here and "SLURM_PROCID" not in os.environ
    local_size = _number("LOCAL_WORLD_SIZE") or (world_size if are_all_here else None)
    return Position(rank, world_size, local_size)


def _slurm_tasks() -> int:
    """Returns the tasks on this node. Slurm writes "4(x2),3" for nodes of 4, 4 and 3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    nodes_before = _number("SLURM_NODEID") or 0
    for tasks, nodes in runs:
        nodes_before -= int(nodes or 1)
        if nodes_before < 0:
            return int(tasks)
    return 0


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else None
