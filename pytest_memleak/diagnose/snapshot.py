"""A walk over the objects that the user's code can reach, with the weight of each."""

import math
import mmap
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..probes.collector import objects_but_tuples
from ..torch_private import without_torch_function
from . import objects, slots
from .case import Case
from .objects import Edge
from .tensors import Weigher, in_malloc
from .tracing import is_user_module, is_user_module_name, user_frames

SAMPLE = 32
WIDE = 256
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
    value: Any  # kept only by the last snapshot, so that the others hold no tensor alive


class Snapshot:
    """Breadth first, so that each object gets the shortest name it has."""

    def __init__(
        self,
        case: Case,
        roots: Iterable[Root],
        sampler: Sampler,
        weigher: Weigher,
        most: int,
        keep_values: bool,
        comes_last: Callable[[Any], bool] = lambda value: False,
        places: slots.Slots | None = None,
    ) -> None:
        self._slots = places
        self.branches: list[Any] = [None]
        self.links: list[tuple[int, Edge]] = [(0, Edge(""))]
        self.loads: list[Load] = []
        self.aliases: dict[int, tuple[int, Edge]] = {}  # a second variable, by the object's id
        self.lengths: dict[int, int] = {}  # of the containers, by id
        self._sampled: list[int] = []
        self._on_host = case.leak.device == "cpu"
        self._weigher, self._keep = weigher, keep_values
        self._seen: dict[int, Any] = {}
        self._graphs: list[Pending] = []
        self._comes_last, self._put_off = comes_last, list[Pending]()
        for edge, root in roots:  # one after the other, so that the first has the first claim
            self._walk(case, (0, edge, root, 1.0), sampler, most)
        self._comes_last = lambda value: False
        for start in self._put_off:
            self._seen.pop(id(start[2]))
            self._walk(case, start, sampler, most)
        # Last, so that a parameter is charged to its model and not to a graph that saved it.
        for parent, edge, tensor, scale in self._graphs:
            case.check_time()
            weight, nodes = weigher.graph(tensor)
            self._add(parent, edge, tensor, weight * scale, nodes)
        weigher.close()
        del self._seen, self._graphs, self._weigher, self._put_off, self._comes_last

    def path(self, branch: int, edge: Edge | None = None, wildcard: bool = False) -> str:
        """As the user would write it."""
        edges, own = [edge] if edge else [], None
        while branch and not (edges and edges[-1].kind == "name") and len(edges) < 12:
            kind = type(self.branches[branch])
            users = is_user_module_name(kind.__module__)
            if users and edges and not own:
                own = [*edges, Edge("name", kind.__name__)]
            elif own and not users and str(edges[-1]).startswith("._"):
                edges = own  # a library's private names tell less than the user's class
                break
            branch, above = self.links[branch]
            edges.append(above)
        if wildcard:
            edges = [Edge("item") if e.kind == "item" and type(e.key) is int else e for e in edges]
        return "".join(map(str, reversed(edges))).lstrip(".")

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

    def _walk(self, case: Case, start: Pending, sampler: Sampler, most: int) -> None:
        pending = deque([start])
        limit = len(self.loads) + most
        while pending and len(self.loads) < limit:
            parent, edge, value, scale = pending.popleft()
            if id(value) in self._seen:
                if edge.kind in ("name", "attribute"):
                    self.aliases.setdefault(id(value), (parent, edge))
                continue
            self._seen[id(value)] = value
            if not len(self._seen) % 4096:
                case.check_time()
            if self._weigh_leaf(parent, edge, value, scale) or objects.is_boundary(value):
                continue
            if self._comes_last(value):
                self._put_off.append((parent, edge, value, scale))
                continue
            index = len(self.branches)
            self.branches.append(value)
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
        with without_torch_function():
            for part in (tensor, tensor.grad if tensor.is_leaf else None):
                if part is not None and part.grad_fn is not None:
                    self._graphs.append((parent, edge, part, scale))
            return self._weigher.tensor(tensor)

    def _weigh_array(self, array: np.ndarray) -> int:
        weight = in_malloc(
            np.ndarray.__array_interface__.__get__(array)["data"][0], objects.size_of(array)
        )
        base: Any = array.base
        if base is not None and id(base) not in self._seen:
            self._seen[id(base)] = base
            if objects.is_tensor(base):
                weight += self._weigher.tensor(base)
            else:
                weight += objects.size_of(base)
        return weight

    def _add(
        self, parent: int, edge: Edge, value: Any, weight: float, nodes: int = 0, branch: int = -1
    ) -> None:
        kept = value if self._keep else None
        self.loads.append(Load(parent, edge, weight, nodes, branch, id(value), kept))


def user_roots(case: Case) -> list[Root]:
    """What the caller named, the user's frames on every thread, and the user's modules."""
    named = [(Edge("name", name), root) for name, root in case.roots.items()]
    stacks = [sys._getframe(), *sys._current_frames().values()]
    frames = [(Edge(""), frame) for top in stacks for frame in user_frames(top)]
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
