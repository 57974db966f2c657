"""Looks at the user's objects without running their code or making any of them live longer.

An object is asked nothing: its class is read with `type`, and its contents through the built-in
base class or the collector. A search may refer to such objects only between two steps, inside
`undisturbed`. From one step to the next it keeps ids, plain facts and routes.
"""

import array
import builtins
import collections
import contextlib
import contextvars
import functools
import gc
import io
import itertools
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from ..compat import frames
from ..compat.torch_private import MODULE_TABLES, is_torch, without_overrides
from ..support import debug
from ..support.unpatched import time
from ..tracing import ownership

T = TypeVar("T")
EdgeKind = Literal["name", "attribute", "item", "unnamed"]

CONTAINERS = (list, dict, set, frozenset, tuple, collections.deque)
# These grow by rare large reallocations, so they are weighed by what has been written to them.
BUFFERS = (bytearray, array.array, io.BytesIO, io.StringIO)
LRU_CACHE = type(functools.lru_cache(print))

# Longer than most walks take. A thread that waits for the interpreter gets it after this long.
_PAUSE_SECONDS = 1.0
_GC_HEADER_BYTES = 16
_ALIGNMENT = 16  # of the blocks that Python's allocator hands out
_BARE_OBJECT_BYTES = 64  # for a buffer without its data, or an object that cannot be measured
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
# The compiled types of these modules own no memory that their `__sizeof__` leaves out.
_TRANSPARENT = {"builtins", "collections", "datetime", "decimal", "numpy", "types", "weakref"}
_TRANSPARENT_HEAP_TYPES = {*_TRANSPARENT, "_collections", "itertools", "functools", "_thread"}
_CORE_TYPES = {
    kind for module in (builtins, types) for kind in vars(module).values() if type(kind) is type
}

_type_caches: list[Any] = []


class Edge(NamedTuple):
    """How an object is reached from its parent.

    A "name" is a variable, and starts a path such as `model.layers[0]`. An "attribute" or an "item"
    continues one. An "unnamed" edge adds nothing to it.
    """

    kind: EdgeKind
    key: Any = None

    @property
    def is_variable(self) -> bool:
        """Whether it is a variable or an attribute, to which code assigns by name."""
        return self.kind in ("name", "attribute")


UNNAMED = Edge("unnamed")
Part = tuple[Edge, Any]  # an edge, and the object that it leads to
Link = tuple[Any, Edge]  # an object, and an edge that leads on from it


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Holds off the collector and the other threads, for a walk over the user's objects.

    What another thread dropped meanwhile would live on through the walk. And the walk's own
    allocations would set off collections, which move the job's young objects to a generation
    that is seldom collected.
    """
    with contextlib.ExitStack() as stack:
        if threading.active_count() > 1:
            usual = sys.getswitchinterval()
            stack.callback(time.sleep, 0)  # so that no thread waits out the long interval
            stack.callback(sys.setswitchinterval, usual + 1e-9)  # Python rounds it down
            sys.setswitchinterval(max(usual, _PAUSE_SECONDS))
            time.sleep(min(2 * usual, _PAUSE_SECONDS))  # a thread that waits already has its turn
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(forget_types)
        stack.enter_context(without_overrides())
        yield


def _per_type(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Caches a function of a class until `forget_types`."""
    cached = functools.cache(function)
    _type_caches.append(cached)
    return cached


def forget_types() -> None:
    """Lets go of the classes that have been looked at, since a job may drop its classes."""
    for cache in _type_caches:
        cache.cache_clear()


@_per_type
def container_base(kind: Any) -> Any:
    """Returns the built-in container that a class derives from, or None."""
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def is_container(value: Any) -> bool:
    return container_base(type(value)) is not None


@_per_type
def is_tensor_type(kind: Any) -> bool:
    return is_torch(kind, "Tensor")


def is_tensor(value: Any) -> bool:
    return is_tensor_type(type(value))


@_per_type
def _is_torch_module(kind: Any) -> bool:
    return is_torch(kind, "nn.Module")


@_per_type
def is_harness(kind: Any) -> bool:
    """Returns True for a class of ours, or of pytest and its like."""
    module = str(getattr(kind, "__module__", ""))
    return ownership.is_ours(module) or ownership.is_test_runner(module)


