"""Walks over the objects that the user's code can reach, and weighs each."""

import collections
import functools
import math
import mmap
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ...tracing.ownership import is_user_module, running_user_frames
from .. import objects
from ..diagnosis import Diagnosis
from ..objects import UNNAMED, Edge, Link, Part
from ..tensors import Weigher, size_in_malloc
from . import tables
from .routes import Route

LONG = 256  # Of a container with more items than this, a walk visits only some.
SAMPLE = 32  # so many, as a rule
# Limits that keep one walk within a few seconds.
MAX_OBJECTS = 200_000  # for each root
MAX_NODES = 200_000  # for each autograd graph

_BETWEEN_CHECKS = 4096  # objects, after which a walk looks at the clock
_MAX_ROUTE_LENGTH = 32  # A longer chain of lists and dicts is not followed again.
_PLAIN = frozenset((str, bytes, bytearray, int, float, complex, bool, type(None), range))


class Pick(NamedTuple):
    """The items of a container to visit."""

    first: int = 0  # so many at the front
    last: int = 0  # and at the back
    stands_for: float = 1.0  # how many items each of them counts as


@dataclass(frozen=True)
class Rules:
    """What a walk visits, and how it weighs that."""

    pick: Callable[[Any, Any, Edge], Pick]  # given a container, its parent and their edge
    weigher: Weigher
    max_objects: int = MAX_OBJECTS
    # An object that comes last is charged only with what nothing else keeps.
    comes_last: Callable[[Any], bool] | None = None
    known_tables: tables.Tables | None = None  # to visit their newly filled places too


class Weight(NamedTuple):
    """The weight of one object, and where it hangs."""

    parent: int  # a branch
    edge: Edge
    bytes: float
    nodes: int  # of its autograd graph
    branch: int  # its own, or 0 if it is a leaf
    identity: int


class Account(NamedTuple):
    """What weight is charged to: a lasting object, or one of its variables or attributes."""

    owner: int  # its id
    variable: Edge | None  # None stands for the owner's own size and its items


@dataclass
class Tally:
    """All that is charged to one account."""

    bytes: float = 0
    count: int = 0
    nodes: int = 0
    # These are about its new objects, and are known only while the snapshot has those.
    heaviest: Weight | None = None
    opaque: Any = None  # one that is of a compiled type
    kinds: set[type] = field(default_factory=set)

    def note_new(self, value: Any, weight: Weight) -> None:
        if not self.heaviest or weight.bytes >= self.heaviest.bytes:
            self.heaviest = weight
        if type(value) not in self.kinds:
            self.kinds.add(type(value))
            if objects.is_opaque(type(value)):
                self.opaque = value


