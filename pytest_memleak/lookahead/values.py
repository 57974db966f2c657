"""Reads an expression's value in a frame without running any of the job's code.

`eval` would call properties, `__getitem__` and `__len__`, and any of those may count, draw a random
number or load data. So the syntax tree is interpreted here, and objects are opened with the methods
of their built-in base classes. A function or a property stands for what it last returned.
"""

import ast
import collections
import datetime
import enum
import gc
import itertools
import operator
import time
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..compat import frames, torch_private
from ..support.debug import suppressed
from ..tracing import source
from .conditions import ITEMS_LEFT, NTH_ITEM
from .syntax import called_name, only_calculates


class RandomDraw(NamedTuple):
    """Stands for a random number that is drawn evenly from 0 up to `limit`."""

    limit: float = 1.0


# What is kept of a value. It refers to none of the job's objects. A string stands for a value that
# can only be equal to another or not, and None for one that could not be read.
Reading = int | float | str | RandomDraw | range | frozenset[int] | None
NONE = ""  # the reading of None, and of the empty string
SOMETHING = "?"  # the reading of an object of which we know only that it is true

_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, range, bytes, bytearray)
# The descriptors of `__slots__` and of a named tuple's fields only fetch a stored value.
_FIELD_DESCRIPTORS = (types.MemberDescriptorType, type(vars(RandomDraw)["limit"]))
_HARMLESS_COMPILED_PROPERTIES = ("maxlen", "shape")
_CLOCKS = (time.time, time.monotonic, time.perf_counter, datetime.datetime.now)
# For each function that keeps the length of an iterable, this is the position of that argument.
_ITERABLE_ARGUMENT = {
    **dict.fromkeys(("enumerate", "zip", "iter", "reversed", "tqdm", "track", "list"), 0),
    "map": 1,
}
_ITERATOR_WRAPPERS = (enumerate, zip, map, tuple, types.GeneratorType, itertools.islice)
# For each function that can draw from 0 to 1, these are the arguments with which it does.
_DRAWS_FROM_0_TO_1 = {"random": ("",), "rand": ("", "1", "()"), "uniform": ("", "0, 1", "0.0, 1.0")}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_MAX_EXPONENT = 64  # A higher power could take long to calculate, and is no count of steps.
_MAX_MEMBERS = 1000  # A larger container holds data, and not milestones.
_MAX_CHARACTERS = 200  # This tells modes and names apart, and keeps no long text alive.
_MAX_WRAPPERS = 3  # around an iterator, as in a generator over `enumerate(zip(...))`
_MAX_GETTER_ARGUMENTS = 2  # `self`, and a key
_NOT_KEPT = object()  # A function has returned a value that cannot be referred to.


class _Unreadable(Exception):
    """A value cannot be known without running the job's code."""