@_per_type
def is_opaque(kind: Any) -> bool:
    """Returns True for a compiled type, whose objects may own any amount of native memory."""
    if is_tensor_type(kind) or is_torch(kind, "Size"):
        return False
    return any(map(_is_of_an_extension, kind.__mro__))


def _is_of_an_extension(kind: type) -> bool:
    if kind.__name__ in ("pybind11_object", "nb_object"):
        return True
    if not kind.__flags__ & _HEAP_TYPE:
        return _package_of(kind) not in _TRANSPARENT
    # An extension's own heap type, as PyO3 makes, differs from a class by its compiled methods.
    has_compiled_methods = any(
        type(part) is types.MethodDescriptorType and part.__objclass__ is kind
        for part in vars(kind).values()
    )
    return has_compiled_methods and _package_of(kind) not in _TRANSPARENT_HEAP_TYPES


def _package_of(kind: type) -> str:
    """Returns a type's package. For one that only claims to be built in, it returns its name."""
    package, name = str(kind.__module__).partition(".")[0], kind.__name__
    is_core = kind in _CORE_TYPES or "iterator" in name or name.startswith(("dict_", "hamt"))
    return package if package != "builtins" or is_core else name


def is_boundary(value: Any) -> bool:
    """Returns True for library code and the test runner's objects, which would lead everywhere."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        table = attributes(value)
        was_imported = table.get("__spec__") is not None or "__file__" in table
        return was_imported and value is not signal and not ownership.is_user_module(value)
    if issubclass(kind, type):
        return not ownership.is_user_module_name(type.__getattribute__(value, "__module__"))
    return kind is types.CodeType or is_harness(kind)


def size_of(value: Any) -> int:
    """Returns the bytes of one object, without the objects that it refers to."""
    try:
        if type(value) not in BUFFERS:
            size = _compiled_sizeof(type(value))(value)
            size += _GC_HEADER_BYTES if gc.is_tracked(value) else 0
        elif hasattr(value, "tell"):
            size = _BARE_OBJECT_BYTES + value.tell()
        else:  # With a memoryview of it, another thread could not resize it.
            size = _BARE_OBJECT_BYTES + len(value) * getattr(value, "itemsize", 1)
    except Exception as error:  # such as a closed file
        debug.log_suppressed(error)
        size = _BARE_OBJECT_BYTES
    return round_up(size, _ALIGNMENT)


def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


@_per_type
def _compiled_sizeof(kind: Any) -> Callable[[Any], int]:
    """Returns the nearest compiled `__sizeof__`. One in Python, as a mock's, could do anything."""
    methods = (vars(base).get("__sizeof__") for base in kind.__mro__)
    return next(method for method in methods if type(method) is types.MethodDescriptorType)


def length(container: Any) -> int:
    return int(container_base(type(container)).__len__(container))


def values(container: Any) -> Iterator[Any]:
    """Iterates over a container's items, which for a dict are its values."""
    base = container_base(type(container))
    return iter(dict.values(container) if base is dict else base.__iter__(container))


def items(container: Any, first: int = 0, last: int = 0) -> Iterator[Part]:
    """Yields the first and the last so many items of a container, and a dict's keys too."""
    base, count = container_base(type(container)), length(container)
    ranges = [(0, count)] if first + last >= count else [(0, first), (count - last, count)]
    for start, stop in ranges:
        if start == stop:
            continue  # Skipping to the end of a long container takes a while.
        # Each stretch is copied in one compiled call, during which no thread can change it.
        if base is dict:
            for key, value in list(itertools.islice(dict.items(container), start, stop)):
                yield Edge("item", key if type(key) in (str, int) else None), value
                if type(key) is not int:
                    yield Edge("item"), key
        else:
            part = list(itertools.islice(base.__iter__(container), start, stop))
            yield from ((Edge("item", index), value) for index, value in enumerate(part, start))


def attributes(value: Any) -> dict[Any, Any]:
    """Returns an object's `__dict__`, or an empty dict."""
    try:
        table = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return table if isinstance(table, dict) else {}


