"""Answers small questions about syntax trees."""

import ast
import builtins
import re

# Calls of these builtins are calculated from their arguments, as operators are.
_CALCULATED_CALLS = ("int", "float", "bool", "abs", "min", "max")
_ARITHMETIC_FUNCTION = re.compile(r"(math|np|numpy)\.\w+|min|max|abs|int|float|round|pow|cos|sqrt")


def operands(node: ast.expr) -> list[ast.expr]:
    """Returns what an expression is calculated from, or nothing if it must be read as a whole."""
    match node:
        case ast.BoolOp(_, values):
            return values
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.Call(ast.Name(name), arguments, []) if name in _CALCULATED_CALLS:
            return arguments
    return []


def dotted_name(node: ast.AST) -> str:
    """Returns the text of a name such as `self.step`, or "" for any other expression."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) if start := dotted_name(owner):
            return f"{start}.{name}"
    return ""


def called_name(node: ast.AST) -> str:
    """Returns `save` for the call `self.model.save()`, or "" for what is no call."""
    return _last_name(node.func) if isinstance(node, ast.Call) else ""


def names_in(node: ast.AST) -> set[str]:
    """Returns the names of all the variables and attributes in a tree."""
    return set(map(_last_name, ast.walk(node))) - {""}


def calls_in(node: ast.AST) -> set[str]:
    """Returns the names of all that a tree calls, except builtins."""
    return set(map(called_name, ast.walk(node))).difference(vars(builtins), [""])


def only_calculates(node: ast.AST) -> bool:
    """Returns False if this one node stores into an object, or calls more than arithmetic."""
    match node:
        case ast.Call(function):
            return bool(_ARITHMETIC_FUNCTION.fullmatch(dotted_name(function)))
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
    return True


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return ""
