"""Finds an object again at a later step, without keeping it alive until then."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...probes.collector import objects_but_tuples
from ...support.debug import suppressed
from ...tracing.ownership import running_user_frames
from .. import objects
from ..objects import UNNAMED, Edge

_FRAME_OF = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}
_CAN_BE_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_ITEMS = 100_000  # that are gone through to find one which has no key


@dataclass(frozen=True, eq=False)
class Route:
    """The way to an object: from its parent along an edge, unless there is a shortcut.

    Lists and dicts cannot have weak references, so they are found from an object that can.
    """

    parent: Route | None
    edge: Edge
    identity: int | None  # the id of the object, or None for whatever the edge leads to
    shortcut: Callable[[], Any] | None = None  # it returns None once the object has died

    @classmethod
    def to(cls, value: Any, parent: Route | None = None, edge: Edge = UNNAMED) -> Route:
        """Returns the route to this very object, which `edge` leads to from `parent`."""
        return cls(parent, edge, id(value), _shortcut(value))

    def then(self, edge: Edge | None) -> Route:
        """Returns the route to whatever that variable or item holds at the time."""
        return Route(self, edge, None) if edge else self

    def find(self) -> Any:
        """Returns the object, or None if it cannot be reached any more."""
        return Finder().find(self)


class Finder:
    """Follows routes at one moment. It refers to what it finds, so it must not outlive that."""

    def __init__(self) -> None:
        self._found: dict[Route, Any] = {}
        self._parts: dict[int, dict[int, Any]] = {}

    def find(self, route: Route) -> Any:
        """Returns None if the object cannot be reached any more."""
        if route not in self._found:
            value = route.shortcut() if route.shortcut else None
            self._found[route] = self._from_its_parent(route) if value is None else value
        return self._found[route]

    def _from_its_parent(self, route: Route) -> Any:
        if route.parent is None or (parent := self.find(route.parent)) is None:
            return None
        value = None if route.edge.key is None else objects.follow(parent, route.edge)
        if route.edge.is_variable or route.identity in (None, id(value)):
            return value
        # It has no key, or it has moved to another index.
        if id(parent) not in self._parts:
            self._parts[id(parent)] = {id(part): part for part in _parts_of(parent)}
        return self._parts[id(parent)].get(route.identity, value)


def _parts_of(parent: Any) -> list[Any]:
    if not objects.is_container(parent):
        return [part for _, part in objects.members(parent)]
    return gc.get_referents(parent) if objects.length(parent) <= _MAX_ITEMS else []


def _shortcut(value: Any) -> Callable[[], Any] | None:
    """Returns a function that finds an object without keeping it alive, if there is a way."""
    if type(value) is not types.FrameType:
        with suppressed(TypeError):
            return weakref.ref(value)
        return None
    module = sys.modules.get(str(value.f_globals.get("__name__")))
    if value.f_code.co_name == "<module>" and objects.attributes(module) is value.f_globals:
        return weakref.ref(module)  # It has the same variables, and outlasts the frame.
    # A frame that waits for its next turn is on no stack, but its generator still has it.
    if value.f_code.co_flags & _CAN_BE_SUSPENDED:
        for owner in objects_but_tuples():
            if (name := _FRAME_OF.get(type(owner))) and getattr(owner, name) is value:
                return functools.partial(_frame_of, weakref.ref(owner), name)
    return functools.partial(_running_frame, id(value), value.f_code)


def _frame_of(generator: weakref.ref[Any], name: str) -> Any:
    return getattr(generator(), name, None)


def _running_frame(identity: int, code: types.CodeType) -> Any:
    return next((f for f in running_user_frames() if id(f) == identity and f.f_code is code), None)
