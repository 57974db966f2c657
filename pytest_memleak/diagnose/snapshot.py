"""A walk over the objects that the user's code can reach, with the weight of each."""

import functools
import math
import mmap
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ..probes.collector import objects_but_tuples
from ..tracing.ownership import is_user_module, is_user_module_name, running_user_frames
from . import objects, slots
from .diagnosis import Diagnosis
from .naming import Link
from .objects import Edge
from .routes import Route
from .tensors import Weigher, in_malloc

SAMPLE = 32
WIDE = 256
_ROUTE_DEPTH = 32  # a longer chain of lists and dicts is not followed again
_PLAIN = frozenset((str, bytes, bytearray, int, float, complex, bool, type(None), range))

Root = tuple[Edge, Any]
Pending = tuple[
    int, Edge, Any, float
]  # a parent, its edge to a value, and how many that stands for


class Pick(NamedTuple):
    """The items of a container to visit."""

    first: int  # so many at the front
    last: int = 0  # and at the back
    each: float = 1.0  # how many each of them stands for


Sampler = Callable[[Any, Any, Edge], Pick]  # for a container, its parent and their edge


class Load(NamedTuple):
    """The weight of one object, and where it hangs."""

    parent: int
    edge: Edge
    bytes: float
    nodes: int  # of its autograd graph
    branch: int  # its own index, or -1 for an object that refers to no other
    identity: int


