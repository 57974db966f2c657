"""Finds a line by reading the user's source, for when tracing the steps cannot show it."""

import ast
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..tracing import loops, source
from ..tracing.ownership import Place, file_of, is_user_module, user_frames

_METHODS_THAT_ADD = {
    *("append", "appendleft", "extend", "insert", "add", "update"),
    *("setdefault", "put", "put_nowait", "write"),
}


def names(code: str) -> list[str]:
    """Returns the words of a path or a line. Those of `a.b['c'][0]` are a, b and c."""
    return re.findall(r"[A-Za-z_]\w*", code)


def last_name(path: str) -> str:
    found = names(path)
    return found[-1] if found else ""


def line_that_feeds(
    path: str, module: str, wanted: Callable[[Place], bool] | None = None
) -> Place | None:
    """Returns the line that adds to the last name in a holder's path, if only one does."""
    name = last_name(path)
    return _only_line(functools.partial(_feeds, name), module, wanted) if name else None


def running_line_that_feeds(path: str) -> Place | None:
    """Returns the only such line of the innermost running loop or function that has any."""
    name, by_file = last_name(path), dict[str, set[int]]()
    for file, lines in loops.running_code(sys._getframe()):
        if file not in by_file:
            by_file[file] = {node.lineno for node in source.nodes(file) if _feeds(name, node)}
        if found := [line for line in by_file[file] if line in lines]:
            return (file, found[0]) if len(found) == 1 else None
    return None


def is_fed(name: str, assigned_at: Place) -> bool:
    """Whether any line adds to a variable, in the function or the module that owns it."""
    file, line = assigned_at
    scope = _scope_of(name, list(source.nodes(file)), line)
    return any(_feeds(name, node) for node in (ast.walk(scope) if scope else source.nodes(file)))


def _feeds(name: str, node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(target, method)):
            return method in _METHODS_THAT_ADD and _name_of(target) == name
        case ast.AugAssign(target, ast.Add()) | ast.Assign([ast.Subscript(target)]):
            return _name_of(target) == name
        case ast.Assign([target], value):
            return _name_of(target) == name and name in map(_name_of, ast.walk(value))
    return False


def line_that_makes(path: str) -> Place | None:
    """Returns the only line that gives the result of a call to one of the names in a path."""

    def makes(name: str, node: ast.AST) -> bool:
        match node:
            case ast.Assign([target], ast.Call()) | ast.With([ast.withitem(ast.Call(), target)]):
                return target is not None and _name_of(target) == name
        return False

    places = (_only_line(functools.partial(makes, name)) for name in reversed(names(path)))
    return next(filter(None, places), None)


def line_that_links(attribute: str, module: str) -> Place | None:
    """Returns the only line that assigns to an attribute.

    Assigning a mere name does not count, as that is a constructor which stores its argument.
    """

    def links(node: ast.AST) -> bool:
        match node:
            case ast.Assign([ast.Attribute(_, name)], value):
                return name == attribute and not isinstance(value, ast.Name | ast.Constant)
        return False

    return _only_line(links, module)


def line_that_starts_a_profiler() -> Place | None:
    def starts(node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(owner, "start" | "__enter__")):
                return "prof" in _name_of(owner)
        return False

    return _only_line(starts) or line_that_calls("profile")


def line_that_calls(name: str) -> Place | None:
    """Returns the only line that calls a function of this name."""
    return _only_line(lambda node: isinstance(node, ast.Call) and _name_of(node.func) == name)


class LengthLimit(NamedTuple):
    """A line that keeps a container to some length."""

    place: Place
    length: int | None  # None unless the file itself gives the number
    removes_items: bool  # Otherwise it only stops adding them.


