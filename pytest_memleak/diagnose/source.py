"""Find a line by reading the user's source, where no step can be traced."""

import ast
import contextlib
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from .case import Place
from .tracing import is_user_module, user_frames

_GROWERS = {
    *("append", "appendleft", "extend", "insert", "add", "update"),
    *("setdefault", "put", "put_nowait", "write"),
}


def last_name(holder: str) -> str:
    return "".join(re.findall(r"[A-Za-z_]\w*", re.sub(r"\[[^]]*\]", "", holder))[-1:])


def line_that_feeds(holder: str, owner: Any) -> Place | None:
    """The one line of the user's that adds to this name. Of several, none is chosen."""
    name = last_name(holder)

    def feeds(node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(target, method)):
                return method in _GROWERS and _name(target) == name
            case ast.AugAssign(target, ast.Add()) | ast.Assign([ast.Subscript(target)]):
                return _name(target) == name
            case ast.Assign([target], value):
                return _name(target) == name and name in map(_name, ast.walk(value))
        return False

    home = owner if type(owner) is types.FunctionType else type(owner)
    return _only_line(feeds, home.__module__) if name else None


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
                return "prof" in _name(owner)
        return False

    return _only_line(starts) or _only_line(
        lambda node: isinstance(node, ast.Call) and _name(node.func) == "profile"
    )


def added_name(place: Place | None) -> str | None:
    """The variable that a line adds to a sum."""
    for node in _nodes(place[0]) if place else ():
        match node:
            case ast.AugAssign(_, ast.Add(), ast.Name(name)) | ast.BinOp(
                _, ast.Add(), ast.Name(name)
            ):
                if place and node.lineno == place[1]:
                    return name
    return None


def _name(node: ast.AST) -> str:
    """The last name in `a.b[0]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _nodes(file: str) -> Iterator[Any]:
    with contextlib.suppress(SyntaxError, ValueError):  # edited since it was imported
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))


def _only_line(matches: Callable[[ast.AST], bool], module: str | None = None) -> Place | None:
    """The only match in `module`, or else in the running files, or else in all the user's."""
    near = {frame.f_code.co_filename for frame in user_frames(sys._getframe())}
    modules = [module for module in list(sys.modules.values()) if is_user_module(module)]
    home = {str(m.__file__) for m in modules if m.__name__ == module}
    for files in (home, near, {str(module.__file__) for module in modules}):
        if found := {
            (file, node.lineno) for file in files for node in _nodes(file) if matches(node)
        }:
            return found.pop() if len(found) == 1 else None
    return None
