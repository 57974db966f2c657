"""Reads a frame's variables without changing them or keeping them alive.

Before Python 3.13, reading `f_locals` copies a function's variables into a dict that stays on the
frame. That dict keeps them alive after `del`, it is the one that `locals()` gave to the function,
and Python writes it back after a trace function has run, which undoes what another thread or a
signal handler has assigned meanwhile. So there the variables are read from the frame's memory.
"""

import ctypes
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CellType, FrameType
from typing import Any

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_OBJECT_ARRAY = ctypes.POINTER(ctypes.py_object)
# Python 3.11 and 3.12 keep the variables in an inner frame, after eight pointers and eight bytes
# of counts and flags. The frame object points to it from its second field.
_INNER_FRAME_OFFSET = object.__basicsize__ + _POINTER_BYTES
_FIRST_SLOT_OF_INNER_FRAME = 8 + 8 // _POINTER_BYTES
# Python 3.10 keeps them in the frame object itself, from its last field on.
_VARIABLES_OFFSET = FrameType.__basicsize__ - _POINTER_BYTES


def variables(frame: FrameType) -> Mapping[str, Any]:
    """Returns the variables of a function or a module. Do not keep the result past a step."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_globals if code.co_name == "<module>" else {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals.items())
    return _read_from_memory(frame)


def _read_from_memory(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    slots: Any
    if sys.version_info >= (3, 11):
        slots = _OBJECT_ARRAY.from_address(id(frame) + _INNER_FRAME_OFFSET)
        first_slot = _FIRST_SLOT_OF_INNER_FRAME
        # An argument that is also a cell has only one slot.
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    else:
        slots = _OBJECT_ARRAY(ctypes.py_object.from_address(id(frame) + _VARIABLES_OFFSET))
        first_slot = 0
        cells = code.co_cellvars
    in_cells = code.co_cellvars + code.co_freevars
    found = {}
    for index, name in enumerate(code.co_varnames + cells + code.co_freevars, first_slot):
        try:
            value = slots[index]  # This is one compiled call, so no thread moves the frame in it.
            if type(value) is CellType and name in in_cells:
                value = value.cell_contents
        except ValueError:  # The variable is not assigned.
            continue
        found[name] = value
    return found


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and its callers, the innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def other_threads_are_readable() -> bool:
    """Returns False without the GIL, where reading a frame that another thread runs can crash."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())
