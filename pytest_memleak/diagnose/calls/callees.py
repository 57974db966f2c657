"""Finds the name and the file of what an operation calls, without running any of its code."""

import ctypes
import functools
import re
import sys
import types
from typing import Any, NamedTuple

from ...compat.python_private import C_FUNCTION
from ...support.debug import suppressed
from ...support.unpatched import os
from ...tracing import ownership
from .. import objects

MISSING = object()
_COMPILED_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType)
_SHARED_LIBRARY = re.compile(r"\.(so[.\d]*|dylib|pyd|dll)$")
_DEALLOCATOR = 52  # Py_tp_dealloc
_function_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCFunction_GetFunction", ctypes.pythonapi)
)
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


class Callee(NamedTuple):
    """A function, as plain text."""

    name: str
    file: str  # its source or its shared library; empty for one that is built into Python
    symbol: str = ""  # the name of the compiled function, if its library tells

    @property
    def is_foreign(self) -> bool:
        """Whether it is of an installed package, or compiled code that is not Python's own."""
        return _is_foreign(self.file)

    @property
    def is_torchs(self) -> bool:
        return (ownership.installed_package(self.file) or ("", ""))[1] == "torch"


@functools.cache
def _is_foreign(file: str) -> bool:
    if not file or file.startswith("<") or ownership.is_our_file(file):
        return False
    if _SHARED_LIBRARY.search(file):
        return not ownership.is_pythons_file(file)
    return bool(ownership.installed_package(file)) and not ownership.is_user_file(file)


def of_code(code: types.CodeType) -> Callee:
    return Callee(getattr(code, "co_qualname", code.co_name), code.co_filename)


def of_function(function: Any) -> Callee:
    """Describes anything that can be called."""
    kind = type(function)
    if kind is types.MethodType:
        return of_function(function.__func__)
    if kind is functools.partial:
        return of_function(function.func)
    if kind is types.FunctionType:
        return Callee(_public_name(function), function.__code__.co_filename)
    if issubclass(kind, types.BuiltinFunctionType):
        return _of_a_builtin(function)
    if kind in _UNBOUND:
        return of_method(function.__objclass__, function.__name__)
    if issubclass(kind, type):
        return Callee(_public_name(function), _file_of_class(function))
    if issubclass(kind, C_FUNCTION):
        file, symbol = _library_at(ctypes.c_void_p.from_buffer_copy(function).value)
        return Callee(_text(function, "__name__") or symbol, file, symbol)
    return _of_a_callable_object(function)


def of_method(kind: type, name: str) -> Callee:
    """Describes an attribute or a special method of a class."""
    found = in_class(kind, name)
    found = found.fget if type(found) is property else found
    file = found.__code__.co_filename if type(found) is types.FunctionType else _file_of_class(kind)
    return Callee(f"{kind.__name__}.{name}", file)


def in_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def has_a_name(value: Any) -> bool:
    """Returns True for a function of any kind, and False for data."""
    return bool(_text(value, "__name__"))


def _of_a_builtin(function: Any) -> Callee:
    owner = function.__self__
    file, symbol = _library_at(_function_of(function))
    is_a_method = in_class(type(owner), function.__name__) is not MISSING
    name = f"{type(owner).__name__}.{function.__name__}" if is_a_method else _public_name(function)
    return Callee(name, file, symbol)


def _of_a_callable_object(function: Any) -> Callee:
    """Describes a function of Cython's or numpy's, a compiled wrapper, or any object's call."""
    if not has_a_name(function):
        return of_method(type(function), "__call__")
    callee = Callee(_public_name(function), _file_of_module(_text(function, "__module__")))
    if callee.is_foreign:
        return callee
    # A wrapper, such as numba's, has taken on the module of the user's function. And a ufunc may
    # have none, although its type is numpy's wherever it comes from.
    is_a_ufunc = type(function).__name__ == "ufunc"
    return callee._replace(
        file=_exporter(function) if is_a_ufunc else _file_of_class(type(function))
    )


def _exporter(function: Any) -> str:
    """Returns the extension module that has the function under its own name."""
    name = _text(function, "__name__")
    for module in list(sys.modules.values()):
        has_it = type(module) is types.ModuleType and vars(module).get(name) is function
        if has_it and _SHARED_LIBRARY.search(file := ownership.file_of(module) or ""):
            return file
    return ""


def _public_name(function: Any) -> str:
    """Returns the shortest public name that a package has for a function, or its qualified name."""
    name, module = _text(function, "__name__"), _text(function, "__module__")
    if objects.attributes(sys.modules.get(module)).get(name) is function and module != "builtins":
        return _shortest_alias(module, name)
    # pybind11 qualifies a function by the class of its own record.
    qualified = _text(function, "__qualname__")
    is_of_a_record = "pybind11" in qualified or "PyCapsule" in qualified
    return qualified if qualified and not is_of_a_record else name


@functools.cache
def _shortest_alias(module: str, name: str) -> str:
    function, package = vars(sys.modules[module])[name], module.partition(".")[0].lstrip("_")
    aliases = [f"{module}.{name}"]
    for path, other in list(sys.modules.items()):
        if path.partition(".")[0] == package and "._" not in path:
            table = list(objects.attributes(other).items())
            aliases += (f"{path}.{key}" for key, value in table if value is function)
    return min(aliases, key=lambda one: ("._" in f".{one}", not one.endswith(name), one.count(".")))


def _text(value: Any, name: str) -> str:
    """Reads an attribute such as `__name__`, unless that would run Python code."""
    found = in_class(type(value), name)
    if type(found) in _COMPILED_DESCRIPTORS:
        with suppressed(AttributeError, TypeError):
            found = found.__get__(value)
    else:
        found = objects.attributes(value).get(name)
    return found if type(found) is str else ""


def _file_of_class(kind: type) -> str:
    """Returns the file of the nearest foreign class, such as the base of a generated message."""
    files = []
    for base in kind.__mro__:
        files.append(_file_of_module(_text(base, "__module__")) or _library_of_class(base))
        if _is_foreign(files[-1]):
            return files[-1]
    return files[0]


def _library_of_class(kind: type) -> str:
    return _library_at(_slot_of(kind, _DEALLOCATOR))[0]


def _file_of_module(name: str) -> str:
    module = sys.modules.get(name)
    return (issubclass(type(module), types.ModuleType) and ownership.file_of(module)) or ""


class _SymbolInfo(ctypes.Structure):
    """The `Dl_info` of the C library."""

    _fields_ = (
        *(("file", ctypes.c_char_p), ("base", ctypes.c_void_p)),
        *(("symbol", ctypes.c_char_p), ("address", ctypes.c_void_p)),
    )


@functools.cache
def _library_at(address: int | None) -> tuple[str, str]:
    """Returns the file and the exported name of compiled code. Python's own has neither."""
    info, of_python = _SymbolInfo(), _SymbolInfo()
    if sys.platform == "win32":
        return "", ""
    locate = ctypes.PyDLL(None).dladdr
    locate(ctypes.pythonapi.Py_DecRef, ctypes.byref(of_python))
    if not locate(ctypes.c_void_p(address), ctypes.byref(info)) or info.base == of_python.base:
        return "", ""
    symbol = info.symbol.decode() if info.symbol and info.address == address else ""
    return os.path.normpath(os.fsdecode(info.file)), symbol