# The interpreter meets the errors that the job's own code avoids by its order of evaluation.
_READ_ERRORS = (_Unreadable, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def is_number(reading: Reading) -> bool:
    """Returns True for an int or a float. A bool is none, since it cannot move in a line."""
    return type(reading) in (int, float)


class ReturnedValues:
    """What each traced function has last returned. It keeps none of the job's objects alive."""

    def __init__(self) -> None:
        # The key is the function, the id of its first argument or 0, and its string argument.
        self._values: dict[tuple[types.CodeType, int, object], Any] = {}

    def note(self, frame: types.FrameType, value: Any) -> None:
        """Remembers the value that a frame is returning."""
        code, kind = frame.f_code, type(value)
        if kind is str:
            value = value[:_MAX_CHARACTERS]
        elif torch_private.is_torch(kind, "Tensor"):
            value = _NOT_KEPT  # torch.utils.swap_tensors refuses a tensor with a weak reference.
        elif kind not in (int, float, bool, type(None)):
            try:
                value = weakref.ref(value)
            except TypeError:  # Lists, tuples and dicts cannot be referred to weakly.
                return
        self._values[code, 0, None] = value
        if 1 <= code.co_argcount <= _MAX_GETTER_ARGUMENTS:
            variables = frames.variables(frame)
            owner, *others = (variables.get(name) for name in code.co_varnames[: code.co_argcount])
            key = others[0] if others and type(others[0]) is str else None
            self._values[code, id(owner), key] = value

    def of(self, function: Any, owner: Any = None, key: str | None = None) -> Any:
        """Returns what a function last returned, for this owner and key if they are given.

        Raises KeyError if no such call was seen.
        """
        if type(function) in (types.MethodType, staticmethod, classmethod):
            function = function.__func__
        if type(function) is not types.FunctionType:
            raise _Unreadable
        value = self._values[function.__code__, 0 if owner is None else id(owner), key]
        if type(value) is weakref.ref:
            value = value()
            if value is None:
                raise _Unreadable
        if value is _NOT_KEPT:
            raise _Unreadable
        return value

    def of_method(self, owner: Any, name: str, key: str | None = None) -> Any:
        """Returns what a special method such as `__len__` last returned for an object."""
        methods = (vars(base)[name] for base in type(owner).__mro__ if name in vars(base))
        return self.of(next(methods, None), owner, key)


class Reader:
    """Reads expressions in one frame. It holds the frame's variables, so it must not be kept."""

    def __init__(self, frame: types.FrameType, returned: ReturnedValues) -> None:
        self.touched: list[int] = []  # the ids of the objects that were opened or measured
        self._returned = returned
        self._scopes: tuple[Mapping[str, Any], ...] = (
            frames.variables(frame),
            frame.f_globals,
            frame.f_builtins,
        )

    def read(self, node: ast.expr) -> Reading:
        """Returns the reading of an expression."""
        with suppressed(*_READ_ERRORS):
            return _as_reading(self._value(node))
        return None

    def read_members(self, node: ast.expr) -> Reading:
        """Returns the members of a small container of whole numbers."""
        with suppressed(*_READ_ERRORS):
            return _members(self._value(node))
        return None

    def read_length(self, node: ast.expr) -> Reading:
        """Returns the number of rounds of a `for` over an expression."""
        with suppressed(*_READ_ERRORS):
            if isinstance(node, ast.Call) and called_name(node) in _ITERABLE_ARGUMENT and node.args:
                return self.read_length(node.args[_ITERABLE_ARGUMENT[called_name(node)]])
            iterable = self._value(node)
            with suppressed(_Unreadable):
                return self._length(iterable)
            return self._length(self._attribute(iterable, "iterable"))  # It may be a progress bar.
        return None

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) | ast.NamedExpr(ast.Name(name)):
                return self._variable(name)
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Subscript(container, index):
                return self._item(self._value(container), self._value(index))
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return tuple(map(self._value, items))
            case ast.Call():
                return self._call(node)
        return self._arithmetic(node)

    def _variable(self, name: str) -> Any:
        for scope in self._scopes:
            if name in scope:
                return scope[name]
        raise _Unreadable

    def _arithmetic(self, node: ast.expr) -> Any:
        """Calculates inside a leaf, as for the index in `history[step - 1]`."""
        match node:
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](self._number(left), self._number(right))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if power < _MAX_EXPONENT:
                return self._number(base) ** power
        raise _Unreadable

    def _number(self, node: ast.expr) -> Any:
        if isinstance(reading := _as_reading(self._value(node)), int | float):
            return reading
        raise _Unreadable

    def _attribute(self, owner: Any, name: str) -> Any:
        """Looks an attribute up in the order in which Python would."""
        self.touched.append(id(owner))
        classes, own = _classes_of(owner), _instance_dict(owner)
        for stored_name in _stored_names(name, classes):
            inherited = [vars(base)[stored_name] for base in classes if stored_name in vars(base)]
            if inherited and type(inherited[0]) is property:
                return self._returned.of(inherited[0].fget, owner)
            if stored_name in own:
                return own[stored_name]
            if inherited:
                return _class_attribute(inherited[0], owner, stored_name)
        # A `__getattr__` mostly looks in one of these, as those of a config and of nn.Module do.
        tables: list[Any] = [owner, *map(own.get, torch_private.MODULE_TABLES)]
        for table in tables:
            if issubclass(type(table), dict) and dict.__contains__(table, name):
                return dict.__getitem__(table, name)
        return self._returned.of_method(owner, "__getattr__", name)

    def _item(self, container: Any, index: Any) -> Any:
        self.touched.append(id(container))
        if type(index) not in (int, str):
            raise _Unreadable
        if issubclass(type(container), dict):
            if not dict.__contains__(container, index):  # A defaultdict would add the key.
                raise _Unreadable
            return dict.__getitem__(container, index)
        for base in (list, tuple, collections.deque):
            if issubclass(type(container), base):
                return base.__getitem__(container, index)
        key = index if type(index) is str else None
        return self._returned.of_method(container, "__getitem__", key)

    def _length(self, container: Any) -> int:
        self.touched.append(id(container))
        for base in (*_CONTAINERS, np.ndarray):
            if issubclass(type(container), base):
                return int(base.__len__(container))
        if torch_private.is_torch(type(container), "Tensor"):
            with torch_private.without_overrides():
                return int(container.shape[0])
        with suppressed(_Unreadable, KeyError):
            return int(self._returned.of_method(container, "__len__"))
        return _loader_length(container)

    def _call(self, node: ast.Call) -> Any:
        """Returns the result of a call of a builtin, or of one of the names in `conditions`."""
        match node.func, node.args:
            case ast.Name("len"), [container]:
                return self._length(self._value(container))
            case ast.Name("int"), [number]:
                return int(self._number(number))
            case ast.Name("next"), [iterator]:
                return _last_count(self._value(iterator))
            case ast.Name("getattr"), [owner, ast.Constant(str(attribute)), *_]:
                return self._attribute(self._value(owner), attribute)
            case ast.Name(name), [iterator] if name == ITEMS_LEFT:
                return _items_left(self._value(iterator), _MAX_WRAPPERS)
            case ast.Name(name), [items, ast.Constant(int(index))] if name == NTH_ITEM:
                return self._nth_item(items, index)
        return self._library_call(node)

    def _library_call(self, node: ast.Call) -> Any:
        """Returns the result of a call that is known by its name, whichever library it is from."""
        name = called_name(node)
        if name in ("range", "trange"):
            return range(*map(self._number, node.args))
        if name in _DRAWS_FROM_0_TO_1:
            arguments = ", ".join(map(ast.unparse, node.args))
            if arguments in _DRAWS_FROM_0_TO_1[name]:
                return RandomDraw()
        match node.func, node.args:
            case ast.Attribute(owner, "item" | "total_seconds"), []:
                return self._value(owner)  # Its reading is that number.
            case ast.Attribute(owner, "get"), [key, *_] if type(self._value(owner)) is dict:
                return self._item(self._value(owner), self._value(key))
        return self._other_call(node)

    def _other_call(self, node: ast.Call) -> Any:
        """Returns the time for a clock, and for any other function what it last returned."""
        function = self._value(node.func)
        if type(function) is types.BuiltinFunctionType and function in _CLOCKS:
            return function()
        if isinstance(node.func, ast.Attribute) and not node.args:
            with suppressed(KeyError):  # It may be a module's function, and no method.
                return self._returned.of(function, owner=self._value(node.func.value))
        return self._returned.of(function)

    def _nth_item(self, items: ast.expr, index: int) -> Any:
        match items:
            case ast.Call(ast.Attribute(table, "items" | "values" as view), []):
                iterable = getattr(dict, view)(self._value(table))
            case _:
                iterable = self._value(items)
                if type(iterable) not in (list, tuple, dict, set, range):
                    raise _Unreadable
        return list(itertools.islice(iterable, index + 1))[index]