class Snapshot:
    """The objects that one walk has met, as a tree in which each hangs by its shortest path.

    An object that may refer to others is a branch, and is known by its index in `branches`, `ids`
    and `links`. Branch 0 stands above the roots. The other objects are leaves.

    A snapshot refers to the user's objects until `release`, which must come before the next step.
    """

    def __init__(self, named_roots: Mapping[str, object]) -> None:
        self.branches: list[Any] = [None]
        self.ids: list[int] = [0]
        self.links: list[tuple[int, Edge]] = [(0, UNNAMED)]  # the parent, and the edge from it
        self.weights: list[Weight] = []
        self.sampled: list[int] = []  # the branches whose items were not all visited
        # These are by id.
        self.values: dict[int, Any] = {}  # all that was met
        self.aliases: dict[int, tuple[int, Edge]] = {}  # a second variable that has the object
        self.lengths: dict[int, int] = {}  # of the containers
        # The ids of an object, its class and its parent. An id may be used again by a new object,
        # but that seldom has the same class and parent too.
        self.references: set[tuple[int, int, int]] = set()
        self._named_roots = named_roots
        self._routes: dict[int, Route] = {}

    def release(self) -> None:
        """Lets go of the user's objects, and keeps their ids and weights."""
        self.branches, self.values = [], {}

    @functools.cached_property
    def branch_by_id(self) -> dict[int, int]:
        return {identity: branch for branch, identity in enumerate(self.ids)}

    def branch_of(self, value: object) -> int:
        """Returns 0 for a leaf, or for an object that was not met."""
        return self.branch_by_id.get(id(value), 0)

    def root_of(self, branch: int) -> int:
        while self.links[branch][0]:
            branch = self.links[branch][0]
        return branch

    def way_back(self, branch: int, edge: Edge | None = None) -> Iterator[Link]:
        """Yields the links from a branch, or from an edge of it, back to its root."""
        if edge:
            yield self.branches[branch], edge
        while branch:
            branch, edge = self.links[branch]
            yield self.branches[branch], edge

    def route(self, branch: int, max_length: int = _MAX_ROUTE_LENGTH) -> Route:
        """Returns the way to find a branch again at a later step."""
        if branch not in self._routes:
            (parent, edge), value = self.links[branch], self.branches[branch]
            above = self.route(parent, max_length - 1) if parent and max_length else None
            route = Route.to(value, above, edge)
            if not parent and self._named_roots.get(edge.key) is value:
                route = replace(route, shortcut=functools.partial(self._named_roots.get, edge.key))
            self._routes[branch] = route
        return self._routes[branch]

    def reroute(self, root: int, route: Route) -> None:
        """Says how to find a root that the user's code does not reach."""
        self._routes[root] = route

    @functools.cached_property
    def bytes_below(self) -> list[float]:
        """For each branch, its bytes with all that hangs from it, or infinity if it was sampled."""
        totals = [0.0] * len(self.ids)
        for weight in self.weights:
            totals[weight.branch or weight.parent] += weight.bytes
        for branch in self.sampled:
            totals[branch] = math.inf
        for branch in reversed(range(1, len(totals))):
            totals[self.links[branch][0]] += totals[branch]
        return totals

    @functools.cached_property
    def depth_below(self) -> list[int]:
        """For each branch, the length of the longest chain of branches that hangs from it."""
        depths = [0] * len(self.ids)
        for branch in reversed(range(1, len(depths))):
            parent = self.links[branch][0]
            depths[parent] = max(depths[parent], depths[branch] + 1)
        return depths

    def tally(self, old: set[int], only: set[int] | None = None) -> dict[Account, Tally]:
        """Charges each object to the nearest branch above it whose id is `old`.

        With `only`, an object counts if its id is in that set, or if its parent is new.
        """
        accounts, is_new = [Account(0, None)], [False]  # for each branch

        def account_of(parent: int, edge: Edge) -> Account:
            if self.ids[parent] not in old:
                return accounts[parent]
            return Account(self.ids[parent], edge if edge.is_variable else None)

        for identity, link in zip(self.ids[1:], self.links[1:], strict=True):
            accounts.append(Account(identity, None) if identity in old else account_of(*link))
            is_new.append(identity not in old)
        tallies: dict[Account, Tally] = collections.defaultdict(Tally)
        for weight in self.weights:
            if only is not None and weight.identity not in only and not is_new[weight.parent]:
                continue
            tally = tallies[
                accounts[weight.branch] if weight.branch else account_of(weight.parent, weight.edge)
            ]
            tally.bytes += weight.bytes
            tally.count += 1
            tally.nodes += weight.nodes
            if self.values and weight.identity not in old:
                tally.note_new(self.values[weight.identity], weight)
        return tallies


def user_roots(diagnosis: Diagnosis) -> list[Part]:
    """Returns what the caller named, the user's frames on every thread, and the user's modules."""
    named = [(Edge("name", name), root) for name, root in diagnosis.roots.items()]
    frames = [(UNNAMED, frame) for frame in running_user_frames()]
    modules = [(UNNAMED, m) for m in list(sys.modules.values()) if is_user_module(m)]
    # The step comes after the frames, so that its object is called `self` only for want of a name.
    early = [(edge, root) for edge, root in named if edge.key != "step"]
    return [*early, *reversed(frames), *named, *modules, (UNNAMED, signal)]


def take(diagnosis: Diagnosis, roots: Iterable[Part], rules: Rules) -> Snapshot:
    """Walks from each root in turn, so an object that several lead to hangs from the first."""
    walk = _Walk(diagnosis, rules)
    for edge, root in roots:
        walk.visit_from((0, edge, root, 1.0), rules.comes_last)
    walk.finish()
    return walk.snapshot


# An object to visit: its parent's branch, the edge, the object, and how many it stands for.
_Visit = tuple[int, Edge, Any, float]


