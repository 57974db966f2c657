"""Reads the source of running code."""

import ast
import linecache
from collections.abc import Iterator
from typing import Any

from ..support.debug import suppressed


def text(file: str) -> str:
    return "".join(linecache.getlines(file))


def line(file: str, number: int) -> str:
    """Returns a line as a report shows it."""
    return linecache.getline(file, number).strip()[:200]


def nodes(file: str) -> Iterator[Any]:
    """Yields every node of a file's syntax tree."""
    with suppressed(SyntaxError, ValueError):  # edited since it was imported
        yield from ast.walk(ast.parse(text(file)))
