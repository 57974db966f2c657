"""Finds the places in a function's source at which it could take another way.

Many of them are no `if`. A `next` that may run out, a lookup in a table of milestones and a queue
that may be full are each restated here as a comparison, so that the other modules need to know
only arithmetic and logic. Nothing in this module looks at a running frame.
"""

import ast
import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from ..tracing import source
from .syntax import called_name, calls_in, dotted_name, names_in, only_calculates, operands

Loop = ast.For | ast.AsyncFor | ast.While

# A restated test may call these two functions, which exist only for `values.Reader`.
ITEMS_LEFT = "<items left>"  # (iterator) -> how many items it has yet to give
NTH_ITEM = "<nth item>"  # (collection, n) -> the item that a loop over it would get in round n

_NOT_PART_OF_THE_FLOW = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Assert)
_WRAPPING_OPERATORS = (ast.Mod, ast.FloorDiv, ast.BitAnd)
_TABLE_SEARCHES = ("bisect", "searchsorted")  # Their answer changes at each item of the table.
_MAX_UNROLLED_ITEMS = 8  # A comprehension over more than this goes through data, not triggers.


class Kind(enum.Enum):
    """What a condition decides."""

    TEST = enum.auto()  # Its truth chooses a way.
    LOOP = enum.auto()  # It is the iterable of a `for`, whose length says when the loop ends.
    WRAP = enum.auto()  # It is an index or a slice. It may limit a container, but runs no code.


@dataclass(eq=False)
class Condition:
    """An expression on which the course of a function depends."""

    kind: Kind
    expression: ast.expr
    line: int
    loop: Loop | None = None  # the loop that it can end
    statement: ast.stmt | None = None  # the statement that a test belongs to
    leaves: list[ast.expr] = field(init=False)  # the parts that are read from the frame
    containers: set[ast.expr] = field(init=False)  # the leaves that stand after `in`

    def __post_init__(self) -> None:
        self.containers = set()
        if self.kind is Kind.LOOP:
            self.leaves = [self.expression]
        else:
            self.leaves = list(self._leaves_of(self.expression))

    def _leaves_of(self, node: ast.expr) -> Iterator[ast.expr]:
        if isinstance(node, ast.Compare) and isinstance(node.ops[-1], ast.In | ast.NotIn):
            self.containers.add(node.comparators[-1])
        if (parts := operands(node)) and node not in self.containers:
            for part in parts:
                yield from self._leaves_of(part)
        else:
            yield node


class Head(NamedTuple):
    """The part of a statement that comes before its body, with the conditions in it."""

    lines: range
    conditions: list[Condition]


@dataclass(eq=False)
class Function:
    """What the source says of one function, or of a module's top level."""

    code: CodeType
    lines: range
    heads: dict[int, Head]  # by each of their lines; only those that have a condition
    loops: list[Loop]  # an outer one before those inside it
    sums: frozenset[str]  # the variables that it adds to with `+=`
    only_calculates: bool  # as a learning rate's schedule does

    def adds_to(self, node: ast.expr) -> bool:
        return ast.unparse(node) in self.sums

    def outermost_loop_around(self, line: int) -> Loop | None:
        return next((loop for loop in self.loops if loop.lineno <= line <= last_line(loop)), None)

    def has_similar_loop_after(self, loop: Loop) -> bool:
        """Returns True if a later loop calls some of the same functions, as a next phase would."""
        later = (other for other in self.loops if other.lineno > last_line(loop))
        return any(calls_in(other) & calls_in(loop) for other in later)


class _Statement(NamedTuple):
    """A statement of a function, at any depth."""

    node: ast.stmt
    around: tuple[ast.stmt, ...]  # the statements that it stands in, the outermost first
    head: list[ast.AST]  # the expressions that run on its own lines, each before its parts


