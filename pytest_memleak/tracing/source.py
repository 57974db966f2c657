"""Reads the source of running code, as text or as a syntax tree.

A file may be missing, or may have been edited since it was imported. Neither is an error: its text
is then empty, or it has no tree.
"""

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from ..phase_log import SourceLine
from ..support.debug import suppressed
from ..support.unpatched import os

# What has a code object of its own and a body of source.
Definition = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_MAX_SHOWN_CHARACTERS = 200  # A generated line can be megabytes long.


def text(file: str) -> str:
    """Returns the whole text of a file."""
    return "".join(linecache.getlines(file))


def line(file: str, number: int) -> str:
    """Returns a line as a report shows it: stripped, and cut short if it is very long."""
    return linecache.getline(file, number).strip()[:_MAX_SHOWN_CHARACTERS]


def shown_name(file: str, root: Path) -> str:
    """Returns a notebook's cell, or a file's path, which is relative if it lies under `root`."""
    if cell := notebook_cell(file):
        return cell
    path = Path(file)
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def shown_line(place: tuple[str, int], root: Path) -> SourceLine:
    file, number = place
    with not_cached(file):
        return SourceLine(shown_name(file, root), number, line(file, number))


def notebook_cell(file: str) -> str | None:
    """Returns a name such as "Cell In[3]", if IPython has made up this file's name for a cell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    words = shell and shell.compile.format_code_name(file)
    return " ".join(words) if words else None


def nodes(file: str) -> Iterator[Any]:
    """Yields every node of a file's syntax tree."""
    if tree := _parse(text(file)):
        yield from ast.walk(tree)


def definition(code: CodeType, module_globals: dict[str, Any] | None = None) -> Definition | None:
    """Returns the syntax tree of a function or of a module's top level.

    With `module_globals`, the source is also found where only the module's loader can read it,
    as in a zip file.
    """
    with not_cached(code.co_filename):
        lines = linecache.getlines(code.co_filename, module_globals)
    if code.co_firstlineno > len(lines):
        return None
    if code.co_name == "<module>":
        return _parse("".join(lines))
    # A trainer's files are long, so the function's own lines are tried before the whole file.
    if code.co_name.isidentifier() and (found := _function_in(_own_text(code, lines), code)):
        return found
    return _function_in("".join(lines), code)


@contextlib.contextmanager
def not_cached(file: str) -> Iterator[None]:
    """Keeps a file that is read in this block out of the cache, where it would count as growth."""
    was_cached = file in linecache.cache
    try:
        yield
    finally:
        # A file with a relative name may not be found again once the job has changed its folder.
        if not was_cached and os.path.isabs(file):
            linecache.cache.pop(file, None)


def _parse(source: str) -> ast.Module | None:
    with suppressed(SyntaxError, ValueError):
        return ast.parse(source)
    return None


def _own_text(code: CodeType, lines: list[str]) -> str:
    """Returns a function's lines alone, padded so that they parse and keep their numbers."""
    first = code.co_firstlineno
    indent = len(lines[first - 1]) - len(lines[first - 1].lstrip())
    last = max(number or first for _, _, number in code.co_lines())
    # Lines without instructions may follow. They are blank, indented further, or close a bracket.
    while last < len(lines) and not lines[last][: indent + 1].strip(" \t\r\n)]}"):
        last += 1
    padding = "\n" * (first - 2) + "if True:\n" if indent else "\n" * (first - 1)
    return padding + "".join(lines[first - 1 : last])


def _function_in(source: str, code: CodeType) -> Definition | None:
    """Returns the function in `source` that has the name and the first line of `code`."""
    tree = _parse(source)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Lambda):
            name, first = "<lambda>", node.lineno
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            name, first = node.name, min(part.lineno for part in (node, *node.decorator_list))
        else:
            continue
        if (name, first) == (code.co_name, code.co_firstlineno):
            return node
    return None
