"""Reads the operands of the instruction that a traced frame is about to run.

No version of Python offers them, but all keep them in the frame's memory, after its variables. How
many there are follows from the bytecode. Code whose bytecode does not add up is never read, and
neither is a version of Python whose layout has not been tested.
"""

import ctypes
import dis
import functools
import sys
import sysconfig
from types import CodeType, FrameType
from typing import Any, NamedTuple

_NEWEST_TESTED = (3, 15)
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_FIRST_SLOT = 10 if sys.version_info >= (3, 14) else 9  # of the inner frame, in pointers
# From Python 3.14 on, these bits of a slot mark a reference that is not counted, and a number.
_UNCOUNTED, _NO_OBJECT = 1, 2
_ENDS_A_PATH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)
# END_ASYNC_FOR has a target from Python 3.14 on, but never goes there.
_JUMPS = {*dis.hasjrel, *dis.hasjabs} - {dis.opmap["END_ASYNC_FOR"]}


class Instruction(NamedTuple):
    """One instruction of a code object."""

    name: str
    argument: Any
    depth: int  # of the stack before it
    effect: int  # by which it changes that, unless it jumps


class Slot(NamedTuple):
    """One place of the stack."""

    value: Any  # None for an empty one
    is_counted: bool  # in the value's reference count


@functools.cache
def is_readable() -> bool:
    is_tested = sys.implementation.name == "cpython" and sys.version_info[:2] <= _NEWEST_TESTED
    is_usual = not sysconfig.get_config_var("Py_GIL_DISABLED") and _POINTER_BYTES == 8  # noqa: PLR2004
    # Addresses are only compared here, which is safe whatever the layout is.
    first_variable = is_tested and is_usual
    return first_variable and _address_in(sys._getframe(), 0) & ~_UNCOUNTED == id(is_tested)


def instructions(code: CodeType) -> dict[int, Instruction]:
    """Returns the instructions by their offsets, or none if the depths do not add up."""
    bytecode: Any = dis.Bytecode(code)
    listed = list(bytecode)
    index_of = {one.offset: index for index, one in enumerate(listed)}
    # What comes before RESUME sets the frame up, and is not traced.
    start = next((index for index, one in enumerate(listed) if one.opname == "RESUME"), 0)
    pending = [(start, int(listed[start].opname == "GEN_START"))]
    for handler in getattr(bytecode, "exception_entries", ()):
        pending.append((index_of[handler.target], handler.depth + handler.lasti + 1))
    found: dict[int, Instruction] = {}
    while pending:
        index, depth = pending.pop()
        one = listed[index]
        if known := found.get(one.offset):
            if known.depth != depth:
                return {}
            continue
        if not 0 <= depth <= code.co_stacksize:
            return {}
        found[one.offset] = Instruction(one.opname, one.argval, depth, _effect(one, jump=False))
        if one.opcode in _JUMPS:
            pending.append((index_of[one.argval], depth + _effect(one, jump=True)))
        if one.opname not in _ENDS_A_PATH:
            pending.append((index + 1, depth + found[one.offset].effect))
    for one, following in reversed([*zip(listed, listed[1:], strict=False)]):  # noqa: RUF007
        if one.opname == "EXTENDED_ARG" and following.offset in found:
            found[one.offset] = found[following.offset]  # Only the prefix may be traced.
    return found


def slots(frame: FrameType, instruction: Instruction) -> list[Slot]:
    """Returns the stack, its top last. Call it only in the trace event of that instruction."""
    code = frame.f_code
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # An argument that is also a cell has only one slot.
        cells = tuple(name for name in cells if name not in code.co_varnames)
    first = len(code.co_varnames) + len(cells) + len(code.co_freevars)
    found = []
    for index in range(first, first + instruction.depth):
        bits = _address_in(frame, index)
        address = 0 if bits & _NO_OBJECT else bits & ~_UNCOUNTED
        value = ctypes.cast(address, ctypes.py_object).value if address else None
        found.append(Slot(value, not bits & _UNCOUNTED))
    return found


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    if sys.version_info[:2] == (3, 11) and instruction.opname in ("PRECALL", "CALL"):
        # Python 3.11 says that PRECALL takes the arguments, but they stay until CALL.
        return 0 if instruction.opname == "PRECALL" else -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _address_in(frame: FrameType, index: int) -> int:
    """Returns the content of a slot, counted from the first variable."""
    if sys.version_info >= (3, 11):
        inner = _pointer_at(id(frame) + object.__basicsize__ + _POINTER_BYTES)
        return _pointer_at(inner + (_FIRST_SLOT + index) * _POINTER_BYTES)
    return _pointer_at(id(frame) + FrameType.__basicsize__ + (index - 1) * _POINTER_BYTES)


def _pointer_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
