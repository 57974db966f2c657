"""Count this process's collectives, and make a group for our own."""

import datetime
from typing import Any

from ..compat import torch_private


def started() -> int:
    return sum(map(torch_private.collectives_started, torch_private.process_groups()))


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """A group that torch's registry never hears of, so the user's code cannot disturb it."""
    make = torch_private.loaded().distributed.ProcessGroupGloo
    return make(store, rank, size, datetime.timedelta(seconds=seconds))