class Snapshot:
    """Walks breadth first, so that each object gets the shortest name that it has.

    It refers to the objects that it has met until `release`, which must come before the next step.
    """

    def __init__(
        self,
        case: Diagnosis,
        roots: Iterable[Root],
        sampler: Sampler,
        weigher: Weigher,
        most: int,
        comes_last: Callable[[Any], bool] = lambda value: False,
        places: slots.Slots | None = None,
    ) -> None:
        self._slots = places
        self.branches: list[Any] = [None]
        self.ids: list[int] = [0]  # of the branches
        self.values: dict[int, Any] = {}  # all that was met, by id
        # An id may be used again by a new object, which seldom has the same class and parent too.
        self.references: set[tuple[int, int, int]] = set()
        self.links: list[tuple[int, Edge]] = [(0, Edge(""))]
        self.loads: list[Load] = []
        self.aliases: dict[int, tuple[int, Edge]] = {}  # a second variable, by the object's id
        self.lengths: dict[int, int] = {}  # of the containers, by id
        self._sampled: list[int] = []
        self._on_host = case.leak.device == "cpu"
        self._weigher, self._named_roots = weigher, case.roots
        self._routes: dict[int, Route] = {}
        self._graphs: list[Pending] = []
        self._comes_last, self._put_off = comes_last, list[Pending]()
        for edge, root in roots:  # one after the other, so that the first has the first claim
            self._walk(case, (0, edge, root, 1.0), sampler, most)
        self._comes_last = lambda value: False
        for start in self._put_off:
            self.values.pop(id(start[2]))
            self._walk(case, start, sampler, most)
        # Last, so that a parameter is charged to its model and not to a graph that saved it.
        for parent, edge, tensor, scale in self._graphs:
            case.check_time()
            weight, nodes = weigher.graph(tensor)
            self._add(parent, edge, tensor, weight * scale, nodes)
        weigher.close()
        del self._graphs, self._weigher, self._put_off, self._comes_last

    def release(self) -> None:
        """Lets go of the user's objects, and keeps their ids and weights."""
        self.branches, self.values = [], {}

    def way_back(self, branch: int, edge: Edge | None = None) -> Iterator[Link]:
        """Yields the links from a branch, or from an edge of it, back to its root."""
        if edge:
            yield self.branches[branch], edge
        while branch:
            branch, edge = self.links[branch]
            yield self.branches[branch], edge

    def route(self, branch: int, depth: int = _ROUTE_DEPTH) -> Route:
        if branch not in self._routes:
            (parent, edge), value = self.links[branch], self.branches[branch]
            route = Route.to(
                value, self.route(parent, depth - 1) if parent and depth else None, edge
            )
            if not parent and self._named_roots.get(edge.key) is value:
                route = replace(route, shortcut=functools.partial(self._named_roots.get, edge.key))
            self._routes[branch] = route
        return self._routes[branch]

    def root_of(self, branch: int) -> int:
        while self.links[branch][0]:
            branch = self.links[branch][0]
        return branch

    def reroute(self, root: int, route: Route) -> None:
        """Says how to find a root that the user's code does not reach."""
        self._routes[root] = route

    def extents(self) -> tuple[list[float], list[int]]:
        """For each branch, the bytes and the depth of all that hangs from it.

        The bytes are infinite where a container was only sampled.
        """
        weights, depths = [0.0] * len(self.branches), [0] * len(self.branches)
        for load in self.loads:
            weights[load.branch if load.branch >= 0 else load.parent] += load.bytes
        for index in self._sampled:
            weights[index] = math.inf
        for index in range(len(self.branches) - 1, 0, -1):
            parent = self.links[index][0]
            weights[parent] += weights[index]
            depths[parent] = max(depths[parent], depths[index] + 1)
        return weights, depths

    def _walk(self, case: Diagnosis, start: Pending, sampler: Sampler, most: int) -> None:
        pending = deque([start])
        limit = len(self.loads) + most
        while pending and len(self.loads) < limit:
            parent, edge, value, scale = pending.popleft()
            if type(value) not in _PLAIN:
                kind = value.f_code if type(value) is FrameType else type(value)
                self.references.add((id(value), id(kind), self.ids[parent]))
            if id(value) in self.values:
                if edge.kind in ("name", "attribute"):
                    self.aliases.setdefault(id(value), (parent, edge))
                continue
            self.values[id(value)] = value
            if not len(self.values) % 4096:
                case.check_time()
            if self._weigh_leaf(parent, edge, value, scale) or objects.is_boundary(value):
                continue
            if self._comes_last(value):
                self._put_off.append((parent, edge, value, scale))
                continue
            index = len(self.branches)
            self.branches.append(value)
            self.ids.append(id(value))
            self.links.append((parent, edge))
            self._add(parent, edge, value, objects.size_of(value) * scale * self._on_host, 0, index)
            if objects.container_base(type(value)):
                first, last, each = sampler(value, self.branches[parent], edge)
                length = self.lengths[id(value)] = objects.length(value)
                self._sampled += [index] * (first + last < length)
                pending += (
                    (index, *item, scale * each) for item in objects.items(value, first, last)
                )
            if self._slots and slots.is_table(value):
                self._sampled += [index] * slots.is_array(value)
                pending += ((index, *item, scale) for item in self._slots.filled_since(value))
            pending += ((index, *member, scale) for member in objects.members(value))

    def _weigh_leaf(self, parent: int, edge: Edge, value: Any, scale: float) -> bool:
        kind = type(value)
        if kind in _PLAIN:
            weight = in_malloc(id(value), objects.size_of(value)) * self._on_host
        elif objects.is_tensor(value):
            weight = self._weigh_tensor(parent, edge, value, scale)
        elif issubclass(kind, np.ndarray) and not slots.is_array(value):
            weight = self._weigh_array(value) * self._on_host
        elif kind is mmap.mmap:
            weight = 0 if value.closed else len(value) * self._on_host
        else:
            return False
        self._add(parent, edge, value, weight * scale)
        return True

    def _weigh_tensor(self, parent: int, edge: Edge, tensor: Any, scale: float) -> int:
        for part in (tensor, tensor.grad if tensor.is_leaf else None):
            if part is not None and part.grad_fn is not None:
                self._graphs.append((parent, edge, part, scale))
        return self._weigher.tensor(tensor)

    def _weigh_array(self, array: np.ndarray) -> int:
        weight = in_malloc(
            np.ndarray.__array_interface__.__get__(array)["data"][0], objects.size_of(array)
        )
        base: Any = array.base
        if base is not None and id(base) not in self.values:
            self.values[id(base)] = base
            if objects.is_tensor(base):
                weight += self._weigher.tensor(base)
            else:
                weight += objects.size_of(base)
        return weight

    def _add(
        self, parent: int, edge: Edge, value: Any, weight: float, nodes: int = 0, branch: int = -1
    ) -> None:
        self.values[id(value)] = value
        self.loads.append(Load(parent, edge, weight, nodes, branch, id(value)))


def user_roots(case: Diagnosis) -> list[Root]:
    """What the caller named, the user's frames on every thread, and the user's modules."""
    named = [(Edge("name", name), root) for name, root in case.roots.items()]
    frames = [(Edge(""), frame) for frame in running_user_frames()]
    modules = [(Edge(""), m) for m in list(sys.modules.values()) if is_user_module(m)]
    # A method's object is called `self` only where the user has no better name for it.
    early = [root for root in named if root[0].key != "step"]
    return [*early, *reversed(frames), *named, *modules, (Edge(""), signal)]


def user_instances() -> list[Root]:
    """Objects of the user's classes, such as a callback that only a framework refers to."""
    kinds: dict[type, bool] = {}
    found = []
    for value in objects_but_tuples():
        kind = type(value)
        if kind not in kinds:
            kinds[kind] = is_user_module_name(getattr(kind, "__module__", None))
        if kinds[kind]:
            found.append((Edge("name", kind.__name__), value))
    return found[:1000]
