"""Takes an inventory: the heavy objects that the user's code can reach, with their names."""

import collections
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from ...compat import frames
from ...compat.torch_private import is_torch
from ...phase_log import LEAST_GAIN_BYTES
from ...probes.process import resident_bytes_of
from ...tracing import loops, ownership
from ...tracing.loops import Assignment
from ...tracing.ownership import Place
from .. import objects
from ..causes import Specimen
from ..diagnosis import Diagnosis
from ..heap_diff import bounds, post_mortem, snapshot
from ..heap_diff.holder import Holder
from ..heap_diff.snapshot import LONG, MAX_NODES, SAMPLE, Pick, Rules, Snapshot, Weight
from ..naming import Names
from ..objects import Edge
from ..tensors import WeigherWithGradients, specimen, storage_of

_HEAVY_BYTES = LEAST_GAIN_BYTES / 10
_MOST_ENTRIES = 500
_LEAST_BUFFER_BYTES = 32_000_000  # Of an array this large, the resident part is counted.
_MOST_BATCH_PARTS = 16  # A longer container in a trainer's variable is no batch.
_BATCH_DEPTH = 3


@dataclass
class Entry:
    """One heavy object, or several whose names are the same. It keeps none of them alive."""

    name: str
    scope: str  # the function or module in which the name starts
    parent: "Entry | None"  # the nearest entry that leads to it
    holder: Holder
    identity: int
    bytes: float = 0  # with all that hangs from it
    nodes: int = 0  # of autograd graphs, likewise
    items: int | None = None  # None if it is no container
    oldest: int = 0  # the id of its first item
    capacity: int | None = None
    example: Specimen | None = None  # the heaviest tensor or value that hangs from it
    example_is_nested: bool = False
    objects: int = 1  # that have this name
    is_variable: bool = False  # The user's running code or a module leads to it, by a name.
    assignment: Assignment | None = None  # if it is a variable of a running function
    assigned_at: Place | None = None
    resident: int | None = None  # of a large array
    is_alive: Callable[[], bool] | None = None  # None if it can have no weak reference


@dataclass
class Inventory:
    """The entries at one moment, each after its parent."""

    entries: list[Entry]
    batch_bytes: float  # of the tensors that only an installed trainer's variables have

    @property
    def bytes(self) -> float:
        return self.batch_bytes + sum(entry.bytes for entry in self.entries if not entry.parent)

    def emptied(self) -> "Inventory":
        """Returns the containers as they were before their first items."""
        containers = (entry for entry in self.entries if entry.items is not None)
        return Inventory([replace(entry, bytes=0, nodes=0, items=0) for entry in containers], 0)


def take(diagnosis: Diagnosis) -> Inventory:
    """Call it inside `objects.undisturbed`."""
    weigher = WeigherWithGradients(diagnosis.leak.device, MAX_NODES)
    instances = post_mortem.user_instances()
    roots = [*snapshot.user_roots(diagnosis), *instances]
    taken = snapshot.take(diagnosis, roots, Rules(_pick, weigher))
    batches = sum(map(weigher.tensor, _batches_of_trainers(taken)))
    return Inventory(_Lister(taken, {edge for edge, _ in instances}).entries(), batches)


def _pick(container: Any, parent: Any, edge: Edge) -> Pick:
    """Picks all of a short container. Of a long one, the first and last items stand for all."""
    length = objects.length(container)
    return Pick(length) if length <= LONG else Pick(SAMPLE, SAMPLE, length / (2 * SAMPLE))


@dataclass
class _Sum:
    """The weights below one branch, or of one leaf."""

    bytes: float = 0
    nodes: int = 0
    heaviest: Weight | None = None  # of the leaves

    def add(self, other: "_Sum") -> None:
        self.bytes += other.bytes
        self.nodes += other.nodes
        if other.heaviest and (not self.heaviest or other.heaviest.bytes > self.heaviest.bytes):
            self.heaviest = other.heaviest


