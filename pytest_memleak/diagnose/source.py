"""Find a line by reading the user's source, where no step can be traced."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..support.debug import suppressed
from ..tracing.ownership import Place, is_user_module, user_frames

_GROWERS = {
    *("append", "appendleft", "extend", "insert", "add", "update"),
    *("setdefault", "put", "put_nowait", "write"),
}


def names(holder: str) -> list[str]:
    """In `a.b['c'][0]` they are a, b and c."""
    return re.findall(r"[A-Za-z_]\w*", holder)


def last_name(holder: str) -> str:
    return "".join(names(holder)[-1:])


def line_that_feeds(
    holder: str, module: str, wanted: Callable[[Place], bool] = bool
) -> Place | None:
    """The one line of the user's that adds to this name. Of several, none is chosen."""
    name = last_name(holder)

    def feeds(node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(target, method)):
                return method in _GROWERS and name_of(target) == name
            case ast.AugAssign(target, ast.Add()) | ast.Assign([ast.Subscript(target)]):
                return name_of(target) == name
            case ast.Assign([target], value):
                return name_of(target) == name and name in map(name_of, ast.walk(value))
        return False

    return _only_line(feeds, module, wanted) if name else None


def line_that_makes(holder: str) -> Place | None:
    """The one line that gives the result of a call to a name on the way to the holder."""

    def makes(name: str, node: ast.AST) -> bool:
        match node:
            case ast.Assign([target], ast.Call()) | ast.With([ast.withitem(ast.Call(), target)]):
                return target is not None and name_of(target) == name
        return False

    places = (_only_line(functools.partial(makes, name)) for name in reversed(names(holder)))
    return next(filter(None, places), None)


def line_that_links(attribute: str, module: str) -> Place | None:
    """An assignment of a mere name is a constructor storing its argument, which tells nothing."""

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
                return "prof" in name_of(owner)
        return False

    return _only_line(starts) or _only_line(
        lambda node: isinstance(node, ast.Call) and name_of(node.func) == "profile"
    )


def added_name(place: Place | None) -> str | None:
    """The variable that a line adds to a sum."""
    for node in nodes(place[0]) if place else ():
        match node:
            case ast.AugAssign(_, ast.Add(), ast.Name(name)) | ast.BinOp(
                _, ast.Add(), ast.Name(name)
            ):
                if place and node.lineno == place[1]:
                    return name
    return None


def name_of(node: ast.AST) -> str:
    """The last name in `a.b[0]` or `a["b"]`."""
    while isinstance(node, ast.Subscript):
        if isinstance(key := getattr(node.slice, "value", None), str):
            return key
        node = node.value
    return str(getattr(node, "attr", getattr(node, "id", "")))


def nodes(file: str) -> Iterator[Any]:
    with suppressed(SyntaxError, ValueError):  # edited since it was imported
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))


def _only_line(
    matches: Callable[[ast.AST], bool],
    module: str | None = None,
    wanted: Callable[[Place], bool] = bool,
) -> Place | None:
    """The only match in `module`, or else in the running files, or else in all the user's."""
    near = {frame.f_code.co_filename for frame in user_frames(sys._getframe())}
    modules = [module for module in list(sys.modules.values()) if is_user_module(module)]
    home = {str(m.__file__) for m in modules if m.__name__ == module}
    for files in (home, near, {str(module.__file__) for module in modules}):
        found = {(file, node.lineno) for file in files for node in nodes(file) if matches(node)}
        if found := set(filter(wanted, found)):
            return found.pop() if len(found) == 1 else None
    return None
