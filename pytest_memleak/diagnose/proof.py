"""Show from the source that a list only ever grows. Any doubt means that it is not shown."""

import ast
import collections
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from ..ahead.syntax import called
from ..ranks.launcher import HEAVY_PACKAGES
from . import source, tracing
from .case import Place
from .holder import Holder

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_LEAVES = (ast.Return, ast.Continue, ast.Break, ast.Raise)
_SUMMARIES = ("len", "sum", "min", "max", "mean", "median", "std", "array", "stack", "tensor")
_MEMOIZES = re.compile(r"(?i)cache|memo")


def way_to(place: Place, frame: FrameType) -> list[Place] | None:
    """The user's lines that led to `place`. None if another library had a say in that."""
    way, outer = [place], frame.f_back
    while outer:
        package = str(outer.f_globals.get("__name__")).partition(".")[0]
        if tracing.is_user_file(outer.f_code.co_filename):
            way.append((outer.f_code.co_filename, outer.f_lineno))
        elif package == "_pytest" or outer.f_globals.get("__name__") == "pytest_memleak.run.run":
            break
        elif package not in (*HEAVY_PACKAGES, "pytest_memleak", "contextlib"):
            return None
        outer = outer.f_back
    return way


def only_grows(holder: Holder) -> bool:
    value, way = holder.value, holder.way
    plain = type(value) is list or (type(value) is collections.deque and value.maxlen is None)
    if not (plain and way and len(holder.slots) == 1) or holder.bound or holder.in_library:
        return False
    *owners, name = source.names(holder.name)
    if "[" in holder.name:
        return False
    code = _Code([name, *owners], way)
    appended = any(_appends(code, node) and node.lineno == way[0][1] for node in code.uses(name))
    return (
        appended
        and not code.can_start_over()
        and all(code.is_always_reached(place, place is way[-1]) for place in way)
        and all(code.is_bound_once(owner) for owner in owners)
        and code.is_bound_once(name)
        and any(_makes_it(code, node) for node in code.uses(name))
        and all(
            _appends(code, node) or _makes_it(code, node) or _reads(code, node)
            for node in code.uses(name)
        )
    )


