"""Writes a holder's name as the user would, with no value of the run in it, and matches names.

Reports get published, and a dict's key may be a token or a customer's name. So a key, or a name
that was made while the job ran, is shown only if it stands in the source.
"""

import ast
import contextvars
import fnmatch
import re
import signal
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..tracing import source
from ..tracing.ownership import file_of, is_user_module, is_user_module_name, running_user_frames
from . import objects
from .objects import Edge, Link

HIDDEN = "[...]"  # stands for a key that is not shown

_MAX_LINKS = 12  # A longer path is cut off at its start.
_NAMES_IN_NODES = ("id", "attr", "arg", "name", "asname")
_PLACEHOLDER = re.compile(r"%\d*d|\{[^{}]*\}")
_PRIVATE_PREFIX = re.compile(r"^_[^_]\w*?(?=__)")  # which Python gives to `self.__name`
# The start of a subscript in a holder's name. To fnmatch it would open a choice of characters.
_SUBSCRIPT = re.compile(r"""\[(?=(?:\.\.\.|#|-?\d+|'[^']*'|"[^"]*")\])""")


def pattern_for(name: str, patterns: Iterable[str]) -> str | None:
    """Returns the first pattern of `allow` that is the name itself or matches it as in fnmatch."""
    for pattern in patterns:
        if name and (name == pattern or fnmatch.fnmatchcase(name, _SUBSCRIPT.sub("[[]", pattern))):
            return pattern
    return None


class Names:
    """Writes paths to objects. It reads each source file once, and keeps none of the objects."""

    def __init__(self) -> None:
        self._words: dict[str, frozenset[object]] = {}  # by file
        self._shown: dict[tuple[object, tuple[str, ...]], object] = {}
        modules = filter(is_user_module, list(sys.modules.values()))
        running = (frame.f_code.co_filename for frame in running_user_frames())
        self._user_files = [*dict.fromkeys([*running, *(str(file_of(m)) for m in modules)])]

    def path(self, links: Iterator[Link], wildcard: bool = False) -> tuple[str, str]:
        """Returns a path, and the function or module that has its first name.

        `links` lead back from the object towards the root. With `wildcard`, no index is shown.
        """
        parts: list[str] = []
        from_users_class: list[str] = []
        scope = ""
        for parent, edge in links:
            parts.append(self._part(parent, edge, wildcard))
            if edge.kind == "name" or len(parts) == _MAX_LINKS:
                scope = _scope(parent)
                break
            is_users = is_user_module_name(type(parent).__module__)
            if is_users and not from_users_class:
                from_users_class = [*parts, type(parent).__name__]
            elif from_users_class and not is_users and parts[-1].startswith("._"):
                parts = from_users_class  # a library's private names tell less than that class
                break
        return "".join(reversed(parts)).lstrip("."), scope

    def qualified(self, module: str, links: Sequence[Link]) -> str:
        """Returns the path from a module on. A variable of a closure reads as an attribute."""
        home = _files_of(sys.modules[module])
        parts = (self._part(parent, edge, False, home) for parent, edge in links)
        return module + "".join(re.sub(r"^(?=\w)", ".", part) for part in parts)

    def submodule(self, model: Any, path: str) -> str:
        """Returns what may be shown of a path that `model.named_modules()` gives."""
        parts = []
        for name in path.split("."):
            part = self._part(model, Edge("attribute", name), wildcard=False)
            parts.append(f".{name}" if part == f"[{name}]" else part)
            model = dict(model.named_children()).get(name, model)
        return "".join(parts).lstrip(".")

    def shown(self, key: str | int, files: tuple[str, ...] = ()) -> Any:
        """Returns what may be shown of a key, or None. `files` count besides the user's.

        Of a key like `f"layer{n}"`, the text is shown with `#` for the number.
        """
        if (key, files) not in self._shown:
            stem = re.sub(r"\d+", "", key) if isinstance(key, str) else ""
            if self._stands_in(key, files):
                self._shown[key, files] = key
            elif stem and self._stands_in(stem, files):
                self._shown[key, files] = re.sub(r"\d+", "#", str(key))
            else:
                self._shown[key, files] = None
        return self._shown[key, files]

    def _part(self, parent: Any, edge: Edge, wildcard: bool, home: tuple[str, ...] = ()) -> str:
        """Returns what one edge adds to a path."""
        kind, key = edge
        if kind == "item":
            if key is None or (wildcard and type(key) is int):
                return HIDDEN
            is_position = objects.container_base(type(parent)) is not dict
            key = key if is_position else self.shown(key, home)
            return HIDDEN if key is None else f"[{key!r:.40}]"
        if kind == "attribute":
            if _is_position(parent, key):
                return f"[{key}]"
            if type(parent) is not contextvars.ContextVar:
                key = self.shown(_PRIVATE_PREFIX.sub("", key), _files_of(parent) + home)
            return HIDDEN if key is None else f".{key}"
        if kind == "name" and _has_globals(parent):
            return str(self.shown(key, _files_of(parent)) or HIDDEN)
        return key or ""

    def _stands_in(self, word: str | int, files: tuple[str, ...]) -> bool:
        # A file is parsed only if it has the word's longest stretch that a literal never escapes.
        plain = max(re.findall(r"\w+", str(word), re.ASCII), key=len, default="")
        for file in (*files, *self._user_files):
            if file not in self._words and plain in source.text(file):
                self._words[file] = frozenset(_words(file))
            if word in self._words.get(file, ()):
                return True
        return False


