"""Read an expression's value in a frame without running any of the user's code."""

import ast
import collections
import contextlib
import datetime
import enum
import gc
import itertools
import operator
import time
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..compat import frames, torch_private
from ..support.debug import suppressed
from .linear import NONE, SOMETHING, Chance, Reading
from .syntax import called, only_measures

_SIZED = (list, tuple, dict, set, frozenset, collections.deque, range, bytes, bytearray, np.ndarray)
_PLAIN_DESCRIPTORS = (types.MemberDescriptorType, type(vars(Chance)["limit"]))
_CLOCKS = (time.time, time.monotonic, time.perf_counter, datetime.datetime.now)
_PASSES_ON = ("enumerate", "zip", "iter", "reversed", "tqdm", "track", "map", "list")
_DRAWS = {
    *(("random",), ("rand",), ("rand", "1"), ("rand", "()"), ("uniform",)),
    *(("uniform", "0", "1"), ("uniform", "0.0", "1.0")),
}
_MOST_MEMBERS = 1000
_MOST_CHARACTERS = 200
_DEPTH = 3  # of iterators inside each other


class Unknown(Exception):
    pass


class Reader:
    """Functions and properties are not called. They stand for what they last returned."""

    def __init__(self) -> None:
        self.touched: list[int] = []  # the objects that were read from or measured
        self._returned: dict[tuple[types.CodeType, int, object], Any] = {}
        self._scopes: tuple[Any, ...] = ()

    def note_return(self, frame: types.FrameType, value: Any) -> None:
        code, kind = frame.f_code, type(value)
        if kind is str:
            value = value[:_MOST_CHARACTERS]
        elif torch_private.is_torch(kind, "Tensor"):
            value = Unknown  # torch.utils.swap_tensors refuses a tensor that has a weak reference
        elif kind not in (int, float, bool, type(None)):
            try:
                value = weakref.ref(value)
            except TypeError:
                return
        self._returned[code, 0, None] = value
        if 1 <= code.co_argcount <= 2:
            given = frames.variables(frame)
            owner, *key = (given.get(name) for name in code.co_varnames[: code.co_argcount])
            self._returned[code, id(owner), key[0] if key and type(key[0]) is str else None] = value

    @contextlib.contextmanager
    def reading(self, frame: types.FrameType) -> Iterator[None]:
        self._scopes = frames.variables(frame), frame.f_globals, frame.f_builtins
        self.touched = []
        try:
            yield
        finally:
            self._scopes = ()

    def read(self, node: ast.expr, members: bool = False) -> Reading:
        try:
            value = self._value(node)
            return _members(value) if members else _plain(value)
        except (Unknown, LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            return None

    def length(self, node: ast.expr) -> Reading:
        """Of what a `for` goes through."""
        if isinstance(node, ast.Call) and node.args and called(node) in _PASSES_ON:
            return self.length(node.args[called(node) == "map"])
        with suppressed(Unknown, LookupError, TypeError, ValueError, ArithmeticError):
            return self._whole_length(self._value(node))
        return None

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) | ast.NamedExpr(ast.Name(name)):
                for scope in self._scopes:
                    if name in scope:
                        return scope[name]
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Subscript(whole, index):
                return self._item(self._value(whole), self._value(index))
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                return tuple(map(self._value, parts))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() as op, right):
                name = {ast.Mult: "mul"}.get(type(op), type(op).__name__.lower())  # type: ignore[arg-type]
                return getattr(operator, name)(self._number(left), self._number(right))
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power < 64:
                return self._number(left) ** power
            case ast.Call():
                return self._call(node)
        raise Unknown

    def _number(self, node: ast.expr) -> Any:
        if isinstance(value := _plain(self._value(node)), int | float):
            return value
        raise Unknown

    def _attribute(self, owner: Any, name: str) -> Any:
        self.touched.append(id(owner))
        kind = type(owner)
        homes = (owner.__mro__ if issubclass(kind, type) else ()) + kind.__mro__
        try:
            own = {} if issubclass(kind, type) else object.__getattribute__(owner, "__dict__")
        except AttributeError:
            own = {}
        names = [name]
        if name.startswith("__") and not name.endswith("__"):
            names = [f"_{home.__name__.lstrip('_')}{name}" for home in homes]
        for name in names:
            shared = [vars(home)[name] for home in homes if name in vars(home)][:1]
            if shared and type(shared[0]) is property:
                return self._result(shared[0].fget, owner)
            if name in own:
                return own[name]
            if shared:
                plain = type(shared[0]) in _PLAIN_DESCRIPTORS or name in ("maxlen", "shape")
                compiled = type(shared[0]) in (*_PLAIN_DESCRIPTORS, types.GetSetDescriptorType)
                return shared[0].__get__(owner) if plain and compiled else shared[0]
        tables = [own.get(table) for table in torch_private.MODULE_TABLES]
        table: Any
        for table in (owner, *tables):
            if issubclass(type(table), dict) and dict.__contains__(table, name):
                return dict.__getitem__(table, name)
        return self._special(owner, "__getattr__", name)

    def _item(self, whole: Any, index: Any) -> Any:
        self.touched.append(id(whole))
        if type(index) not in (int, str):
            raise Unknown
        if issubclass(type(whole), dict):
            return dict.get(whole, index, Unknown)
        for base in (list, tuple, collections.deque):
            if issubclass(type(whole), base):
                return base.__getitem__(whole, index)
        return self._special(whole, "__getitem__", index if type(index) is str else None)

    def _call(self, node: ast.Call) -> Any:
        name, given = called(node), node.args
        match node.func, given:
            case ast.Name("len"), [whole]:
                return self._len(self._value(whole))
            case ast.Name("<left>"), [source]:
                return _left(self._value(source), _DEPTH)
            case ast.Name("<item>"), [items, ast.Constant(int(index))]:
                return self._nth(items, index)
            case ast.Name("int"), [number]:
                return int(self._number(number))
            case ast.Name("next"), [source]:
                counter = self._value(source)
                if type(counter) is itertools.count:
                    return int(repr(counter)[len("count(") : -1].partition(",")[0]) - 1
                raise Unknown
            case _ if name in ("range", "trange"):
                return range(*map(self._number, given))
            case ast.Name("getattr"), [owner, ast.Constant(str(attribute)), *_]:
                return self._attribute(self._value(owner), attribute)
            case ast.Attribute(owner, "item" | "total_seconds"), []:
                return self._value(owner)
            case ast.Attribute(owner, "get"), [key, *_] if type(self._value(owner)) is dict:
                return self._item(self._value(owner), self._value(key))
            case _ if (
                name in ("random", "rand", "uniform") and (name, *map(ast.unparse, given)) in _DRAWS
            ):
                return Chance(1.0)
        function = self._value(node.func)
        if type(function) is types.BuiltinFunctionType and function in _CLOCKS:
            return function()
        if isinstance(node.func, ast.Attribute) and not given:
            with suppressed(KeyError):
                return self._result(function, self._value(node.func.value))
        return self._result(function, None)

    def _nth(self, items: ast.expr, index: int) -> Any:
        match items:
            case ast.Call(ast.Attribute(table, "items" | "values" as view), []):
                every = getattr(dict, view)(self._value(table))
            case _:
                every = self._value(items)
                if type(every) not in (list, tuple, dict, set, range):
                    raise Unknown
        return [*itertools.islice(every, index + 1)][index]

    def _len(self, whole: Any) -> int:
        self.touched.append(id(whole))
        for base in _SIZED:
            if issubclass(type(whole), base):
                return int(base.__len__(whole))
        if torch_private.is_torch(type(whole), "Tensor"):
            with torch_private.without_overrides():
                return int(whole.shape[0])
        with suppressed(Unknown, KeyError):
            return int(self._special(whole, "__len__", None))
        return _loader_length(whole)

    def _whole_length(self, iterable: Any) -> int:
        with suppressed(Unknown):
            return self._len(iterable)
        return self._len(self._attribute(iterable, "iterable"))  # a progress bar

    def _special(self, owner: Any, name: str, key: object) -> Any:
        found = (vars(home)[name] for home in type(owner).__mro__ if name in vars(home))
        return self._result(next(found, None), owner, key)

    def _result(self, function: Any, owner: Any, key: object = None) -> Any:
        if type(function) in (types.MethodType, staticmethod, classmethod):
            function = function.__func__
        if type(function) is not types.FunctionType:
            raise Unknown
        value = self._returned[function.__code__, 0 if owner is None else id(owner), key]
        if value is Unknown or (type(value) is weakref.ref and (value := value()) is None):
            raise Unknown
        return value