def members(value: Any) -> Iterator[Part]:
    """Yields all that an object refers to, except for a container's items."""
    kind = type(value)
    if reader := _MEMBER_READERS.get(kind):
        yield from reader(value)
    elif value is signal:  # Its handlers are kept in C.
        for number in signal.Signals:
            yield Edge("name", f"signal.getsignal({number.name})"), signal.getsignal(number)
    elif issubclass(kind, types.ModuleType):
        yield from _named("name", attributes(value))
    elif issubclass(kind, type):
        yield from _named("attribute", dict(vars(value)))
    elif kind not in CONTAINERS:
        yield from _instance_members(value)


def follow(parent: Any, edge: Edge) -> Any:
    """Returns what an edge leads to at this moment, or None."""
    if edge.kind != "item":
        return next((value for found, value in members(parent) if found == edge), None)
    base = container_base(type(parent)) or type(parent)  # or numpy's array of objects
    with debug.suppressed(LookupError, TypeError, AttributeError):
        return dict.get(parent, edge.key) if base is dict else base.__getitem__(parent, edge.key)
    return None


def _named(kind: EdgeKind, table: Mapping[Any, Any]) -> list[Part]:
    """Returns a namespace's entries, but for Python's own and those of pytest's `assert`."""
    return [
        (Edge(kind, name), value)
        for name, value in list(table.items())
        if type(name) is str and (not name.startswith(("__", "@")) or type(value) is LRU_CACHE)
    ]


def _frame_members(frame: types.FrameType) -> Iterator[Part]:
    if ownership.is_user_file(frame.f_code.co_filename):
        yield from _named("name", frames.variables(frame))


def _generator_members(generator: Any) -> Iterator[Part]:
    if generator.gi_frame and (frames.other_threads_are_readable() or not generator.gi_running):
        yield from _named("name", frames.variables(generator.gi_frame))


def _function_members(function: types.FunctionType) -> Iterator[Part]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with debug.suppressed(ValueError):  # It is not assigned yet.
            yield Edge("name", name), cell.cell_contents
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    yield from _named("name", defaults | (function.__kwdefaults__ or {}))
    yield from _named("attribute", vars(function))


def _method_members(method: types.MethodType) -> Iterator[Part]:
    yield Edge("name", "self"), method.__self__
    yield UNNAMED, method.__func__


def _partial_members(partial: Any) -> Iterator[Part]:
    yield from _named("name", partial.keywords)
    yield from ((UNNAMED, part) for part in (partial.func, *partial.args))


def _context_variable_members(variable: Any) -> Iterator[Part]:
    yield Edge("attribute", "get()"), variable.get(None)


# For these exact types, and not for their subclasses.
_MEMBER_READERS: dict[type, Callable[[Any], Iterator[Part]]] = {
    types.FrameType: _frame_members,
    types.GeneratorType: _generator_members,
    types.FunctionType: _function_members,
    types.MethodType: _method_members,
    functools.partial: _partial_members,
    contextvars.ContextVar: _context_variable_members,
}


def _instance_members(value: Any) -> Iterator[Part]:
    kind = type(value)
    table = attributes(value)
    found = dict(table)
    if _is_torch_module(kind):  # Its parameters, buffers and children read as attributes.
        for name in MODULE_TABLES:
            found.update(found.pop(name, {}))
    for name, slot in _slots(kind):
        with debug.suppressed(AttributeError):
            found[name] = slot.__get__(value)
    yield from _named("attribute", found)
    if ownership.is_user_module_name(kind.__module__):
        yield Edge("name", kind.__name__), kind
    if not container_base(kind):  # what a compiled type holds, such as an lru_cache's table
        known = {id(table), id(kind), *map(id, table.values())}
        for part in [part for part in gc.get_referents(value) if id(part) not in known]:
            # A part with attributes of its own starts a path, or they would read as its owner's.
            starts_a_path = attributes(part) and not callable(part) and not is_container(part)
            yield Edge("name", type(part).__name__) if starts_a_path else UNNAMED, part


@_per_type
def _slots(kind: Any) -> list[tuple[str, Any]]:
    return [
        (name, slot)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    ]