def analyse(code: CodeType, module_globals: dict[str, Any]) -> Function | None:
    """Returns the conditions and loops of a function, or None if it has no source."""
    definition = source.definition(code, module_globals)
    if definition is None:
        return None
    if isinstance(definition, ast.Lambda):
        body: Sequence[ast.stmt] = [ast.copy_location(ast.Return(definition.body), definition.body)]
    else:
        body = definition.body
    statements = list(_statements(body, around=()))
    nodes = [statement.node for statement in statements]
    added_to = (n.target for n in nodes if isinstance(n, ast.AugAssign) and type(n.op) is ast.Add)
    end = max(map(last_line, body), default=0)
    return Function(
        code,
        lines=range(code.co_firstlineno, end + 1),
        heads=_heads(statements),
        loops=[node for node in nodes if isinstance(node, Loop)],
        sums=frozenset(ast.unparse(n) for n in added_to if isinstance(n, ast.Name | ast.Attribute)),
        only_calculates=all(only_calculates(n) for statement in statements for n in statement.head),
    )


def last_line(node: ast.AST) -> int:
    """Returns the line on which a node ends, or 0 if it has no position."""
    return getattr(node, "end_lineno", None) or 0


def _statements(body: Sequence[ast.stmt], around: tuple[ast.stmt, ...]) -> Iterator[_Statement]:
    for node in body:
        if isinstance(node, _NOT_PART_OF_THE_FLOW):
            continue
        yield _Statement(node, around, _head_expressions(node))
        for clause in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for block in ("body", "orelse", "finalbody"):
                yield from _statements(getattr(clause, block, []), (*around, node))


def _head_expressions(statement: ast.stmt) -> list[ast.AST]:
    children = ast.iter_child_nodes(statement)
    found: list[ast.AST] = [node for node in children if isinstance(node, ast.expr | ast.withitem)]
    for node in found:  # The list grows as it is read.
        if not isinstance(node, ast.Lambda):  # Its body runs in a frame of its own.
            # Operators and contexts have no fields.
            found.extend(child for child in ast.iter_child_nodes(node) if child._fields)
    return found


def _heads(statements: list[_Statement]) -> dict[int, Head]:
    formulas = _Formulas([statement.node for statement in statements])
    heads: dict[int, Head] = {}
    for statement in statements:
        if conditions := list(_conditions(statement, formulas)):
            lines = range(statement.node.lineno, max(map(last_line, statement.head)) + 1)
            for line in lines:  # Two statements may share a line.
                heads.setdefault(line, Head(lines, [])).conditions.extend(conditions)
    return heads


def _conditions(statement: _Statement, formulas: "_Formulas") -> Iterator[Condition]:
    """Yields the conditions in the head of one statement."""
    node = statement.node
    if isinstance(node, ast.For | ast.AsyncFor):
        yield Condition(Kind.LOOP, node.iter, node.lineno, loop=node)
        return
    if _only_raises(node):
        return
    own_tests = _own_tests(node)
    inner = _InnerTests(statement, own_tests)
    for wrap, line in inner.wraps:
        yield Condition(Kind.WRAP, wrap, line)
    for test in own_tests + inner.tests:
        loop = _loop_ended_by(statement) if test in own_tests else None
        for expression in formulas.spellings_of(test):
            yield Condition(Kind.TEST, expression, getattr(test, "lineno", node.lineno), loop, node)


def _only_raises(statement: ast.stmt) -> bool:
    """Returns True for a check that ends in an error. To stop an iteration is no error."""
    match statement:
        case ast.If(_, [*_, ast.Raise(error)], []):
            return error is None or "Iteration" not in ast.unparse(error)
    return False


def _own_tests(statement: ast.stmt) -> list[ast.expr]:
    """Returns the tests that a statement makes by its nature, as an `if` does."""
    match statement:
        case ast.If(test) | ast.While(test):
            return [test]
        case ast.Return(ast.BinOp(op=ast.Mod()) as remainder):  # The caller will test it.
            return [remainder]
        case ast.Match(subject, cases):
            values = [c.pattern.value for c in cases if isinstance(c.pattern, ast.MatchValue)]
            return [_compare(subject, ast.Eq(), value) for value in values]
    return []


def _loop_ended_by(statement: _Statement) -> Loop | None:
    loops = [outer for outer in statement.around if isinstance(outer, Loop)]
    match statement.node:
        case ast.While() as loop:
            return loop
        case ast.If(_, [*_, ast.Break()]) if loops:
            return loops[-1]
        case ast.If(_, [*_, ast.Return()]) if loops:
            return loops[0]
        case ast.If(_, [*_, ast.Expr(call)]) if loops and called_name(call) in ("exit", "quit"):
            return loops[0]
    return None


