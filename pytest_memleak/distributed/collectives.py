"""Counts this process's collectives, and makes a group for our own."""

import datetime
from typing import Any

from ..compat import torch_private


def started() -> int:
    """Returns how many collectives this process has started, in all of torch's groups."""
    return sum(map(torch_private.collectives_started, torch_private.process_groups()))


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """Returns a group that is not in torch's registry, so the user's code cannot disturb it."""
    make = torch_private.loaded().distributed.ProcessGroupGloo
    return make(store, rank, size, datetime.timedelta(seconds=seconds))