def _words(file: str) -> Iterator[object]:
    """Yields a file's names and literals, but for those stored as settings, as `TOKEN = "..."`."""
    nodes = [*source.nodes(file)]
    settings = {n.value for n in nodes if isinstance(n, ast.Assign | ast.AnnAssign | ast.keyword)}
    settings.update(value for n in nodes if isinstance(n, ast.Dict) for value in n.values)
    for node in nodes:
        if not isinstance(node, ast.Constant):
            yield from (getattr(node, name) for name in _NAMES_IN_NODES if name in node._fields)
        elif node not in settings and type(node.value) in (str, int):
            yield node.value
            if isinstance(node.value, str):
                yield _PLACEHOLDER.sub("", node.value)


def _is_position(parent: Any, attribute: str) -> bool:
    """Returns True for a number that is short enough to be an index, as in nn.Sequential."""
    if not attribute.isdigit():
        return False
    count = sum(1 for _ in objects.members(parent))
    return len(attribute) <= len(str(count))


def _files_of(owner: Any) -> tuple[str, ...]:
    """Returns the source of a module, or of an object's classes."""
    if issubclass(type(owner), types.ModuleType):
        modules = [owner]
    else:
        classes = (owner if issubclass(type(owner), type) else type(owner)).__mro__
        modules = [sys.modules.get(str(base.__module__)) for base in classes]
    files = (objects.attributes(module).get("__file__") for module in modules)
    return tuple(dict.fromkeys(f for f in files if isinstance(f, str) and f.endswith(".py")))


def _has_globals(parent: Any) -> bool:
    """Returns True for a module, which alone can gain variables that its code does not name."""
    if type(parent) is types.FrameType:
        return parent.f_code.co_name == "<module>"
    # What a walk calls the members of `signal` are our own names for its handlers.
    return issubclass(type(parent), types.ModuleType) and parent is not signal


def _scope(parent: Any) -> str:
    """Returns the name of a function or a module that has variables, or else no text."""
    if type(parent) is types.FrameType:
        name = parent.f_code.co_name
        return str(parent.f_globals.get("__name__")) if name == "<module>" else name
    if issubclass(type(parent), types.ModuleType):
        return str(objects.attributes(parent).get("__name__"))
    named = type(parent) in (types.FunctionType, types.GeneratorType)
    return parent.__name__ if named else ""