class _Walk:
    """Fills a snapshot, breadth first."""

    def __init__(self, diagnosis: Diagnosis, rules: Rules) -> None:
        self.snapshot = Snapshot(diagnosis.roots)
        self._budget, self._rules, self._weigher = diagnosis.budget, rules, rules.weigher
        self._put_off: list[_Visit] = []
        self._with_graphs: list[_Visit] = []

    def visit_from(self, start: _Visit, comes_last: Callable[[Any], bool] | None = None) -> None:
        snapshot, pending = self.snapshot, collections.deque([start])
        limit = len(snapshot.weights) + self._rules.max_objects
        while pending and len(snapshot.weights) < limit:
            parent, edge, value, scale = visit = pending.popleft()
            if not self._meet(parent, edge, value):
                continue
            if (size := self._weigh_leaf(visit)) is not None:
                snapshot.weights.append(Weight(parent, edge, size * scale, 0, 0, id(value)))
            elif objects.is_boundary(value):
                continue
            elif comes_last and comes_last(value):
                self._put_off.append(visit)
            else:
                pending += self._add_branch(visit)

    def finish(self) -> None:
        snapshot = self.snapshot
        for visit in self._put_off:
            del snapshot.values[id(visit[2])]
            self.visit_from(visit)
        # Graphs come last, so a parameter is charged to its model and not to a graph that saved it.
        for parent, edge, tensor, scale in self._with_graphs:
            self._budget.check_time()
            graph = self._weigher.graph(tensor)
            snapshot.values[id(tensor)] = tensor
            weight = Weight(parent, edge, graph.bytes * scale, graph.nodes, 0, id(tensor))
            snapshot.weights.append(weight)

    def _meet(self, parent: int, edge: Edge, value: Any) -> bool:
        """Notes a reference to an object, and returns True if it is the first."""
        snapshot = self.snapshot
        if type(value) not in _PLAIN:
            kind = value.f_code if type(value) is FrameType else type(value)
            snapshot.references.add((id(value), id(kind), snapshot.ids[parent]))
        if id(value) in snapshot.values:
            if edge.is_variable:
                snapshot.aliases.setdefault(id(value), (parent, edge))
            return False
        snapshot.values[id(value)] = value
        if len(snapshot.values) % _BETWEEN_CHECKS == 0:
            self._budget.check_time()
        return True

    def _add_branch(self, visit: _Visit) -> list[_Visit]:
        """Adds an object that may refer to others, and returns the visits to those."""
        parent, edge, value, scale = visit
        snapshot, branch = self.snapshot, len(self.snapshot.ids)
        snapshot.branches.append(value)
        snapshot.ids.append(id(value))
        snapshot.links.append((parent, edge))
        size = self._weigher.on_host(objects.size_of(value) * scale)
        snapshot.weights.append(Weight(parent, edge, size, 0, branch, id(value)))
        visits: list[_Visit] = []
        if objects.is_container(value):
            first, last, stands_for = self._rules.pick(value, snapshot.branches[parent], edge)
            length = snapshot.lengths[id(value)] = objects.length(value)
            if first + last < length:
                snapshot.sampled.append(branch)
            items = objects.items(value, first, last)
            visits += ((branch, *item, scale * stands_for) for item in items)
        if self._rules.known_tables and tables.is_table(value):
            if tables.is_array(value):
                snapshot.sampled.append(branch)
            visits += ((branch, *item, scale) for item in self._rules.known_tables.new_items(value))
        visits += ((branch, *member, scale) for member in objects.members(value))
        return visits

    def _weigh_leaf(self, visit: _Visit) -> float | None:
        """Returns an object's bytes, or None if it is no leaf."""
        parent, edge, value, scale = visit
        kind = type(value)
        if kind in _PLAIN:
            return self._weigher.on_host(size_in_malloc(id(value), objects.size_of(value)))
        if objects.is_tensor_type(kind):
            for tensor in (value, value.grad if value.is_leaf else None):
                if tensor is not None and tensor.grad_fn is not None:
                    self._with_graphs.append((parent, edge, tensor, scale))
            return self._weigher.tensor(value)
        if issubclass(kind, np.ndarray) and not tables.is_array(value):
            return self._weigher.on_host(self._weigh_array(value))
        if kind is mmap.mmap:
            return 0 if value.closed else self._weigher.on_host(len(value))
        return None

    def _weigh_array(self, array: np.ndarray) -> float:
        """Returns an array's bytes. A view is charged with its base, unless that has been met."""
        address = np.ndarray.__array_interface__.__get__(array)["data"][0]
        size = size_in_malloc(address, objects.size_of(array))
        base: Any = array.base
        if base is None or id(base) in self.snapshot.values:
            return size
        self.snapshot.values[id(base)] = base
        if objects.is_tensor(base):
            return size + self._weigher.tensor(base)
        return size + objects.size_of(base)