def length_limits(path: str, fed_at: Place) -> Iterator[LengthLimit]:
    """Yields the lines of that file that cut a holder to a length, or stop feeding it there."""
    file, line = fed_at
    name, nodes = last_name(path), list(source.nodes(file))
    scope = _scope_of(name, nodes, line) if path == name else None
    constants = {
        _name_of(node.targets[0]): node.value.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    for node in nodes:
        if limit := _limit_of(name, node):
            if scope and _scope_of(name, nodes, node.lineno) not in (scope, None):
                continue  # That is another variable with the same name.
            value = getattr(limit, "value", None)
            value = value if type(value) is int else constants.get(_name_of(limit))
            removes = not isinstance(node, ast.If) or any(map(_removes, node.body))
            yield LengthLimit((file, node.lineno), value if type(value) is int else None, removes)


def length_limit(path: str, fed_at: Place) -> int | None:
    """Returns the length to which a file's code cuts a holder, as `del kept[:-5]` does."""
    cuts = (limit for limit in length_limits(path, fed_at) if limit.removes_items)
    return next((cut.length for cut in cuts if cut.length), None)


def _scope_of(name: str, nodes: list[ast.AST], line: int) -> ast.AST | None:
    """Returns the function or the module that owns a variable. `nodes` are those of its file.

    It returns None for a parameter, whose value may come from anywhere.
    """
    functions = [one for one in nodes if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)]
    around = [one for one in functions if one.lineno <= line <= (one.end_lineno or 0)]
    for function in reversed(around):
        if any(isinstance(one, ast.arg) and one.arg == name for one in ast.walk(function.args)):
            return None
        is_declared = any(
            isinstance(one, ast.Global | ast.Nonlocal) and name in one.names
            for one in function.body
        )
        is_assigned = any(
            isinstance(one, ast.Name) and one.id == name and isinstance(one.ctx, ast.Store)
            for one in ast.walk(function)
        )
        if is_assigned and not is_declared:
            return function
    return next(iter(nodes), None)


def _limit_of(name: str, node: ast.AST) -> ast.expr | None:
    """Returns the expression of the length, if this statement keeps `name` to one."""
    match node:
        case ast.Delete([ast.Subscript(target, ast.Slice(None, ast.UnaryOp(_, limit)))]):
            is_a_limit = True
        case ast.Assign([target], ast.Subscript(_, ast.Slice(ast.UnaryOp(_, limit), None))):
            is_a_limit = True
        case ast.If(ast.Compare(ast.Call(ast.Name("len"), [target]), [operator], [limit]), body):
            feeds = any(_feeds(name, part) for one in body for part in ast.walk(one))
            stops_feeding = feeds and isinstance(operator, ast.Lt | ast.LtE)
            is_a_limit = stops_feeding or any(map(_removes, body))
        case ast.While(ast.Compare(ast.Call(ast.Name("len"), [target]), _, [limit]), body):
            is_a_limit = any(map(_removes, body))
        case _:
            return None
    return limit if is_a_limit and _name_of(target) == name else None


def _removes(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Delete) or "pop" in getattr(node, "attr", "")
        for node in ast.walk(statement)
    )


def added_name(place: Place) -> str | None:
    """Returns the variable that a line adds to a sum, if it adds one."""
    file, line = place
    for node in source.nodes(file):
        match node:
            case ast.AugAssign(_, ast.Add(), ast.Name(name)) if node.lineno == line:
                return name
            case ast.BinOp(_, ast.Add(), ast.Name(name)) if node.lineno == line:
                return name
    return None


def _name_of(node: ast.AST) -> str:
    """Returns the last name in an expression, which is b for both `a.b[0]` and `a["b"]`."""
    while isinstance(node, ast.Subscript):
        if isinstance(key := getattr(node.slice, "value", None), str):
            return key
        node = node.value
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _only_line(
    matches: Callable[[ast.AST], bool],
    module: str | None = None,
    wanted: Callable[[Place], bool] | None = None,
) -> Place | None:
    """Returns the only match in `module`, or else in the running files, or else in any file."""
    running = {frame.f_code.co_filename for frame in user_frames(sys._getframe())}
    modules = [module for module in list(sys.modules.values()) if is_user_module(module)]
    home = {str(file_of(m)) for m in modules if m.__name__ == module}
    for files in (home, running, {str(file_of(module)) for module in modules}):
        lines = {(file, n.lineno) for file in files for n in source.nodes(file) if matches(n)}
        if found := [place for place in lines if wanted is None or wanted(place)]:
            return found[0] if len(found) == 1 else None
    return None
