"""The places in a function's source at which it could take another way."""

import ast
import builtins
import enum
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_WRAPS = (ast.Mod, ast.FloorDiv, ast.BitAnd)
_ARITHMETIC = re.compile(r"(math|np|numpy)\.\w+|min|max|abs|int|float|round|pow|cos|sqrt")
_SEARCHES = ("bisect", "searchsorted")  # their answer changes at each item of a table
_UNROLLED = 8
CONVERSIONS = ("int", "float", "bool", "abs", "min", "max")


class Kind(enum.Enum):
    TEST = enum.auto()  # its truth chooses a way
    LOOP = enum.auto()  # the head of a `for`; the expression is its iterable
    WRAP = enum.auto()  # an index or a slice that may limit a container, but runs no other code


@dataclass(eq=False)
class Site:
    kind: Kind
    test: ast.expr
    line: int
    ends: ast.AST | None = None  # the loop that it leaves
    statement: ast.AST | None = None  # that it steers
    leaves: list[ast.expr] = field(default_factory=list)
    members: set[ast.expr] = field(default_factory=set)  # the leaves that stand after `in`

    def __post_init__(self) -> None:
        self.leaves = [self.test] if self.kind is Kind.LOOP else [*self._leaves(self.test)]

    def _leaves(self, node: ast.expr) -> Iterator[ast.expr]:
        if isinstance(node, ast.Compare) and isinstance(node.ops[-1], ast.In | ast.NotIn):
            self.members.add(node.comparators[-1])
        if (parts := operands(node)) and node not in self.members:
            for part in parts:
                yield from self._leaves(part)
        else:
            yield node


@dataclass
class Outline:
    """Of one function."""

    # By each line of a statement's head: that head's lines, and its sites.
    heads: dict[int, tuple[range, list[Site]]] = field(default_factory=dict)
    loops: list[Any] = field(default_factory=list)
    arithmetic: bool = False  # it only calculates, as a learning rate's schedule does
    lines: range = range(0)
    sums: frozenset[str] = frozenset()  # the variables that it adds to

    def is_a_sum(self, node: ast.AST) -> bool:
        return _key(node) in self.sums

    def loops_around(self, line: int) -> list[Any]:
        return [loop for loop in self.loops if loop.lineno <= line <= loop.end_lineno]


def operands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BoolOp(_, values):
            return values
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.Call(ast.Name(name), arguments, []) if name in CONVERSIONS:
            return arguments
    return []


def called(node: ast.AST) -> str:
    """The last name of what a call calls."""
    function = getattr(node, "func", None)
    return str(getattr(function, "attr", getattr(function, "id", "")))


def names(node: ast.AST) -> set[str]:
    return {getattr(part, "attr", getattr(part, "id", "")) for part in ast.walk(node)} - {""}


def calls(node: ast.AST) -> set[str]:
    return set(map(called, ast.walk(node))).difference(vars(builtins), [""])


def outline(code: CodeType, module: dict[str, Any]) -> Outline | None:
    """None if it has no source."""
    scope = _scope(code, linecache.getlines(code.co_filename, module))
    if scope is None:
        return None
    body = scope.body
    if isinstance(scope, ast.Lambda):
        body = [ast.copy_location(ast.Return(body), body)]
    statements = [*_statements(body, ())]
    made = Outline(loops=[s for s, _ in statements if isinstance(s, _LOOPS)])
    made.lines = range(code.co_firstlineno, getattr(scope, "end_lineno", 10**9) + 1)
    added = (s for s, _ in statements if isinstance(s, ast.AugAssign) and type(s.op) is ast.Add)
    made.sums = frozenset(_key(statement.target) for statement in added) - {"?"}
    heads = [(statement, around, _head(statement)) for statement, around in statements]
    nodes = [node for *_, head in heads for node in head]
    made.arithmetic = all(map(_only_calculates, nodes))
    definitions = _Definitions([statement for statement, _ in statements])
    for statement, around, head in heads:
        if sites := [*_sites(statement, around, head, definitions)]:
            last = max(getattr(node, "end_lineno", 0) for node in head)
            lines = range(statement.lineno, last + 1)
            for line in lines:
                made.heads.setdefault(line, (lines, []))[1].extend(sites)
    return made


def only_measures(code: CodeType) -> bool:
    """Whether a function only calculates with the lengths of things, and so changes nothing."""
    scope = _scope(code, linecache.getlines(code.co_filename))
    raised = {node.exc for node in ast.walk(scope or ast.Pass()) if isinstance(node, ast.Raise)}
    return scope is not None and all(
        node in raised or called(node) in ("len", "isinstance") or _only_calculates(node)
        for node in ast.walk(scope)
    )


