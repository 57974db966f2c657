"""An object that keeps the growth, and what kind of keeping that is."""

from __future__ import annotations

import types
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..tracing import ownership
from ..tracing.ownership import Place
from ..verdict.shape import Bend
from . import objects, slots, source, tensors
from .diagnosis import Bound, Diagnosis
from .objects import Edge
from .routes import Route
from .snapshot import Snapshot

_STATE_ITEMS = 8  # a few tensors in a tuple or dict are a state, not a history


class Contents(NamedTuple):
    """Plain facts about a holder's value, which still stand when that has died."""

    specimen: dict[str, Any]
    items: int | None  # how many it has
    form: str  # "leaf" or "tensor", "array", "buffer", "dict", or "" for any other

    @classmethod
    def of(cls, value: Any, by_index: bool = False) -> Contents:
        count = objects.length(value) if objects.container_base(type(value)) else None
        forms = {
            "leaf": objects.is_tensor(value) and value.is_leaf,
            "tensor": objects.is_tensor(value),
            "array": issubclass(type(value), np.ndarray) and not by_index,
            "buffer": type(value) in objects.BUFFERS,
            "dict": issubclass(type(value), dict),
        }
        form = next((form for form, holds in forms.items() if holds), "")
        return cls(specimen(value), slots.taken(value) if by_index else count, form)


@dataclass
class Holder:
    """It lasts for several steps, so it refers to none of the user's objects."""

    name: str  # as it is reported
    variable: str  # the path of its heaviest part, to look for in the source
    route: Route
    slots: list[Route]  # to watch for changes: each of its parts
    contents: Contents
    rate: float = 0.0  # bytes a step
    nodes: float = 0.0  # graph nodes a step
    example: dict[str, Any] | None = None  # the heaviest of its new objects
    is_its_example: bool = False  # the holder itself is replaced by a heavier one
    module: str = ""  # that defines its owner
    near: frozenset[int] = frozenset()  # the ids of its owner and of that one's parent
    inside: str | None = None  # the library's class that has it as a private part
    in_library: bool = False
    of_a_test_tool: bool = False
    cause: str = ""  # if it is known already. "opaque": `rate` is only what Python can see
    link: str = ""  # the type of the objects, if they form a chain
    place: Place | None = None  # the guilty line, if it is known without tracing
    bound: Bound | None = None
    keeps_tasks: bool = False  # of asyncio
    keeps_opaque: bool = False  # objects of a compiled type
    nested: bool = False  # the example is no item of it, but a part of one
    fed_elsewhere: bool = False  # it grew only while other threads ran
    swells: bool = False  # it gains bytes, but no items
    by_index: bool = False  # a list whose empty places are being filled
    bend: Bend | None = None  # if `rate` rises

    @classmethod
    def at(cls, snapshot: Snapshot, branch: int, edge: Edge | None, name: str) -> Holder:
        """Describes a branch, or with an `edge` its variable or attribute."""
        above, edge_above = snapshot.links[branch]
        owner, parent = snapshot.branches[branch], snapshot.branches[above]
        route, named_by = snapshot.route(branch).then(edge), owner if edge else parent
        value = objects.follow(owner, edge) if edge else owner
        private = not (edge or edge_above.kind) or name.rpartition(".")[2].startswith("_")
        home = named_by if type(named_by) is types.FunctionType else type(named_by)
        holder = cls(name, name, route, [route], Contents.of(value), module=str(home.__module__))
        holder.near = frozenset((id(owner), id(parent)))
        holder.inside = _library_class(type(named_by)) if private else None
        return holder

    def describe_growth(self, example: Any, kinds: Collection[type]) -> None:
        """Notes the heaviest of its new objects, and the classes of them all."""
        self.example = None if example is None else specimen(example)
        self.is_its_example = example is self.route.find()
        self.keeps_tasks = any(k.__name__ == "Task" and "asyncio" in k.__module__ for k in kinds)
        self.keeps_opaque = any(map(objects.is_opaque, kinds))


def report(case: Diagnosis, holder: Holder, place: Place | None) -> None:
    value, example = holder.route.find(), holder.example or {}
    contents = holder.contents if value is None else Contents.of(value, holder.by_index)
    is_a_number = example.get("type") == "tensor" and not example["shape"]
    added = source.added_name(place) if is_a_number else None
    case.found(
        holder.cause or _cause(holder, contents, added),
        place,
        None if holder.cause == "opaque" else holder.rate,
        holder.name,
        holder.bound,
        count=contents.items,
        value=contents.specimen,
        example=None if holder.is_its_example else holder.example,
        nodes=holder.nodes,
        link=holder.link,
        added=added,
        in_library=holder.in_library,
        of_a_test_tool=holder.of_a_test_tool,
        fed_elsewhere=holder.fed_elsewhere,
        inside=holder.inside,
        swells=holder.swells and contents.items is not None,
        nested=holder.nested,
        is_dict=contents.form == "dict",
    )


def _cause(holder: Holder, contents: Contents, added: str | None) -> str:
    _, count, form = contents
    if holder.keeps_tasks:
        return "tasks"
    is_state = count is None or (count <= _STATE_ITEMS and holder.nodes * 4 > count)
    if holder.nodes and is_state and (holder.example or {}).get("type") == "tensor":
        return "grad" if form == "leaf" else "sum" if added else "graph"
    if form in ("leaf", "tensor", "array"):
        return "growing-tensor"
    if form == "buffer":
        return "buffer"
    return "hooks" if count is not None and holder.variable.endswith("_hooks") else "container"


def _library_class(kind: type) -> str | None:
    """The user cannot clear or bound a private part of an object of such a class."""
    plain = kind.__module__ in ("builtins", "functools")
    if plain or ownership.is_user_module_name(kind.__module__):
        return None
    return f"{kind.__module__}.{kind.__name__}"


def specimen(value: Any) -> dict[str, Any]:
    if issubclass(type(value), np.ndarray):
        return {"type": "numpy array", "shape": list(value.shape), "dtype": str(value.dtype)}
    return tensors.specimen(value) if objects.is_tensor(value) else {"type": type(value).__name__}
