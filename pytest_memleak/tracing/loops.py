"""Says in which loops a call is made, and what those loops do with a variable.

A loop is known by its line together with the calls that led to its function. So a function that
validates and later tests has two loops.
"""

import ast
import enum
import inspect
import itertools
import math
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..compat import frames
from . import ownership, source
from .ownership import Place

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, *_COMPREHENSIONS)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOADER_PACKAGE = "torch.utils.data."
_MOST_STACKS = 1024  # that are remembered; a job may generate code without end


class Loop(NamedTuple):
    """One loop on the stack."""

    place: Place
    callers: int  # a hash of the lines that led to its function
    is_the_users: bool


class Position(NamedTuple):
    """Where in the job a call is made."""

    loops: tuple[Loop, ...]  # the outermost first
    place: Place | None  # the innermost line of the user's, or else of a trainer
    is_in_a_loader: bool  # A dataset makes the call, for one sample.
    is_under_forward: bool  # A model whose `forward` was called directly makes it, for one layer.


class Assignment(enum.Enum):
    """What the innermost loop that assigns to a variable does with it."""

    REMADE = enum.auto()  # The running loop gives it a new value each time round.
    EXTENDED = enum.auto()  # Each new value is made from the old one.
    OTHER = enum.auto()


class Positions:
    """Finds the position of a call. It reads source only for a stack that it has not seen."""

    def __init__(self) -> None:
        self._by_stack: dict[int, Position] = {}
        self._loop_lines: dict[tuple[Place, str], tuple[int, ...]] = {}  # by line and function

    def of(self, frame: FrameType) -> Position:
        stack, outer = 0, frame
        while True:  # This runs at each step, so it does without the generator `frames.stack`.
            stack = hash((stack, id(outer.f_code), outer.f_lasti))
            if (caller := outer.f_back) is None:
                break
            outer = caller
        if (position := self._by_stack.get(stack)) is None:
            if len(self._by_stack) >= _MOST_STACKS:
                self._by_stack.clear()
                self._loop_lines.clear()
            position = self._by_stack[stack] = self._read(frame)
        return position

    def _read(self, frame: FrameType) -> Position:
        stack = list(ownership.job_frames(frame))
        steering = [outer for outer in stack if ownership.may_steer_the_job(outer)]
        loops, callers = list[Loop](), 0
        for outer in reversed(steering):
            file, line = place = _place(outer)
            if (key := (place, outer.f_code.co_name)) not in self._loop_lines:
                self._loop_lines[key] = tuple(loop.lineno for loop in _running_loops(outer))
            is_the_users = ownership.is_user_file(file)
            loops += (Loop((file, at), callers, is_the_users) for at in self._loop_lines[key])
            callers = hash((callers, file, line))
        return Position(
            tuple(loops),
            _innermost_line(steering),
            any(str(f.f_globals.get("__name__")).startswith(_LOADER_PACKAGE) for f in stack),
            any(outer.f_code.co_name == "forward" for outer in stack),
        )


def assignments(frame: FrameType) -> dict[str, tuple[Assignment, int]]:
    """Returns how each variable of a running function is assigned, and at which line."""
    if not (definition := source.definition(frame.f_code)):
        return {}
    running = _loops_around(definition, frame.f_lineno)
    innermost = running[-1].lineno if running else None
    found, deepest = {}, _deepest_stores(definition)
    for name, first in deepest.items():
        kind = Assignment.OTHER
        # A loop may extend a variable through another: `both = cat([seen, new]); seen = both`.
        others = (deepest[other] for other in first.reads & deepest.keys() if first.loops)
        if name in first.reads or any(name in one.reads and one.loops for one in others):
            kind = Assignment.EXTENDED
        elif first.loops[-1:] == (innermost,) or not (running or _is_a_module(frame.f_code)):
            kind = Assignment.REMADE
        found[name] = kind, first.line
    return found


def running_code(frame: FrameType) -> Iterator[tuple[str, range]]:
    """Yields the file and the lines of each running loop and function of the user's, inside out."""
    for outer in ownership.user_frames(frame):
        definition, file = source.definition(outer.f_code), outer.f_code.co_filename
        for node in (*reversed(_running_loops(outer)), definition):
            if node and not isinstance(node, ast.Module):
                yield file, range(node.lineno, (node.end_lineno or 0) + 1)


def passes(frame: FrameType) -> tuple[int, int] | None:
    """Returns how many passes the user's running loops have made, and will make in all.

    It returns None unless each is a `for` over a `range` up to a constant or a variable.
    """
    done, total = 0, 1
    for outer in reversed(list(ownership.job_frames(frame))):
        if not ownership.may_steer_the_job(outer):
            continue
        variables = {**outer.f_globals, **frames.variables(outer)}
        for loop in _running_loops(outer):
            match loop:
                case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [stop], [])):
                    at, length = variables.get(name), _value(stop, variables)
                    if type(at) is not int or type(length) is not int:
                        return None
                    done, total = done * length + at, total * length
                case _:
                    return None
    return done, total


def _value(node: ast.expr, variables: dict[str, Any]) -> object:
    """Looks a constant, a name or a plain attribute up, and runs none of the user's code."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value(owner, variables), name, None)
    return None


class _Store(NamedTuple):
    name: str
    loops: tuple[int, ...]  # the lines of those around it
    line: int
    reads: frozenset[str]  # the variables that the new value is made from


def _deepest_stores(definition: ast.AST) -> dict[str, _Store]:
    """Returns each variable's first store in its deepest loop, with what all stores there read."""
    found = {}
    stores = sorted(_stores(definition, ()), key=lambda store: (store.name, -len(store.loops)))
    for name, group in itertools.groupby(stores, key=lambda store: store.name):
        first, *others = group
        alike = (store.reads for store in others if store.loops == first.loops)
        found[name] = first._replace(reads=first.reads.intersection(*alike))
    return found


def _stores(node: ast.AST, loops: tuple[int, ...]) -> Iterator[_Store]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*_SCOPES, *_COMPREHENSIONS)):
            continue
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            reads = frozenset([child.id] if isinstance(node, ast.AugAssign) else [])
            yield _Store(child.id, loops, child.lineno, reads)
        elif isinstance(child, ast.Assign):
            reads = frozenset(one.id for one in ast.walk(child.value) if isinstance(one, ast.Name))
            yield from (one._replace(reads=reads) for one in _stores(child, loops))
        else:
            yield from _stores(
                child, (*loops, child.lineno) if isinstance(child, _LOOPS) else loops
            )


def _running_loops(frame: FrameType) -> list[Any]:
    definition = source.definition(frame.f_code, frame.f_globals)
    return _loops_around(definition, frame.f_lineno or 0) if definition else []


def _loops_around(node: ast.AST, line: int) -> list[Any]:
    """Returns the loops of a function that a line lies in, the outermost first."""
    for child in ast.iter_child_nodes(node):
        first, last = getattr(child, "lineno", 0), getattr(child, "end_lineno", math.inf)
        if first <= line <= last and not isinstance(child, _SCOPES):
            inner = _loops_around(child, line)
            if isinstance(child, _LOOPS):
                return [child, *inner]
            if inner:
                return inner
    return []


def _innermost_line(steering: list[FrameType]) -> Place | None:
    """Prefers the user's lines. One in a `forward` would be a part of the model, not of a loop."""
    users = [frame for frame in steering if ownership.is_user_file(frame.f_code.co_filename)]
    outside = [frame for frame in users if frame.f_code.co_name != "forward"]
    return next(map(_place, outside or users or steering), None)


def _place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0


def _is_a_module(code: CodeType) -> bool:
    return code.co_name == "<module>"
