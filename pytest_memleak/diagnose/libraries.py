"""Containers inside libraries, which a walk from the user's code does not reach."""

import collections
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Collection, Generator, Iterator
from typing import Any, NamedTuple

from ..probes.collector import objects_but_tuples
from ..tracing.ownership import is_user_file, is_user_module_name
from . import objects
from .diagnosis import Diagnosis
from .naming import Link
from .objects import Edge
from .routes import Route
from .snapshot import WIDE, Root

# After hundreds of steps a leaking container is at least this long.
_LEAST_LENGTH = 8
_PART = 50_000
_MOST_GENERATORS = 1000
# What these keep while they repeat a test is not the user's growth.
_TEST_TOOLS = {"hypothesis", "_pytest", "pluggy", "coverage", "xdist"}
_DETOUR = 3  # attributes that are easier to read than one closure or one item of a container
_MOST_DEPTH = 16  # in attributes
_BETWEEN_CHECKS = 256  # objects, after which the search looks at the clock and at its goal
_GROWABLE = {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}
# Half of all references start at these, and they hold a container only through a cell or a dict.
_CODE = {
    *(types.FunctionType, types.GenericAlias, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, property),
}


def everything(case: Diagnosis) -> Iterator[list[Any]]:
    """The objects that the collector knows, in parts between which time may run out."""
    case.check_time()
    found = objects_but_tuples()
    while found:
        case.check_time()
        yield found[-_PART:]
        del found[-_PART:]


class ContainerLengths:
    """The length of every container that could be a leak, to see later which have grown."""

    def __init__(self, case: Diagnosis | None) -> None:
        """Without a case it is empty."""
        self.lengths: dict[int, int] = {}  # by id
        self.grown: set[int] = set()
        self._case = case
        self._generators: list[weakref.ref[Any]] = []
        for part in everything(case) if case else ():
            self.lengths |= {id(o): len(o) for o in _containers(part)}
            self._generators += (
                weakref.ref(o)
                for o in part
                if type(o) is types.GeneratorType and is_user_file(o.gi_code.co_filename)
            )
        self.lengths.pop(id(self.lengths), None)  # from Python 3.14 on, it has found itself
        self.lengths.pop(id(self._generators), None)
        del self._generators[_MOST_GENERATORS:]

    def generators(self) -> list[Root]:
        """Returns the user's own, though only a library may refer to them, as to a dataset's."""
        return [(Edge(""), found) for reference in self._generators if (found := reference())]

    def find_grown(self, known: Collection[int]) -> list[Root]:
        """Returns the containers that have grown since the census, but for those that are known."""
        self.grown = self.lengths.keys() - known
        roots = self.find_again()
        self.grown = {id(root) for _, root in roots}
        return roots

    def find_again(self) -> list[Root]:
        parts = everything(self._case) if self._case and self.grown else ()
        found = {
            id(o): o
            for part in parts
            for o in _containers(part)
            if id(o) in self.grown and len(o) > self.lengths[id(o)]
        }
        return [(Edge("name", f"<{key:#x}>"), container) for key, container in found.items()]


def _containers(part: list[Any]) -> Iterator[Any]:
    part = [o for o in part if type(o) not in _CODE]
    # A dict of plain values is not tracked by the collector, but its owner is.
    dicts = [o for o in gc.get_referents(*part) if type(o) is dict]
    candidates = itertools.chain(part, itertools.filterfalse(gc.is_tracked, dicts))
    return (o for o in candidates if type(o) in _GROWABLE and len(o) >= _LEAST_LENGTH)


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
    def is_a_test_tools(self) -> bool:
        """Whether it begins in a test tool's module, and passes through no one else's objects."""
        homes = {_home(parent) for parent, _ in self.links[1:]} - sys.stdlib_module_names
        theirs = {self.module.partition(".")[0], *homes} <= _TEST_TOOLS
        return theirs and not is_user_module_name(self.module)


class Addresses:
    """Searches from all modules at once for the shortest way, and only as far as it is asked to.

    The same program gives the same address on every run, so `allow` can name it.
    """

    def __init__(self, case: Diagnosis) -> None:
        self._case = case
        self._modules = {
            id(module): name
            for name, module in reversed(list(sys.modules.items()))
            if issubclass(type(module), types.ModuleType) and not name.startswith("pytest_memleak")
        }
        self._links: dict[int, Link] = {}
        self._search = self._walk()

    def of(self, value: Any) -> Address | None:
        while id(value) not in self._links:
            if not next(self._search, False):
                return None
        links = [self._links[id(value)]]
        while id(links[0][0]) not in self._modules:
            links.insert(0, self._links[id(links[0][0])])
        return Address(self._modules[id(links[0][0])], links)

    def close(self) -> None:
        """The search refers to this object in a cycle, and through it to all that it has met."""
        self._search.close()

    def _walk(self) -> Generator[bool, None, None]:
        levels: dict[int, list[Any]] = collections.defaultdict(list)
        levels[0] = [sys.modules[name] for name in reversed(self._modules.values())]
        for depth in range(_MOST_DEPTH):
            for index, parent in enumerate(levels.pop(depth, ())):
                for edge, value in _parts(parent):
                    if id(value) in self._links or _leads_nowhere(value):
                        continue
                    self._links[id(value)] = parent, edge
                    indirect = type(value) in (types.FunctionType, *objects.CONTAINERS)
                    levels[depth + (_DETOUR if indirect else 1)].append(value)
                if not index % _BETWEEN_CHECKS:
                    self._case.check_time()
                    yield True
        yield True


def _parts(parent: Any) -> Iterator[tuple[Edge, Any]]:
    yield from objects.members(parent)
    if objects.container_base(type(parent)):
        yield from objects.items(parent, WIDE, 0)


def _leads_nowhere(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value))
    ours = str(type(value).__module__).startswith("pytest_memleak")
    plain = not gc.is_tracked(value) and type(value) is not dict
    return plain or ours or issubclass(type(value), types.ModuleType)


def _home(value: Any) -> str:
    defines = type(value) is types.FunctionType or issubclass(type(value), type)
    return str((value if defines else type(value)).__module__).partition(".")[0]
