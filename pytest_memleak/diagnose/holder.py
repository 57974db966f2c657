"""An object that keeps the growth, and what kind of keeping that is."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..trend.shape import Bend
from . import objects, slots, source, tensors, tracing
from .case import Bound, Case, Place
from .objects import Edge

_STATE_ITEMS = 8  # a few tensors in a tuple or dict are a state, not a history


@dataclass
class Holder:
    name: str
    owner: Any
    edge: Edge | None  # the owner's variable or attribute; None for the owner itself
    rate: float  # bytes a step
    nodes: float  # graph nodes a step
    example: Any  # the heaviest of its new objects
    slots: list[tuple[Any, Edge | None]] = field(default_factory=list)
    in_library: bool = False
    cause: str = ""  # if it is known already. "opaque": `rate` is only what Python can see
    link: str = ""  # the type of the objects, if they form a chain
    place: Place | None = None  # the guilty line, if it is known without tracing
    parent: Any = None  # of the owner
    bound: Bound | None = None
    kinds: frozenset[type] = frozenset()  # of its new objects
    nested: bool = False  # the example is no item of it, but a part of one
    hidden: bool = False  # its parent has no name for it
    fed_elsewhere: bool = False  # it grew only while other threads ran
    swells: bool = False  # it gains bytes, but no items
    by_index: bool = False  # a list whose empty places are being filled
    bend: Bend | None = None  # if `rate` rises

    @property
    def value(self) -> Any:
        return objects.follow(self.owner, self.edge) if self.edge else self.owner


def report(case: Case, holder: Holder, place: Place | None) -> None:
    value, example = holder.value, holder.example
    count = objects.length(value) if objects.container_base(type(value)) else None
    count = slots.taken(value) if holder.by_index else count
    added = source.added_name(place) if objects.is_tensor(example) and not example.dim() else None
    case.found(
        holder.cause or _cause(holder, count, added),
        place,
        None if holder.cause == "opaque" else holder.rate,
        holder.name,
        holder.bound,
        count=count,
        value=_specimen(value),
        example=None if example is None or example is value else _specimen(example),
        nodes=holder.nodes,
        link=holder.link,
        added=added,
        in_library=holder.in_library,
        fed_elsewhere=holder.fed_elsewhere,
        inside=_library_object(holder),
        swells=holder.swells and count is not None,
        nested=holder.nested,
        is_dict=isinstance(value, dict),
    )


def _cause(holder: Holder, count: int | None, added: str | None) -> str:
    value = holder.value
    if any(kind.__name__ == "Task" and "asyncio" in kind.__module__ for kind in holder.kinds):
        return "tasks"
    is_state = count is None or (count <= _STATE_ITEMS and holder.nodes * 4 > count)
    if holder.nodes and is_state and objects.is_tensor(holder.example):
        return "grad" if objects.is_tensor(value) and value.is_leaf else "sum" if added else "graph"
    if objects.is_tensor(value) or (isinstance(value, np.ndarray) and not holder.by_index):
        return "growing-tensor"
    if type(value) in objects.BUFFERS:
        return "buffer"
    return "hooks" if count is not None and holder.name.endswith("_hooks") else "container"


def _library_object(holder: Holder) -> str | None:
    """The type that has the holder as a private part, which its user cannot clear or bound."""
    kind = type(holder.owner if holder.edge else holder.parent)
    private = holder.hidden or holder.name.rpartition(".")[2].startswith("_")
    theirs = not tracing.is_user_module_name(kind.__module__)
    plain = kind.__module__ in ("builtins", "functools")
    return f"{kind.__module__}.{kind.__name__}" if private and theirs and not plain else None


def _specimen(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"type": "numpy array", "shape": list(value.shape), "dtype": str(value.dtype)}
    return tensors.specimen(value) if objects.is_tensor(value) else {"type": type(value).__name__}