def _classes_of(owner: Any) -> tuple[type, ...]:
    """Returns the classes in which an attribute of `owner` is looked for, in order."""
    own_bases: tuple[type, ...] = owner.__mro__ if issubclass(type(owner), type) else ()
    return own_bases + type(owner).__mro__


def _instance_dict(owner: Any) -> Mapping[str, Any]:
    attributes: Mapping[str, Any] = {}
    if not issubclass(type(owner), type):
        with suppressed(AttributeError):
            attributes = object.__getattribute__(owner, "__dict__")
    return attributes


def _stored_names(name: str, classes: tuple[type, ...]) -> list[str]:
    """Returns the names that an attribute may have. Python stores `__x` as `_Class__x`."""
    if name.startswith("__") and not name.endswith("__"):
        return [f"_{base.__name__.lstrip('_')}{name}" for base in classes]
    return [name]


def _class_attribute(found: Any, owner: Any, name: str) -> Any:
    """Returns what a class's attribute gives for an object, if that runs no code of the job's."""
    is_harmless_property = (
        type(found) is types.GetSetDescriptorType and name in _HARMLESS_COMPILED_PROPERTIES
    )
    if is_harmless_property or type(found) in _FIELD_DESCRIPTORS:
        return found.__get__(owner)
    return found


def _as_reading(value: Any) -> Reading:
    kind = type(value)
    reading: Reading
    if kind in (int, float, bool, RandomDraw):
        reading = value
    elif value is None:
        reading = NONE
    elif issubclass(kind, str):
        start = str.__getitem__(value, slice(_MAX_CHARACTERS))
        reading = f"={start}" if start else NONE
    elif issubclass(kind, enum.Enum):
        reading = f"#{id(value)}"
    elif kind in _CONTAINERS:
        reading = len(value)  # This has the container's truth, and shows when that will change.
    else:
        reading = _object_as_reading(value)
    return reading


