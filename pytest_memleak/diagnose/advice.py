"""Say what a holder holds, and the fix that fits."""

from __future__ import annotations

import collections
import linecache
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import text
from . import objects, tensors
from .case import Case, Place
from .objects import Edge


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
    opaque: bool = False  # its example is a compiled object, so `rate` is only what Python sees
    link: str = ""  # the type of the objects, if they form a chain
    place: Place | None = None  # the guilty line, if it is known without tracing
    of_optimizer: bool = False  # it is an optimizer's state

    @property
    def value(self) -> Any:
        return objects.follow(self.owner, self.edge) if self.edge else self.owner

    @property
    def bounded(self) -> bool:
        return type(self.owner) is collections.deque and self.owner.maxlen is not None


def report(case: Case, holder: Holder, place: Place | None) -> None:
    code = linecache.getline(*place) if place else ""
    kind, holds, fix = _explain(holder, code)
    if case.fragmented:
        kind = "fragmentation"
        holds += ": small allocations, each of which pins the free space around it"
        fix = "Write them into one tensor allocated beforehand, or keep plain Python numbers."
    nameless = " " in holder.name and holder.in_library
    subject = holder.name[0].upper() + holder.name[1:] if nameless else f"`{holder.name}`"
    rate = None if holder.opaque else holder.rate
    case.add(kind, place, f"{subject} {holds}", fix, holder=holder.name, rate=rate)
    if holder.opaque:
        case.likelier_fix = f"{subject} may be what keeps it. If not: "


def _explain(holder: Holder, code: str) -> tuple[str, str, str]:
    value, example = holder.value, holder.example
    count = objects.length(value) if objects.container_base(type(value)) else None
    gains = f"gains {text.size(holder.rate)} a step"
    if holder.opaque:
        return (
            "container",
            f"keeps gaining {_noun(example)}s, whose native memory Python cannot weigh",
            "Let each go once it has been used.",
        )
    if holder.link:
        return (
            "chain",
            f"leads to a chain in which each {holder.link} keeps the one before, and {gains}",
            "Cut the link to objects that you are done with.",
        )
    if holder.of_optimizer:
        return (
            "optimizer",
            f"has state for {count:,} parameters, as this line brings ever new ones, and {gains}",
            "Update the parameter in place, or delete the old one from the optimizer's `state`.",
        )
    # A few tensors in a tuple or dict are a state, not a history.
    is_state = count is None or (count <= 8 and holder.nodes * 4 > count)
    if holder.nodes and is_state and isinstance(example, torch.Tensor):
        added = re.search(r"\+=? *(\w+)\s*(#.*)?$", code)
        fix = "Detach it as you store it, or run under torch.no_grad() if nothing is trained."
        if added and example.dim() == 0:
            fix = f"Add `{added[1]}.item()` or `{added[1]}.detach()` instead."
        if isinstance(value, torch.Tensor) and value.is_leaf:
            fix = "It hangs from `.grad`: set that to None each step, or use torch.autograd.grad."
        nodes = text.number(holder.nodes)
        return "graph", f"holds an autograd graph that gains {nodes} nodes a step", fix
    if isinstance(value, torch.Tensor | np.ndarray):
        return (
            "growing-tensor",
            f"is one {_noun(value)} that gets longer and {gains}",
            "Keep a running total or a window of fixed length, or reset it each epoch.",
        )
    if type(value) in objects.BUFFERS:
        return (
            "buffer",
            f"is a {type(value).__name__} that {gains}",
            "Empty it before you write again, or write to a file.",
        )
    if count is not None and holder.name.endswith("_hooks"):
        return (
            "hooks",
            f"holds {count:,} hooks, with all that they refer to, and {gains}",
            "Register the hook once, or call `.remove()` on the handle that you get.",
        )
    what = f"is a {type(value).__name__}"
    if count is not None:
        what = f"holds {text.plural(count, 'item')}"
    if example is not None and example is not value:
        what += f"{', such as' if count is not None else ' that holds'} {_article(_noun(example))}"
    return "container", f"{what}, and {gains}", _fix(holder, code)


def _fix(holder: Holder, code: str) -> str:
    example = holder.example
    if isinstance(example, torch.Tensor):
        if example.grad_fn is not None:
            return "Store `.item()` or `.detach()`, or run under torch.no_grad(); and clear it."
        if tensors.pinned_by_view(example):
            return "Store a `.clone()`, which lets go of the storage behind the view."
        if "shared memory" in tensors.describe(example):
            return (
                "A worker's batch holds shared memory and a descriptor: keep less, as a `.clone()`."
            )
    if holder.bounded:
        return "It is bounded: raise `max_steps` past its `maxlen`, or make that smaller."
    if holder.in_library:
        return "This line feeds it: do it once, outside the step, or release what it returns."
    if isinstance(holder.value, dict) or "cache" in (holder.name + code).lower():
        return "Bound the cache, as with functools.lru_cache(maxsize=...), or evict old entries."
    return "Clear it each epoch, bound it with deque(maxlen=...), or keep a running figure."


def _noun(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"tensor ({tensors.describe(value)})"
    if isinstance(value, np.ndarray):
        return f"numpy array ({list(value.shape)}, {value.dtype})"
    return f"{type(value).__name__} object"


def _article(noun: str) -> str:
    return f"{'an' if noun[0].lower() in 'aeio' else 'a'} {noun}"