class _InnerTests:
    """Collects the tests and the wraps that lie within the expressions of a statement's head."""

    def __init__(self, statement: _Statement, own_tests: list[ast.expr]) -> None:
        self.tests: list[ast.expr] = []
        self.wraps: list[tuple[ast.expr, int]] = []  # each with its line
        self._catches_errors = any(map(_catches_errors, statement.around))
        self._covered: set[ast.AST] = set()  # the parts of the tests that are known already
        self._cover(own_tests)
        for node in statement.head:
            self._look_at(node)

    def _look_at(self, node: ast.AST) -> None:
        if hidden := _test_within_a_call(node, self._catches_errors):
            self.tests.append(hidden)
            return
        match node:
            case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]) if _is_a_test(item):
                self.tests.extend(_unrolled(_test_of(item), loop))
                self._cover([item])
            case ast.comprehension(ifs=filters):
                for test in filters:
                    self.tests.extend(_unrolled(test, node))
                self._cover(filters)
            case ast.expr() if node not in self._covered:
                if _is_a_test(node):
                    self.tests.append(_test_of(node))
                    self._cover([_test_of(node)])
                elif wrap := _wrap_in(node):
                    self.wraps.append((wrap, node.lineno))

    def _cover(self, tests: Iterable[ast.expr]) -> None:
        for test in tests:
            self._covered.update(ast.walk(test))


def _catches_errors(statement: ast.stmt) -> bool:
    """Returns True for a `try` with an `except`, and for `with suppress(...)`."""
    contexts = (item.context_expr for item in getattr(statement, "items", ()))
    return bool(getattr(statement, "handlers", None)) or "suppress" in map(called_name, contexts)


def _is_a_test(node: ast.expr) -> bool:
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_negation or isinstance(node, ast.Compare | ast.BoolOp | ast.IfExp)


def _test_of(node: ast.expr) -> ast.expr:
    return node.test if isinstance(node, ast.IfExp) else node


def _test_within_a_call(node: ast.AST, catches_errors: bool) -> ast.expr | None:
    """Returns the test that a well-known function makes inside, written out as a comparison."""
    match node:
        case ast.Call(ast.Name("next"), [iterator, *default]) if default or catches_errors:
            return _compare(_call(ITEMS_LEFT, iterator), ast.Lt(), ast.Constant(0))
        case ast.Call(ast.Attribute(table, "get" | "pop"), [key, *_]):
            return _compare(key, ast.In(), table)
        case ast.Call(ast.Attribute(queue, "put_nowait")) if catches_errors:
            return _is_full(queue)
        case ast.Call(_, [table, key]) if called_name(node).startswith(_TABLE_SEARCHES):
            return _compare(key, ast.In(), table)
    return None


def _wrap_in(node: ast.expr) -> ast.expr | None:
    """Returns what changes once `i % n` wraps, or once `items[-n:]` or `del items[:-n]` cuts."""
    match node:
        case ast.BinOp(op=ast.Mod()):
            return node
        case ast.Subscript(items, ast.Slice(ast.UnaryOp(ast.USub(), kept), None)):
            return _compare(_call("len", items), ast.Gt(), kept)
        case ast.Subscript(items, ast.Slice(None, ast.UnaryOp(ast.USub(), kept)), ast.Del()):
            return _compare(_call("len", items), ast.Gt(), kept)
    return None


def _unrolled(test: ast.expr, loop: ast.comprehension) -> Iterator[ast.expr]:
    """Yields a comprehension's test once for each of its first items.

    The comprehension's variables are gone when its line has run, so they cannot be read. Each is
    replaced by an expression for the item that it stood for.
    """
    depends_on_the_item = names_in(loop.target) & names_in(test)
    for index in range(_MAX_UNROLLED_ITEMS if depends_on_the_item else 1):
        item = _call(NTH_ITEM, loop.iter, ast.Constant(index))
        replacements = {dotted_name(loop.target): item}
        for position, variable in enumerate(getattr(loop.target, "elts", ())):
            replacements[dotted_name(variable)] = ast.Subscript(item, ast.Constant(position))
        yield _copy_with(test, replacements)


