"""What an object refers to, and by which name, found without running any of the user's code."""

import array
import builtins
import collections
import contextvars
import functools
import gc
import io
import itertools
import signal
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..compat import frames
from ..compat.torch_private import MODULE_TABLES, is_torch
from ..support.debug import suppressed
from ..tracing.ownership import is_user_file, is_user_module, is_user_module_name
from .looking import per_type

CONTAINERS = (list, dict, set, frozenset, tuple, collections.deque)
# These grow by rare large reallocations, so they are weighed by what has been written to them.
BUFFERS = (bytearray, array.array, io.BytesIO, io.StringIO)
_HARNESS = ("_pytest", "pluggy", "pytest_memleak", "coverage", "xdist", "execnet")
_GC_HEADER = 16
_HEAP_TYPE = 1 << 9
_TRANSPARENT = {"builtins", "collections", "datetime", "decimal", "numpy", "types", "weakref"}

_CORE = {kind for home in (builtins, types) for kind in vars(home).values() if type(kind) is type}


class Edge(NamedTuple):
    """How an object is reached from its parent."""

    kind: str  # "name" starts a path; "attribute" and "item" go on with it; "" says nothing
    key: Any = None


@per_type
def container_base(kind: Any) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


is_tensor_type = per_type(lambda kind: is_torch(kind, "Tensor"))
_is_module = per_type(lambda kind: is_torch(kind, "nn.Module"))


def is_tensor(value: Any) -> bool:
    return is_tensor_type(type(value))


def length(container: Any) -> int:
    return int(container_base(type(container)).__len__(container))


@per_type
def is_harness(kind: Any) -> bool:
    module = str(getattr(kind, "__module__", ""))
    return module.partition(".")[0] in _HARNESS and not is_user_module_name(module)


@per_type
def is_opaque(kind: Any) -> bool:
    """Whether this is a compiled type, whose objects may own any amount of native memory."""
    compiled = (base for base in kind.__mro__ if not base.__flags__ & _HEAP_TYPE)
    homes = {_home(base) for base in compiled} - _TRANSPARENT
    bound = any(base.__name__ in ("pybind11_object", "nb_object") for base in kind.__mro__)
    # An extension's own heap type, as PyO3 makes, has compiled methods and no source.
    bound |= any(
        base.__flags__ & _HEAP_TYPE
        and type(part) is types.MethodDescriptorType
        and part.__objclass__ is base
        and _home(base) not in (*_TRANSPARENT, "_collections", "itertools", "functools", "_thread")
        for base in kind.__mro__
        for part in vars(base).values()
    )
    return (bound or bool(homes)) and not (is_torch(kind, "Tensor") or is_torch(kind, "Size"))


def _home(kind: type) -> str:
    """An extension's type that names no module claims to be built in."""
    home = str(kind.__module__).partition(".")[0]
    known = (
        kind in _CORE or "iterator" in kind.__name__ or kind.__name__.startswith(("dict_", "hamt"))
    )
    return home if home != "builtins" or known else kind.__name__


def is_boundary(value: Any) -> bool:
    """Library code and pytest's own objects lead everywhere, so a walk stops at them."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        made_by_hand = attributes(value).get("__spec__") is None and "__file__" not in attributes(
            value
        )
        return not (value is signal or is_user_module(value) or made_by_hand)
    if issubclass(kind, type):
        return not is_user_module_name(type.__getattribute__(value, "__module__"))
    return kind is types.CodeType or is_harness(kind)


@per_type
def _measure(kind: Any) -> Callable[[Any], int]:
    """The nearest compiled `__sizeof__`. One in Python, such as a mock's, could do anything."""
    methods = (vars(base).get("__sizeof__") for base in kind.__mro__)
    return next(method for method in methods if type(method) is types.MethodDescriptorType)


