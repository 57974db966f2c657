"""Keeps torch's record of recent collectives from looking like a leak.

It is a ring that fills over a job's first 2,000 collectives. It can be turned off only before a
process group is made, and a job may need it to debug a hang. So its size is worked out from its
number of entries, and taken out of each sample.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .. import signals as s
from ..compat import torch_private
from ..support.unpatched import os
from .probe import Probe

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_USUAL_SIZE = 2000
# Measured on torch 2.13 to 2.16: an entry's place in a vector, its own parts, and each frame of
# its Python stack. Both vectors double as they grow.
_SLOT_BYTES, _FRAME_BYTES = 512, 16
_ENTRY_BYTES = {"gloo": 224, "nccl": 224, "nccl2": 752}
# The stacks are read only up to this many entries, since a thousand take seconds.
_MOST_STACKS = 256
# The key of our own group among those of the job, which are keyed by their ids.
_OUR_GROUP = 0


@dataclass
class _Ring:
    """What was learned from reading one backend's record."""

    uncounted: int  # entries beyond the collectives that were counted; negative if there are fewer
    entry_bytes: float | None  # None if it records nothing


class FlightRecorderProbe(Probe):
    """Subtracts the record from `heap` and `resident`. It has no signal of its own."""

    def __init__(self, votes: Callable[[], int]) -> None:
        """`votes` counts our own collectives, which torch may record too."""
        size = next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), "")
        self._size = int(size) if size.strip().isdigit() else _USUAL_SIZE
        self._votes = votes
        self._counts: dict[str, dict[int, int]] = {}  # of each group that was seen, by backend
        self._first: dict[str, int] = {}
        self._rings: dict[str, _Ring] = {}

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        if not self._size:  # the job has turned it off
            return
        if size := sum(self._bytes(*pair) for pair in self._collectives().items()):
            for spec in sample.keys() & {s.HEAP, s.RESIDENT}:
                sample[spec] -= size

    def _collectives(self) -> dict[str, int]:
        """Returns the number of collectives so far by backend, as each has a ring of its own."""
        for group in torch_private.process_groups():
            for name, backend in torch_private.recording_backends(group).items():
                counted = torch_private.collectives_started(backend)
                self._counts.setdefault(name, {})[id(group)] = counted
        if self._counts and torch_private.records_unregistered_groups():
            self._counts.setdefault("gloo", {})[_OUR_GROUP] = self._votes()
        return {name: sum(groups.values()) for name, groups in self._counts.items()}

    def _bytes(self, backend: str, counted: int) -> int:
        """Returns what a ring has gained. It is read once, when the steps have added to it."""
        new = counted - self._first.setdefault(backend, counted)
        if new > 0 and backend not in self._rings:
            depths = torch_private.recorded_stack_depths(backend, counted <= _MOST_STACKS)
            stacks = [_FRAME_BYTES * _power_of_two(depth) for depth in depths[-new:]]
            entry_bytes = _ENTRY_BYTES[backend] + sum(stacks) / len(stacks) if stacks else None
            self._rings[backend] = _Ring(len(depths) - counted, entry_bytes)
        if not (ring := self._rings.get(backend)) or ring.entry_bytes is None:
            return 0
        at_first, now = (
            min(max(count + ring.uncounted, 0), self._size)
            for count in (self._first[backend], counted)
        )
        slots = _power_of_two(now) - _power_of_two(at_first)
        return round(_SLOT_BYTES * slots + ring.entry_bytes * (now - at_first))


def _power_of_two(count: int) -> int:
    """Returns the capacity of a vector that has doubled until it holds `count` items."""
    return 1 << (count - 1).bit_length() if count else 0