def _plain(value: Any) -> Reading:
    kind = type(value)
    if value is Unknown:
        return None
    if kind in (int, float, bool, Chance):
        return value  # type: ignore[no-any-return]
    if value is None:
        return NONE
    if issubclass(kind, str):
        start = str.__getitem__(value, slice(_MOST_CHARACTERS))
        return start and f"={start}"
    if issubclass(kind, enum.Enum):
        return f"#{id(value)}"
    if issubclass(kind, np.integer | np.floating | np.bool_):
        return _plain(np.generic.item(value))
    if kind in (datetime.datetime, datetime.timedelta):
        return value.timestamp() if kind is datetime.datetime else value.total_seconds()  # type: ignore[no-any-return]
    if torch_private.is_torch(kind, "Tensor"):
        with torch_private.without_overrides():  # reading a GPU's would wait for it
            plain = kind is torch_private.loaded().Tensor and value.is_cpu and value.numel() == 1
            return _plain(value.item()) if plain and not value.requires_grad else None
    if kind in _SIZED[:-1]:
        return len(value)
    tested = any(name in vars(home) for home in kind.__mro__ for name in ("__bool__", "__len__"))
    return None if tested else SOMETHING


def _members(value: Any) -> Reading:
    if type(value) is range:
        return value
    for base in (list, tuple, dict, set, frozenset):
        if issubclass(type(value), base) and base.__len__(value) <= _MOST_MEMBERS:
            members = [*base.__iter__(value)]
            return frozenset(members) if all(type(m) is int for m in members) else None
    return None