class _Lister:
    """Makes the entries of a snapshot."""

    def __init__(self, taken: Snapshot, loose: set[Edge]) -> None:
        """The `loose` edges lead to roots that no variable of the user's may have."""
        self._taken, self._names, self._loose = taken, Names(), loose
        self._branches = [_Sum() for _ in taken.ids]
        self._leaves: dict[tuple[int, Edge], _Sum] = collections.defaultdict(_Sum)
        self._assignments: dict[int, dict[str, tuple[Assignment, int]]] = {}  # by a frame's branch
        for weight in taken.weights:
            own = _Sum(weight.bytes, weight.nodes, None if weight.branch else weight)
            self._branches[weight.branch or weight.parent].add(own)
            if not weight.branch and weight.edge.is_variable:
                self._leaves[weight.parent, weight.edge].add(own)
        for branch in reversed(range(1, len(taken.ids))):
            self._branches[taken.links[branch][0]].add(self._branches[branch])

    def entries(self) -> list[Entry]:
        heavy = sorted(self._heavy_objects(), key=lambda one: -one[2].bytes)[:_MOST_ENTRIES]
        by_branch: dict[int, Entry] = {}
        by_name: dict[tuple[str, str], Entry] = {}
        for branch, edge, weight in sorted(heavy, key=lambda one: (one[0], one[1] is not None)):
            above = branch if edge else self._taken.links[branch][0]
            while above and above not in by_branch:
                above = self._taken.links[above][0]
            new = self._entry(branch, edge, weight, by_branch.get(above))
            entry = by_name.setdefault((new.scope, new.name), new)
            if not edge:
                by_branch[branch] = entry
            if entry is not new and entry is not new.parent:
                entry.objects += 1
                entry.bytes += new.bytes
                entry.nodes += new.nodes
                entry.items = entry.items and entry.items + (new.items or 0)
        return list(by_name.values())

    def _heavy_objects(self) -> Iterator[tuple[int, Edge | None, _Sum]]:
        """Yields variables and containers. A model's layers and weights would crowd them out."""
        taken, sampled = self._taken, set(self._taken.sampled)
        for branch, (parent, edge) in enumerate(taken.links):
            if parent in sampled:
                sampled.add(branch)
            elif branch and self._branches[branch].bytes >= _HEAVY_BYTES:
                value = taken.branches[branch]
                is_a_layer = _is_a_module(value) and _is_a_module(taken.branches[parent])
                if objects.is_container(value) or (edge.is_variable and not is_a_layer):
                    yield branch, None, self._branches[branch]
        for (parent, edge), weight in self._leaves.items():
            kind = type(taken.values[weight.heaviest.identity] if weight.heaviest else None)
            is_heavy = weight.bytes >= _HEAVY_BYTES and parent not in sampled
            if is_heavy and not is_torch(kind, "nn.Parameter"):
                yield parent, edge, weight

    def _entry(self, branch: int, edge: Edge | None, weight: _Sum, parent: Entry | None) -> Entry:
        taken, heaviest = self._taken, weight.heaviest
        example = taken.values[heaviest.identity] if heaviest else None
        value = example if edge else taken.branches[branch]
        name, scope = self._names.path(taken.way_back(branch, edge))
        entry = Entry(name, scope, parent, Holder.at(taken, branch, edge, name), id(value))
        entry.bytes, entry.nodes = weight.bytes, weight.nodes
        if heaviest:
            entry.example, entry.example_is_nested = specimen(example), heaviest.parent != branch
        if objects.is_container(value):
            entry.items, entry.capacity = objects.length(value), bounds.capacity(value)
            entry.oldest = id(next(objects.values(value), None))
        if edge:  # A tensor with a weak reference could not be swapped with another.
            entry.resident = _resident_part(value)
        else:
            entry.is_alive = _liveness(value)
        owner, edge = (branch, edge) if edge else taken.links[branch]
        entry.is_variable = (
            edge.is_variable and taken.links[taken.root_of(branch)][1] not in self._loose
        )
        if type(frame := taken.branches[owner]) is FrameType:
            if owner not in self._assignments:
                self._assignments[owner] = loops.assignments(_innermost_of_its_code(frame))
            entry.assignment, line = self._assignments[owner].get(edge.key, (Assignment.OTHER, 0))
            entry.assigned_at = (frame.f_code.co_filename, line) if line else None
        return entry


def _innermost_of_its_code(frame: FrameType) -> FrameType:
    """With `--step`, the main script runs in a second frame, which has the same variables."""
    if frame.f_code.co_name != "<module>":
        return frame
    running = (f for f in ownership.running_user_frames() if f.f_code.co_name == "<module>")
    return next((other for other in running if other.f_globals is frame.f_globals), frame)


def _is_a_module(value: Any) -> bool:
    return is_torch(type(value), "nn.Module")


def _liveness(value: Any) -> Callable[[], bool] | None:
    if not type(value).__weakrefoffset__:
        return None
    reference = weakref.ref(value)
    return lambda: reference() is not None


def _resident_part(value: Any) -> int | None:
    """Returns how much of a large array on the host has been written to."""
    address, size = 0, 0
    if type(value) is np.ndarray and value.flags.c_contiguous:
        address, size = value.__array_interface__["data"][0], value.nbytes
    elif objects.is_tensor(value) and value.is_cpu and (storage := storage_of(value)) is not None:
        address, size = storage.data_ptr(), storage.nbytes()
    return resident_bytes_of(address, size) if size >= _LEAST_BUFFER_BYTES else None


def _batches_of_trainers(taken: Snapshot) -> Iterator[Any]:
    """Yields the tensors in the variables of running library code, unless the walk has met them."""
    running = filter(ownership.may_steer_the_job, ownership.job_frames(sys._getframe()))
    level = [value for frame in running for value in frames.variables(frame).values()]
    for _ in range(_BATCH_DEPTH):
        level = [value for value in level if id(value) not in taken.values]
        yield from filter(objects.is_tensor, level)
        short = filter(objects.is_container, level)
        level = [
            part
            for value in short
            if objects.length(value) <= _MOST_BATCH_PARTS
            for part in objects.values(value)
        ]