def _scope(code: CodeType, lines: list[str]) -> Any:
    """Only the function's own lines are parsed where that works: a trainer's files are long."""
    first = code.co_firstlineno
    if first > len(lines):
        return None
    texts = ["".join(lines)]
    if not code.co_name.startswith("<"):
        depth = len(lines[first - 1]) - len(lines[first - 1].lstrip())
        last = max(line or first for *_, line in code.co_lines())
        while last < len(lines) and not lines[last][: depth + 1].strip(" \t\r\n)]}"):
            last += 1
        before = "\n" * (first - 2) + ("if 1:\n" if depth else "\n" * (first > 1))
        texts.insert(0, before + "".join(lines[first - 1 : last]))
    for text in texts:
        try:
            tree = compile(text, "<ahead>", "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        except (SyntaxError, ValueError):
            continue
        if code.co_name == "<module>":
            return tree
        for node in ast.walk(tree):
            if isinstance(node, _FUNCTIONS) and getattr(node, "name", "<lambda>") == code.co_name:
                decorators = getattr(node, "decorator_list", [])
                if first == min(part.lineno for part in (node, *decorators)):
                    return node
    return None


def _statements(body: list[Any], around: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each with the statements around it."""
    for statement in body:
        if not isinstance(statement, (*_FUNCTIONS, ast.ClassDef, ast.Assert)):
            yield statement, around
            parts = (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
            for part in (statement, *parts):
                for name in ("body", "orelse", "finalbody"):
                    yield from _statements(getattr(part, name, []), (*around, statement))


def _head(statement: ast.stmt) -> list[ast.AST]:
    """The expressions that run at the statement's own lines."""
    parts = ast.iter_child_nodes(statement)
    pending = [part for part in parts if isinstance(part, ast.expr | ast.withitem)]
    for node in pending:
        if not isinstance(node, ast.Lambda):
            pending += (p for p in ast.iter_child_nodes(node) if p._fields)  # type: ignore[misc]
    return pending  # type: ignore[return-value]


def _only_calculates(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name)):
            return bool(_ARITHMETIC.fullmatch(name))
        case ast.Call(ast.Attribute(ast.Name(home), name)):
            return bool(_ARITHMETIC.fullmatch(f"{home}.{name}"))
        case ast.Call() | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
    return True


def _key(node: ast.AST) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{_key(owner)}.{name}"
    return "?"


class _Definitions:
    """Of the variables whose course a few steps do not show."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._wraps = dict(pair for statement in statements for pair in _wraps(statement))
        self._clamps = {
            _key(statement.targets[0]): statement.value
            for statement in statements
            if isinstance(statement, ast.Assign) and operands(statement.value)
            if {"min", "max"} & set(map(called, ast.walk(statement.value)))
        }

    def readings(self, test: ast.expr) -> Iterator[dict[str, ast.expr]]:
        """A clamp stands still until a ramp begins, but its parts may be unknown: both are read."""
        yield self._wraps
        if self._clamps and self._clamps.keys() & set(map(_key, ast.walk(test))) - {"?"}:
            yield self._wraps | self._clamps


def _wraps(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    """A few steps do not show that `phase = step % n` wraps, so a test of it is given the sum."""
    match statement:
        case ast.Assign([ast.Tuple([whole, rest])], ast.Call(ast.Name("divmod"), [a, b])):
            yield _key(whole), ast.BinOp(a, ast.FloorDiv(), b)
            yield _key(rest), ast.BinOp(a, ast.Mod(), b)
        case ast.AugAssign(target, ast.Mod() as operator, value):
            yield _key(target), ast.BinOp(target, operator, value)
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            inner = operands(value)[0] if called(value) == "int" and operands(value) else value
            if isinstance(inner, ast.BinOp) and (
                isinstance(inner.op, _WRAPS) or inner is not value
            ):
                yield _key(target), value


def _expanded(node: ast.expr, definitions: dict[str, ast.expr]) -> ast.expr:
    def each(*parts: ast.expr) -> list[ast.expr]:
        return [_expanded(part, definitions) for part in parts]

    match node:
        case ast.Call(ast.Attribute(queue, "full"), []):
            return _is_full(queue)
        case ast.Call(ast.Attribute(queue, "qsize"), []):
            return _call("len", ast.Attribute(queue, "queue"))
        case ast.NamedExpr(_, ast.BinOp(op=ast.Mod() | ast.FloorDiv()) as value):
            return value
        case ast.Subscript(ast.Call(ast.Name("divmod"), [a, b]), ast.Constant(index)):
            return ast.BinOp(a, ast.Mod() if index else ast.FloorDiv(), b)
        case ast.BoolOp(operator, values):
            return ast.BoolOp(operator, each(*values))
        case ast.BinOp(left, operator, right):
            return ast.BinOp(*each(left), operator, *each(right))  # type: ignore[arg-type,call-arg]
        case ast.UnaryOp(operator, operand):
            return ast.UnaryOp(operator, _expanded(operand, definitions))
        case ast.Compare(left, operators, others):
            return ast.Compare(_expanded(left, definitions), operators, each(*others))
    return node if "?" in _key(node) else definitions.get(_key(node), node)


def _sites(
    statement: Any, around: tuple[Any, ...], head: list[ast.AST], definitions: _Definitions
) -> Iterator[Site]:
    tests, ends = [], None
    match statement:
        case ast.For() | ast.AsyncFor():
            yield Site(Kind.LOOP, statement.iter, statement.lineno, statement)
            return
        case ast.If(_, [*_, ast.Raise(error)], []) if not _stops_an_iteration(error):
            return
        case ast.If(test, body):
            tests = [test]
            if isinstance(body[-1], ast.Break | ast.Return) or _exits(body[-1]):
                loops = [outer for outer in around if isinstance(outer, _LOOPS)]
                ends = loops[-isinstance(body[-1], ast.Break)] if loops else None
        case ast.While(test):
            tests, ends = [test], statement
        case ast.Return(ast.BinOp(op=ast.Mod()) as value):
            tests = [value]
        case ast.Match(subject, cases):
            values = [c.pattern.value for c in cases if isinstance(c.pattern, ast.MatchValue)]
            tests = [ast.Compare(subject, [ast.Eq()], [value]) for value in values]
    inside = {part for test in tests for part in ast.walk(test)}
    catches = any(getattr(outer, "handlers", None) or _suppresses(outer) for outer in around)
    for node in head:
        match node:
            case ast.Call(ast.Name("next"), [source, *default]) if default or catches:
                tests.append(ast.Compare(_call("<left>", source), [ast.Lt()], [ast.Constant(0)]))
            case ast.Call(ast.Attribute(table, "get" | "pop"), [key, *_]):
                tests.append(ast.Compare(key, [ast.In()], [table]))
            case ast.Call(ast.Attribute(queue, "put_nowait")) if catches:
                tests.append(_is_full(queue))
            case ast.Call(_, [table, key]) if called(node).startswith(_SEARCHES):
                tests.append(ast.Compare(key, [ast.In()], [table]))
            case ast.GeneratorExp(made, [over]) | ast.ListComp(made, [over]) if _is_a_test(made):
                tests += _unrolled(getattr(made, "test", made), over.target, over.iter)
                inside.update(ast.walk(made))
            case ast.comprehension(target, items, conditions):
                tests += (one for test in conditions for one in _unrolled(test, target, items))
                inside.update(part for test in conditions for part in ast.walk(test))
            case _ if node in inside:
                pass
            case ast.expr() if _is_a_test(node):
                tests.append(getattr(node, "test", node))
                inside.update(ast.walk(tests[-1]))
            case ast.BinOp(op=ast.Mod()):
                yield Site(Kind.WRAP, node, node.lineno)
            case ast.Subscript(whole, ast.Slice(ast.UnaryOp(ast.USub(), kept), None)) | (
                ast.Subscript(whole, ast.Slice(None, ast.UnaryOp(ast.USub(), kept)), ast.Del())
            ):
                longer = ast.Compare(_call("len", whole), [ast.Gt()], [kept])
                yield Site(Kind.WRAP, longer, node.lineno)
    for index, test in enumerate(tests):
        line = getattr(test, "lineno", statement.lineno)
        for known in definitions.readings(test):
            yield Site(Kind.TEST, _expanded(test, known), line, None if index else ends, statement)


def _is_a_test(node: ast.expr) -> bool:
    negates = isinstance(getattr(node, "op", None), ast.Not)
    return negates or isinstance(node, ast.Compare | ast.BoolOp | ast.IfExp)


def _unrolled(test: ast.expr, target: ast.expr, items: ast.expr) -> Iterator[ast.expr]:
    """A comprehension's variables are gone when its line has run, so each item gets a test."""

    def replaced(node: Any, values: dict[str, ast.expr]) -> Any:
        if isinstance(node, list):
            return [replaced(part, values) for part in node]
        if isinstance(node, ast.Name) or not isinstance(node, ast.AST):
            return values.get(getattr(node, "id", ""), node)
        return type(node)(**{k: replaced(part, values) for k, part in ast.iter_fields(node)})

    for index in range(_UNROLLED if names(target) & names(test) else 1):
        item = _call("<item>", items, ast.Constant(index))
        parts = enumerate(getattr(target, "elts", ()))
        values = {_key(name): ast.Subscript(item, ast.Constant(i)) for i, name in parts}
        yield replaced(test, {_key(target): item, **values})


def _is_full(queue: ast.expr) -> ast.expr:
    length = _call("len", ast.Attribute(queue, "queue"))
    return ast.Compare(length, [ast.GtE()], [ast.Attribute(queue, "maxsize")])


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), [*arguments], [])


def _stops_an_iteration(error: ast.expr | None) -> bool:
    return error is not None and "Iteration" in ast.unparse(error)


def _exits(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and called(statement.value) in ("exit", "quit")


def _suppresses(statement: ast.stmt) -> bool:
    return any(called(item.context_expr) == "suppress" for item in getattr(statement, "items", ()))