def _copy_with(node: Any, replacements: dict[str, ast.expr]) -> Any:
    """Returns a copy of a tree in which some variables are replaced."""
    if isinstance(node, list):
        return [_copy_with(part, replacements) for part in node]
    if isinstance(node, ast.Name):
        return replacements.get(node.id, node)
    if isinstance(node, ast.AST):
        fields = {name: _copy_with(part, replacements) for name, part in ast.iter_fields(node)}
        return type(node)(**fields)
    return node


class _Formulas:
    """The assignments of a function whose course a few steps do not show.

    After `phase = step % 1000`, the first readings of `phase` look like a counter's that never
    wraps. After `weight = max(0, step - 400)`, `weight` seems to stand still. So in a test, such a
    variable is replaced by its formula.
    """

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._wrapping: dict[str, ast.expr] = {}
        self._clamped: dict[str, ast.expr] = {}
        for statement in statements:
            for target, formula in _wrapping_assignments(statement):
                if name := dotted_name(target):
                    self._wrapping[name] = formula
            if isinstance(statement, ast.Assign) and _is_clamped(statement.value):
                self._clamped[dotted_name(statement.targets[0])] = statement.value
        self._clamped.pop("", None)

    def spellings_of(self, test: ast.expr) -> Iterator[ast.expr]:
        """Yields a test with its formulas written out.

        The parts of a clamp may be unreadable, so a test with one is also yielded without it.
        """
        yield _written_out(test, self._wrapping)
        if self._clamped and any(dotted_name(node) in self._clamped for node in ast.walk(test)):
            yield _written_out(test, self._wrapping | self._clamped)


def _wrapping_assignments(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yields each target that a statement gives a remainder or a quotient, with its formula."""
    match statement:
        case ast.Assign([ast.Tuple([quotient, remainder])], ast.Call(ast.Name("divmod"), [a, b])):
            yield quotient, ast.BinOp(a, ast.FloorDiv(), b)
            yield remainder, ast.BinOp(a, ast.Mod(), b)
        case ast.AugAssign(variable, ast.Mod(), divisor):
            yield variable, ast.BinOp(variable, ast.Mod(), divisor)
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            if _wraps_or_rounds(value):
                yield target, value


def _wraps_or_rounds(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(_, operator):
            return isinstance(operator, _WRAPPING_OPERATORS)
        case ast.Call(ast.Name("int"), [ast.BinOp(), *_], []):
            return True
    return False


def _is_clamped(node: ast.expr) -> bool:
    called = set(map(called_name, ast.walk(node)))
    return bool(operands(node)) and not called.isdisjoint(("min", "max"))


def _written_out(node: ast.expr, formulas: dict[str, ast.expr]) -> ast.expr:
    """Returns an expression with its variables replaced by `formulas`, and idioms restated."""

    def part(inner: ast.expr) -> ast.expr:
        return _written_out(inner, formulas)

    match node:
        case ast.BoolOp(connective, values):
            return ast.BoolOp(connective, [part(value) for value in values])
        case ast.BinOp(left, operator, right):
            return ast.BinOp(part(left), operator, part(right))
        case ast.UnaryOp(sign, operand):
            return ast.UnaryOp(sign, part(operand))
        case ast.Compare(left, comparisons, others):
            return ast.Compare(part(left), comparisons, [part(other) for other in others])
    return _restated_idiom(node) or formulas.get(dotted_name(node), node)


def _restated_idiom(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(queue, "full"), []):
            return _is_full(queue)
        case ast.Call(ast.Attribute(queue, "qsize"), []):
            return _queue_length(queue)
        case ast.NamedExpr(_, ast.BinOp(op=ast.Mod() | ast.FloorDiv()) as value):
            return value
        case ast.Subscript(ast.Call(ast.Name("divmod"), [a, b]), ast.Constant(index)):
            return ast.BinOp(a, ast.Mod() if index else ast.FloorDiv(), b)
    return None


def _is_full(queue: ast.expr) -> ast.expr:
    return _compare(_queue_length(queue), ast.GtE(), ast.Attribute(queue, "maxsize"))


def _queue_length(queue: ast.expr) -> ast.expr:
    return _call("len", ast.Attribute(queue, "queue"))


def _compare(left: ast.expr, comparison: ast.cmpop, right: ast.expr) -> ast.expr:
    return ast.Compare(left, [comparison], [right])


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
