"""Turn results into plain JSON values and back, checking every type on the way in."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

from .errors import MemleakError

T = TypeVar("T")
_LARGEST = 1e100  # far from overflowing in any sum or product that a report makes


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: encode(item) for name, item in vars(value).items()}
    if isinstance(value, tuple):
        return list(value) if value and type(value[0]) is int else [encode(v) for v in value]
    return value


def decode(kind: type[T], value: Any, where: str = "result") -> T:
    """Build a dataclass. Unknown keys are ignored, so a later release may add some."""
    return typing.cast(T, _decode(kind, value, where))


@functools.cache
def _fields(kind: Any) -> tuple[dict[str, Any], list[str]]:
    required = [
        f.name
        for f in dataclasses.fields(kind)
        if f.default is dataclasses.MISSING and f.default_factory is dataclasses.MISSING
    ]
    return typing.get_type_hints(kind), required


def _decode(kind: Any, value: Any, where: str) -> Any:
    number = type(value) is int or (type(value) is float and kind is not Any)
    if number and not abs(value) < _LARGEST:
        raise MemleakError(f"{where} cannot be {value!r:.40}: it is out of range")
    if kind is float and type(value) in (int, float):
        return value
    if kind is Any or (kind is type(value) and kind is not float):
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        if set(map(type, value)) == {arguments[0]} and (
            arguments[0] is not int or max(map(abs, value)) < _LARGEST
        ):
            return tuple(value)
        return tuple(_decode(arguments[0], v, f"{where}[{i}]") for i, v in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {k: _decode(arguments[1], v, f"{where}.{k}") for k, v in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints, required = _fields(typing.cast(Any, kind))
        for name in required:
            if name not in value:
                raise MemleakError(f"{where} has no {name!r}")
        return kind(
            **{k: _decode(hints[k], v, f"{where}.{k}") for k, v in value.items() if k in hints}
        )
    raise MemleakError(f"{where} cannot be {value!r:.40}")