class _Code:
    """The user's files that lie on the way, or that mention one of the names."""

    def __init__(self, names: Sequence[str], way: Sequence[Place]) -> None:
        modules = filter(tracing.is_user_module, list(sys.modules.values()))
        files, on_the_way = {str(m.__file__) for m in modules}, {file for file, _ in way}
        mentions = re.compile(rf"\b({'|'.join(names)})\b").search
        texts = {file: "".join(linecache.getlines(file)) for file in files | on_the_way}
        self._trees = {
            file: ast.parse(text)
            for file, text in texts.items()
            if file in on_the_way or mentions(text)
        }
        self._nodes = [node for tree in self._trees.values() for node in ast.walk(tree)]
        self.parents: dict[ast.AST, Any] = {
            child: node for node in self._nodes for child in ast.iter_child_nodes(node)
        }
        self._scopes = [self._function_at(place) for place in way]

    def around(self, node: ast.AST) -> Iterator[Any]:
        while node in self.parents:
            yield (node := self.parents[node])

    def scope(self, node: ast.AST) -> Any:
        return next(n for n in self.around(node) if isinstance(n, (*_FUNCTIONS, ast.Module)))

    def uses(self, name: str) -> Iterator[Any]:
        """But for the variables of functions that have nothing to do with the way."""
        related = {outer for scope in self._scopes for outer in (scope, *self.around(scope))}
        named = [node for node in self._nodes if isinstance(node, ast.Name) and node.id == name]
        shared = (n for n in self._nodes if isinstance(n, ast.Global | ast.Nonlocal))
        homes = {self.scope(node) for node in named if isinstance(node.ctx, ast.Store)}
        homes -= {self.scope(node) for node in shared if name in node.names}
        for node in named:
            home = next((outer for outer in self.around(node) if outer in homes), None)
            if home is None or home in related or isinstance(home, ast.Module):
                yield node
        for other in self._nodes:
            if name in (getattr(other, "attr", None), getattr(other, "value", None)):
                yield other

    def can_start_over(self) -> bool:
        """By a constructor that is called again, or by a write that spells out no name."""
        return any(
            node.attr == "__dict__"
            or (node.attr == "__init__" and getattr(self.scope(node), "name", "") != "__init__")
            for node in self._nodes
            if isinstance(node, ast.Attribute)
        )

    def is_bound_once(self, name: str) -> bool:
        """An attribute in a constructor, a variable in no function that the steps call."""
        variables = 0
        for node in self.uses(name):
            if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                scope = self.scope(node)
                if isinstance(node, ast.Attribute):
                    if getattr(scope, "name", "") != "__init__":
                        return False
                elif scope in self._scopes[:-1] and scope is not self._scopes[-1]:
                    return False
                variables += isinstance(node, ast.Name)
                if variables > 1 or any(isinstance(n, _LOOPS) for n in self.around(node)):
                    return False
        return True

    def is_always_reached(self, place: Place, outermost: bool) -> bool:
        function, line = self._function_at(place), place[1]
        memoizers = (
            node
            for node in self._nodes
            if isinstance(node, ast.Call) and _MEMOIZES.search(ast.unparse(node.func))
        )
        given = {source.name_of(part) for call in memoizers for part in call.args}
        decorators = "".join(map(ast.unparse, getattr(function, "decorator_list", ())))
        if getattr(function, "name", None) in given or _MEMOIZES.search(decorators):
            return False
        for node in ast.walk(function):
            if node is function or getattr(node, "lineno", line + 1) > line:
                continue
            inside = node.end_lineno >= line  # type: ignore[attr-defined]
            decides = inside or any(isinstance(part, _LEAVES) for part in ast.walk(node))
            if self.scope(node) is not function or not decides:
                continue
            match node:
                case ast.For(iter=test) | ast.While(test) if not outermost:
                    if not self._is_fixed(test, function):
                        return False
                case ast.If(test) | ast.IfExp(test) | (ast.BoolOp() as test):
                    if not self._is_fixed(test, function):
                        return False
                case ast.Try() | ast.Match() | ast.ListComp() | ast.GeneratorExp():
                    return False
        return True

    def _is_fixed(self, test: ast.expr, function: Any) -> bool:
        """A flag or a table that is set once, outside the function."""
        own = {getattr(node, "arg", None) for node in ast.walk(function)} - {"self"}
        for node in ast.walk(test):
            match node:
                case ast.Name(name) | ast.Attribute(_, name):
                    if name in own or not self.is_bound_once(name):
                        return False
                    if any(_assigns(use, self, function) for use in self.uses(name)):
                        return False
                case ast.Compare(_, [ast.Eq() | ast.NotEq()], [ast.Constant(str())]):
                    pass
                case ast.Constant() | ast.BoolOp() | ast.UnaryOp():
                    pass
                case ast.expr():
                    return False
        return True

    def _function_at(self, place: Place) -> Any:
        tree = self._trees[place[0]]
        functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
        return [tree, *(f for f in functions if f.lineno <= place[1] <= (f.end_lineno or 0))][-1]


def _assigns(node: Any, code: _Code, function: Any) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store) and code.scope(node) is function


def _appends(code: _Code, node: Any) -> bool:
    return getattr(code.parents[node], "attr", "") in ("append", "appendleft")


def _makes_it(code: _Code, node: Any) -> bool:
    statement = next(outer for outer in code.around(node) if isinstance(outer, ast.stmt))
    made = getattr(statement, "value", None)
    if isinstance(targets := code.parents[node], ast.Tuple) and isinstance(made, ast.Tuple):
        made = dict(zip(targets.elts, made.elts, strict=False)).get(node)
    empty = made is not None and re.fullmatch(r"\[\]|(\w+\.)?(list|deque)\(\)", ast.unparse(made))
    alone = len(getattr(statement, "targets", ())) <= 1
    return isinstance(getattr(node, "ctx", None), ast.Store) and bool(empty) and alone


def _reads(code: _Code, node: Any) -> bool:
    """The newest item, a summary or a printed length. Whoever gets an old item may empty it."""
    parent = code.parents[node]
    if isinstance(parent, ast.Subscript):
        summed = called(code.parents[parent]) in _SUMMARIES
        return isinstance(parent.ctx, ast.Load) and (summed or ast.unparse(parent.slice) == "-1")
    printed = any(isinstance(outer, ast.JoinedStr) for outer in code.around(node))
    return printed and source.name_of(getattr(parent, "func", parent)) == "len"