def _loader_length(loader: Any) -> int:
    """torch's own samplers are asked, as they ask the dataset nothing that they have not before.

    Any other is asked only if its source shows that this changes nothing. Some draw a whole epoch
    of random numbers to count their batches.
    """
    is_loader = torch_private.is_torch(type(loader), "utils.data.DataLoader")
    if not (is_loader or torch_private.is_loader_iterator(loader)):
        raise Unknown
    samplers = [torch_private.loader_batch_sampler(loader)]
    for sampler in samplers:
        method = getattr(type(sampler), "__len__", None)
        if type(method) is types.FunctionType:
            if not (method.__module__.startswith("torch.") or only_measures(method.__code__)):
                raise Unknown
            inner = getattr(sampler, "__dict__", {})
            samplers += (inner[name] for name in ("sampler", "batch_sampler") if name in inner)
    return len(samplers[0])


def _left(source: Any, depth: int) -> int:
    """The items that an iterator has yet to give."""
    kind = type(source)
    if torch_private.is_loader_iterator(source):
        return _loader_length(source) - int(torch_private.loader_position(source))
    if kind.__module__ in ("builtins", "collections") and hasattr(kind, "__length_hint__"):
        return operator.length_hint(source)
    wraps = kind in (enumerate, zip, map, tuple, types.GeneratorType, itertools.islice)
    for part in gc.get_referents(source) if wraps and depth else ():
        with suppressed(Unknown):
            return _left(part, depth - 1)
    raise Unknown