def size_of(value: Any) -> int:
    try:
        if type(value) not in BUFFERS:
            size = _measure(type(value))(value) + _GC_HEADER * gc.is_tracked(value)
        elif hasattr(value, "tell"):
            size = 64 + value.tell()
        else:  # while a memoryview of it exists, another thread cannot resize it
            size = 64 + len(value) * getattr(value, "itemsize", 1)
    except Exception:  # such as a closed file
        size = 64
    return -(-size // 16) * 16


def items(container: Any, first: int, last: int) -> Iterator[tuple[Edge, Any]]:
    """The first and the last so many items."""
    base, count = container_base(type(container)), length(container)
    ranges = [(0, count)] if first + last >= count else [(0, first), (count - last, count)]
    for start, stop in ranges:
        if start == stop:
            continue  # skipping to the end of a long container takes a while
        if base is dict:
            for key, value in list(itertools.islice(dict.items(container), start, stop)):
                yield Edge("item", key if type(key) in (str, int) else None), value
                if type(key) is not int:
                    yield Edge("item"), key
        else:
            part = list(itertools.islice(base.__iter__(container), start, stop))
            yield from ((Edge("item", index), value) for index, value in enumerate(part, start))


def members(value: Any) -> Iterator[tuple[Edge, Any]]:
    """All that an object refers to, a container's items aside."""
    kind = type(value)
    if kind is types.FrameType:
        if is_user_file(value.f_code.co_filename):
            yield from _named("name", frames.variables(value))
    elif kind is types.GeneratorType:
        if value.gi_frame and (frames.other_threads_are_readable() or not value.gi_running):
            yield from _named("name", frames.variables(value.gi_frame))
    elif kind is types.FunctionType:
        yield from _function_members(value)
    elif kind is types.MethodType:
        yield Edge("name", "self"), value.__self__
        yield Edge(""), value.__func__
    elif kind is functools.partial:
        yield from _named("name", value.keywords)
        yield from ((Edge(""), part) for part in (value.func, *value.args))
    elif kind is contextvars.ContextVar:
        yield Edge("attribute", "get()"), value.get(None)
    elif value is signal:  # its handlers are kept in C
        for number in signal.Signals:
            yield Edge("name", f"signal.getsignal({number.name})"), signal.getsignal(number)
    elif issubclass(kind, types.ModuleType):
        yield from _named("name", attributes(value))
    elif issubclass(kind, type):
        yield from _named("attribute", dict(vars(value)))
    elif kind not in CONTAINERS:
        yield from _instance_members(value)


def _named(kind: str, table: Mapping[Any, Any]) -> Iterable[tuple[Edge, Any]]:
    return [
        (Edge(kind, name), value)
        for name, value in list(table.items())
        if type(name) is str and not name.startswith(("__", "@"))
    ]


def attributes(value: Any) -> dict[Any, Any]:
    try:
        table = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return table if isinstance(table, dict) else {}


def _function_members(function: types.FunctionType) -> Iterator[tuple[Edge, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with suppressed(ValueError):  # not assigned yet
            yield Edge("name", name), cell.cell_contents
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    yield from _named("name", defaults | (function.__kwdefaults__ or {}))
    yield from _named("attribute", vars(function))


def _instance_members(value: Any) -> Iterator[tuple[Edge, Any]]:
    kind = type(value)
    table = attributes(value)
    found = dict(table)
    for name in MODULE_TABLES if _is_module(kind) else ():
        found.update(found.pop(name, {}))  # as the user writes them
    for name, slot in _slots(kind):
        with suppressed(AttributeError):
            found[name] = slot.__get__(value)
    yield from _named("attribute", found)
    if is_user_module_name(kind.__module__):
        yield Edge("name", kind.__name__), kind
    if not container_base(kind):  # what a compiled type holds, such as an lru_cache's table
        known = {id(table), id(kind), *map(id, table.values())}
        hidden = [part for part in gc.get_referents(value) if id(part) not in known]
        for part in hidden:  # one with attributes of its own must not lend them to its owner
            named = attributes(part) and not callable(part) and not container_base(type(part))
            yield Edge("name", type(part).__name__) if named else Edge(""), part


@per_type
def _slots(kind: Any) -> list[tuple[str, Any]]:
    return [
        (name, slot)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    ]


def follow(parent: Any, edge: Edge) -> Any:
    """What `edge` leads to now."""
    if edge.kind == "item":
        base = container_base(type(parent)) or type(parent)  # or numpy's array of objects
        with suppressed(LookupError, TypeError, AttributeError):
            return (
                dict.get(parent, edge.key) if base is dict else base.__getitem__(parent, edge.key)
            )
        return None
    return next((value for found, value in members(parent) if found == edge), None)
