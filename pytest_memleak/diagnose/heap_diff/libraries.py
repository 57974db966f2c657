"""Finds and names containers inside libraries, which no walk from the user's code reaches."""

import collections
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Collection, Generator, Iterator
from typing import Any, NamedTuple

from ...probes.collector import objects_but_tuples
from ...tracing import ownership
from .. import objects
from ..diagnosis import SearchBudget
from ..objects import UNNAMED, Edge, Link, Part
from .routes import Route
from .snapshot import LONG

_MIN_LENGTH = 8  # After hundreds of steps, a leaking container is at least this long.
_PART_LENGTH = 50_000  # objects that are gone through between two looks at the clock
_MAX_GENERATORS = 1000
_DETOUR = 3  # So many attributes read as easily as one closure or one item of a container.
_MAX_DEPTH = 16  # in attributes
_BETWEEN_CHECKS = 256  # objects, after which the search looks at the clock and at its goal
_GROWABLE = {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}
# Half of all references start at these, and they hold a container only through a cell or a dict.
_CODE = {
    *(types.FunctionType, types.GenericAlias, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, property),
}


def tracked_objects(budget: SearchBudget) -> Iterator[list[Any]]:
    """Yields the objects that the collector knows, in parts between which time may run out."""
    budget.check_time()
    found = objects_but_tuples()
    while found:
        budget.check_time()
        yield found[-_PART_LENGTH:]
        del found[-_PART_LENGTH:]


class ContainerLengths:
    """The length of every container in the process that could be a leak, to see which grow.

    It is empty until `record`. Some steps later `find_grown` picks the containers that have become
    longer, and after more steps `find_again` returns those once more.
    """

    def __init__(self, budget: SearchBudget) -> None:
        self.lengths: dict[int, int] = {}  # by id
        self.grown: set[int] = set()
        self._budget = budget
        self._generators: list[weakref.ref[Any]] = []

    def record(self) -> None:
        for part in tracked_objects(self._budget):
            self.lengths |= {id(o): len(o) for o in _containers(part)}
            self._generators += (
                weakref.ref(o)
                for o in part
                if type(o) is types.GeneratorType and ownership.is_user_file(o.gi_code.co_filename)
            )
        self.lengths.pop(id(self.lengths), None)  # From Python 3.14 on, it has found itself.
        self.lengths.pop(id(self._generators), None)
        del self._generators[_MAX_GENERATORS:]

    def generators(self) -> list[Part]:
        """Returns the user's generators. Only a library may refer to one, as to a dataset's."""
        return [(UNNAMED, found) for reference in self._generators if (found := reference())]

    def find_grown(self, known: Collection[int]) -> list[Part]:
        """Returns the containers that have grown, but for those whose ids are `known`."""
        self.grown = self.lengths.keys() - known
        roots = self.find_again()
        self.grown = {id(root) for _, root in roots}
        return roots

    def find_again(self) -> list[Part]:
        """Returns the grown containers, each under a label that stands in for its name."""
        if not self.grown:
            return []
        found = {
            id(o): o
            for part in tracked_objects(self._budget)
            for o in _containers(part)
            if id(o) in self.grown and len(o) > self.lengths[id(o)]
        }
        return [(Edge("name", f"<{key:#x}>"), container) for key, container in found.items()]


def _containers(part: list[Any]) -> Iterator[Any]:
    part = [o for o in part if type(o) not in _CODE]
    # A dict of plain values is not tracked by the collector, but its owner is.
    dicts = [o for o in gc.get_referents(*part) if type(o) is dict]
    candidates = itertools.chain(part, itertools.filterfalse(gc.is_tracked, dicts))
    return (o for o in candidates if type(o) in _GROWABLE and len(o) >= _MIN_LENGTH)


class Address(NamedTuple):
    """The way to an object from a module."""

    module: str
    links: list[Link]

    def route(self, value: Any) -> Route:
        route = Route.to(self.links[0][0])
        targets = [*(parent for parent, _ in self.links[1:]), value]
        for (_, edge), target in zip(self.links, targets, strict=True):
            route = Route.to(target, route, edge)
        return route

    @property
    def belongs_to_a_test_tool(self) -> bool:
        """Whether it begins in a test tool's module, and passes through no one else's objects."""
        packages = {_package_of(parent) for parent, _ in self.links[1:]} - sys.stdlib_module_names
        return all(map(ownership.is_test_tool, (self.module, *packages)))


class Addresses:
    """Finds the shortest way from any module to an object.

    It searches from all modules at once, and only as far as it is asked to. The same program gives
    the same address on every run, so `allow` can name it.
    """

    def __init__(self, budget: SearchBudget) -> None:
        self._budget = budget
        self._modules = {
            id(module): name
            for name, module in reversed(list(sys.modules.items()))
            if issubclass(type(module), types.ModuleType) and not ownership.is_ours(name)
        }
        self._links: dict[int, Link] = {}
        self._search = self._walk()

    def of(self, value: Any) -> Address | None:
        """Returns None if no module leads to the object."""
        while id(value) not in self._links:
            if not next(self._search, False):
                return None
        links = [self._links[id(value)]]
        while id(links[0][0]) not in self._modules:
            links.insert(0, self._links[id(links[0][0])])
        return Address(self._modules[id(links[0][0])], links)

    def close(self) -> None:
        """Ends the search, which would keep all that it has met alive in a reference cycle."""
        self._search.close()
        self._links.clear()

    def _walk(self) -> Generator[bool, None, None]:
        """Fills `_links` breadth first, and pauses now and then."""
        levels: dict[int, list[Any]] = collections.defaultdict(list)
        levels[0] = [sys.modules[name] for name in reversed(self._modules.values())]
        for depth in range(_MAX_DEPTH):
            for index, parent in enumerate(levels.pop(depth, ())):
                for edge, value in _parts(parent):
                    if id(value) in self._links or _leads_nowhere(value):
                        continue
                    self._links[id(value)] = parent, edge
                    indirect = type(value) in (types.FunctionType, *objects.CONTAINERS)
                    levels[depth + (_DETOUR if indirect else 1)].append(value)
                if not index % _BETWEEN_CHECKS:
                    self._budget.check_time()
                    yield True
        yield True


def _parts(parent: Any) -> Iterator[Part]:
    yield from objects.members(parent)
    if objects.is_container(parent):
        yield from objects.items(parent, first=LONG)


def _leads_nowhere(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value))
    ours = ownership.is_ours(str(type(value).__module__))
    plain = not gc.is_tracked(value) and type(value) is not dict
    return plain or ours or issubclass(type(value), types.ModuleType)


def _package_of(value: Any) -> str:
    defines = type(value) is types.FunctionType or issubclass(type(value), type)
    return str((value if defines else type(value)).__module__).partition(".")[0]