def _object_as_reading(value: Any) -> Reading:
    kind = type(value)
    if issubclass(kind, np.integer | np.floating | np.bool_):
        return _as_reading(np.generic.item(value))
    if kind is datetime.datetime:
        return float(value.timestamp())
    if kind is datetime.timedelta:
        return float(value.total_seconds())
    if torch_private.is_torch(kind, "Tensor"):
        with torch_private.without_overrides():
            # To read a tensor on a GPU would wait for all the work that is queued there.
            is_plain = kind is torch_private.loaded().Tensor and value.is_cpu
            is_a_number = is_plain and value.numel() == 1 and not value.requires_grad
            return _as_reading(value.item()) if is_a_number else None
    may_be_false = any("__bool__" in vars(b) or "__len__" in vars(b) for b in kind.__mro__)
    return None if may_be_false else SOMETHING


def _members(container: Any) -> Reading:
    if type(container) is range:
        return container
    for base in (list, tuple, dict, set, frozenset):
        if issubclass(type(container), base) and base.__len__(container) <= _MAX_MEMBERS:
            members = list(base.__iter__(container))
            return frozenset(members) if all(type(m) is int for m in members) else None
    return None


def _last_count(counter: Any) -> int:
    """Returns the number that an `itertools.count` last gave. Only its repr shows its state."""
    if type(counter) is not itertools.count:
        raise _Unreadable
    upcoming = repr(counter).removeprefix("count(").removesuffix(")").partition(",")[0]
    return int(upcoming) - 1


def _items_left(iterator: Any, max_wrappers: int) -> int:
    """Returns the number of items that an iterator has yet to give."""
    kind = type(iterator)
    if torch_private.is_loader_iterator(iterator):
        return _loader_length(iterator) - int(torch_private.loader_position(iterator))
    if kind.__module__ in ("builtins", "collections") and hasattr(kind, "__length_hint__"):
        return operator.length_hint(iterator)
    if max_wrappers and kind in _ITERATOR_WRAPPERS:
        for inner in gc.get_referents(iterator):
            with suppressed(_Unreadable):
                return _items_left(inner, max_wrappers - 1)
    raise _Unreadable


def _loader_length(loader: Any) -> int:
    """Returns the number of batches of a DataLoader or of its iterator, by asking its sampler.

    torch's own samplers ask the dataset nothing that they have not asked before. Any other sampler
    is asked only if its source shows that this changes nothing, because some draw a whole epoch of
    random numbers to count their batches.
    """
    is_loader = torch_private.is_torch(type(loader), "utils.data.DataLoader")
    if not (is_loader or torch_private.is_loader_iterator(loader)):
        raise _Unreadable
    samplers = [torch_private.loader_batch_sampler(loader)]
    for sampler in samplers:  # The list grows by the samplers that each one wraps.
        method = getattr(type(sampler), "__len__", None)
        if type(method) is types.FunctionType:
            if not (method.__module__.startswith("torch.") or _only_measures(method.__code__)):
                raise _Unreadable
            own = getattr(sampler, "__dict__", {})
            samplers.extend(own[name] for name in ("sampler", "batch_sampler") if name in own)
    return len(samplers[0])


def _only_measures(code: types.CodeType) -> bool:
    """Returns True if a function only calculates with lengths, and so changes nothing."""
    definition = source.definition(code)
    if definition is None:
        return False
    raised = {node.exc for node in ast.walk(definition) if isinstance(node, ast.Raise)}
    return all(
        node in raised or called_name(node) in ("len", "isinstance") or only_calculates(node)
        for node in ast.walk(definition)
    )
