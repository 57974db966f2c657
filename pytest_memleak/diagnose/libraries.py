"""Containers inside libraries, which a walk from the user's code does not reach."""

import collections
import gc
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..probes.collector import objects_but_tuples
from . import objects
from .case import Case
from .objects import Edge
from .snapshot import Root
from .tracing import is_user_file

# After hundreds of steps a leaking container is at least this long.
_LEAST_LENGTH = 8
_PART = 50_000
_GROWABLE = {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}
# Half of all references start at these, and they hold a container only through a cell or a dict.
_CODE = {
    *(types.FunctionType, types.GenericAlias, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, property),
}


def everything(case: Case) -> Iterator[list[Any]]:
    """The objects that the collector knows, in parts between which time may run out."""
    case.check_time()
    found = objects_but_tuples()
    while found:
        case.check_time()
        yield found[-_PART:]
        del found[-_PART:]


class Census:
    """The length of every container that could be a leak, to see later which have grown."""

    def __init__(self, case: Case | None) -> None:
        """Without a case it is empty."""
        self.lengths: dict[int, tuple[Any, int]] = {}
        self._roots: dict[int, Root] = {}
        # The user's own, though only a library may refer to them, as with an iterable dataset.
        self.generators: list[Root] = []
        for part in everything(case) if case else ():
            part = [o for o in part if type(o) not in _CODE]
            # A dict of plain values is not tracked by the collector, but its owner is.
            dicts = [o for o in gc.get_referents(*part) if type(o) is dict]
            self.lengths |= {
                id(o): (o, len(o))
                for source in (part, itertools.filterfalse(gc.is_tracked, dicts))
                for o in source
                if type(o) in _GROWABLE and len(o) >= _LEAST_LENGTH
            }
            self.generators += (
                (Edge(""), o)
                for o in part
                if type(o) is types.GeneratorType and is_user_file(o.gi_code.co_filename)
            )
        self.lengths.pop(id(self.lengths), None)  # from Python 3.14 on, it has found itself
        self.lengths.pop(id(self.generators), None)
        del self.generators[1000:]

    def grown(self) -> list[Root]:
        """Those that have grown since the census, the same ones at each later call."""
        if not self._roots:
            self._roots = {
                key: (Edge("name", f"<{type(o).__name__} {key:#x}>"), o)
                for key, (o, length) in self.lengths.items()
                if len(o) > length
            }
        return list(self._roots.values())


def name_of(container: Any) -> str:
    """A dotted name from a module, if there is a short one."""
    level: list[tuple[str, Any]] = [
        (name, module)
        for name, module in list(sys.modules.items())
        if issubclass(type(module), types.ModuleType) and not name.startswith("pytest_memleak")
    ]
    seen: set[int] = set()
    for _ in range(3):
        following = []
        for path, owner in level:
            for edge, value in objects.members(owner):
                name = f"{path}.{edge.key}" if edge.kind else path
                if value is container:
                    return name
                dead_end = type(value) in (
                    types.FunctionType,
                    types.ModuleType,
                    *objects.CONTAINERS,
                )
                if not dead_end and gc.is_tracked(value) and id(value) not in seen:
                    seen.add(id(value))
                    following.append((name, value))
        level = following
    return f"a {type(container).__name__} inside a library"
