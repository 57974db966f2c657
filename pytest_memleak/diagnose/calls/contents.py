"""Looks a little way into a value, quickly enough to do so at every call."""

import collections
import gc
import itertools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import objects
from ..tensors import Weigher

_MAX_OBJECTS, _MAX_ITEMS = 300, 32  # in all, and of one container
_LEAVES = frozenset((str, bytes, bytearray, float, complex))
_IGNORED = frozenset((int, bool, type(None), types.FrameType, types.BuiltinFunctionType))


class Contents(NamedTuple):
    """The objects near some roots. Each is by its id."""

    values: dict[int, Any]
    parts: dict[int, tuple[int, ...]]  # the ids of what it refers to
    stands_for: dict[int, float]  # how many items it counts as, if its container is long

    def weights(self, device: str) -> dict[int, float]:
        weigher = Weigher(device, max_nodes=0)
        return {key: self.stands_for[key] * weight(v, weigher) for key, v in self.values.items()}


def near(roots: Iterable[Any]) -> Contents:
    """Walks breadth first, but into no module, class or code."""
    found = Contents({}, {}, {})
    pending = collections.deque((root, 1.0) for root in roots)
    while pending and len(found.values) < _MAX_OBJECTS:
        value, scale = pending.popleft()
        kind = type(value)
        if id(value) in found.values or kind in _IGNORED:
            continue
        if kind not in _LEAVES and (issubclass(kind, type | types.ModuleType) or _is_code(value)):
            continue
        found.values[id(value)], found.stands_for[id(value)] = value, scale
        if kind not in _LEAVES:
            parts, each = _parts(value)
            found.parts[id(value)] = tuple(map(id, parts))
            pending += ((part, scale * each) for part in parts)
    return found


def weight(value: Any, weigher: Weigher) -> float:
    if objects.is_tensor(value):
        return weigher.tensor(value)
    return weigher.on_host(objects.size_of(value))


def _is_code(value: Any) -> bool:
    return type(value) is types.CodeType or objects.is_harness(type(value))


def _parts(value: Any) -> tuple[list[Any], float]:
    """Returns what an object refers to, and how many each of those stands for."""
    if objects.is_container(value):
        items = list(itertools.islice(objects.values(value), _MAX_ITEMS))
        each = objects.length(value) / max(len(items), 1)
        if objects.container_base(type(value)) is dict:
            items += itertools.islice(dict.keys(value), _MAX_ITEMS)
        return items, each
    if issubclass(type(value), np.ndarray):
        return [vars(np.ndarray)["base"].__get__(value)], 1.0
    if type(value) is types.FunctionType:
        return list(value.__closure__ or ()), 1.0
    return ([] if objects.is_tensor(value) else gc.get_referents(value)[:_MAX_ITEMS]), 1.0
