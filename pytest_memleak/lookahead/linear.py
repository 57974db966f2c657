"""Works out from a few readings of a condition's leaves when its truth will change.

Each leaf is taken to go on in a straight line. An expression of such lines is itself made of
straight pieces: `step % 1000` rises for 1,000 visits and then drops. So an expression is evaluated
to a value, a slope, and the number of visits for which that piece lasts. By going from the end of
one piece to the next, a change that is millions of visits away is found as fast as a near one.
"""

import ast
import bisect
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .syntax import operands
from .values import NONE, SOMETHING, RandomDraw, Reading, is_number

MAX_CHANGES = 8  # A truth that changes this often is taken to go on changing for ever.
_MAX_PIECES = 400  # This bounds the work for an expression that bends often and never changes.
_MAX_EXPONENT = 64  # A higher power could take long to calculate, and is no count of steps.
_MIN_UNEVEN_READINGS = 3  # Any two different numbers would look like a rising or a falling sum.
_CLOCK_TOLERANCE = 0.3  # The job reads its clock at a slightly different moment than we read ours.
_ROUNDING_ERROR = 1e-9  # This is far above that of a few float operations, relative to the result.
_COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
}


class LinearValue(NamedTuple):
    """A value at one visit, and how it goes on from there."""

    value: Any
    slope: float = 0  # per visit
    lasts: float = math.inf  # the visits, this one included, for which the slope holds


# Here and below, None stands for a value that is not known.
Leaves = Mapping[ast.expr, LinearValue | None]


def fit_exactly(readings: Sequence[Reading], gap: int) -> LinearValue | None:
    """Returns the line of a constant or a counter, from readings that are `gap` steps apart."""
    last = readings[-1]
    if last is None:
        return None
    if all(reading == last for reading in readings[:-1]):
        return LinearValue(last)
    if not all(map(is_number, readings)):
        return None
    rise, *other_rises = _differences(readings)
    if other_rises:
        is_a_line = all(math.isclose(other, rise, rel_tol=_ROUNDING_ERROR) for other in other_rises)
    else:  # Any two numbers lie on a line, so two must move as a counter does.
        is_a_line = abs(rise) in (1, gap)
    return LinearValue(last, rise) if is_a_line and math.isfinite(rise) else None


def fit_on_average(readings: Sequence[Reading]) -> LinearValue | None:
    """Returns the mean line of a sum that rises unevenly, such as a count of tokens."""
    if len(readings) < _MIN_UNEVEN_READINGS or any(type(r) is not int for r in readings):
        return None
    rises = _differences(readings)
    return LinearValue(readings[-1], sum(rises) / len(rises)) if min(rises) > 0 else None


def fit_to_clock(
    readings: Sequence[Reading], times: Sequence[float], tick_seconds: float
) -> LinearValue | None:
    """Returns the line of a value that keeps pace with `times`, for visits one tick apart."""
    if any(type(reading) is not float for reading in readings):
        return None
    pairs = zip(_differences(readings), _differences(times), strict=True)
    keeps_pace = all(abs(rise - wait) < _CLOCK_TOLERANCE * wait for rise, wait in pairs)
    return LinearValue(readings[-1], tick_seconds) if keeps_pace else None


def truth_changes(test: ast.expr, leaves: Leaves) -> list[int]:
    """Returns the visits, counted from the last one read, at which a test's truth will change."""
    changes: list[int] = []
    visit, before = 0, None
    for _ in range(_MAX_PIECES):
        truth = _truth(_evaluate(test, leaves, visit))
        if truth is None:
            break
        if before is not None and truth.value != before:
            changes.append(visit)
        if truth.lasts == math.inf or len(changes) == MAX_CHANGES:
            break
        visit, before = visit + int(truth.lasts), truth.value
    return changes


def probability(test: ast.expr, leaves: Leaves) -> float | None:
    """Returns the probability of the rarer outcome of a test such as `random() < 0.01`."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            sides = [_evaluate(side, leaves, 0) for side in operands(node)]
            values = [side.value for side in sides if side and not side.slope]
            thresholds = [value for value in values if type(value) is float and 0 < value < 1]
            if thresholds and any(type(value) is RandomDraw for value in values):
                return min(thresholds[0], 1 - thresholds[0])
    return None


def _differences(numbers: Sequence[Any]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(numbers)]


def _whole_visits(visits: float) -> int:
    """Rounds the length of a piece up, unless only a rounding error puts it above a whole number.

    A piece that ends too soon is merely evaluated again, but one that ends late hides a change.
    """
    return max(math.ceil(visits * (1 - _ROUNDING_ERROR)), 1)


def _evaluate(node: ast.expr, leaves: Leaves, visit: int) -> LinearValue | None:
    """Returns the piece of an expression that begins at a coming visit."""
    if node in leaves:
        leaf = leaves[node]
        if leaf and leaf.slope:
            return leaf._replace(value=leaf.value + leaf.slope * visit)
        return leaf
    parts = [_evaluate(part, leaves, visit) for part in operands(node)]
    try:
        return _apply(node, parts)
    except (ArithmeticError, ValueError):  # The job's own code would fail at this visit too.
        return None


def _apply(node: ast.expr, parts: list[LinearValue | None]) -> LinearValue | None:
    """Applies a node's operator or function to the values of its operands."""
    match node:
        case ast.BoolOp(connective):
            return _connect(list(map(_truth, parts)), decisive=isinstance(connective, ast.Or))
        case ast.Compare(_, comparisons):
            return _connect(list(map(_compare, parts, comparisons, parts[1:])), decisive=False)
        case ast.UnaryOp(ast.Not()):
            truth = _truth(parts[0])
            return truth._replace(value=not truth.value) if truth else None
        case ast.Call(ast.Name("bool")):
            return _truth(parts[0])
    numbers = [part for part in parts if part and isinstance(part.value, int | float)]
    if len(numbers) < len(parts):
        return None
    match node:
        case ast.UnaryOp(ast.USub()):
            return _negate(numbers[0])
        case ast.BinOp(op=operation):
            return _calculate(numbers[0], operation, numbers[1])
        case ast.Call(ast.Name(name)):
            return _call_builtin(name, numbers)
    return None


def _truth(value: LinearValue | None) -> LinearValue | None:
    if value is None or type(value.value) is RandomDraw:
        return None
    if not value.slope:
        return value._replace(value=bool(value.value))
    return _compare(value, ast.NotEq(), LinearValue(0))


def _connect(truths: Sequence[LinearValue | None], decisive: bool) -> LinearValue | None:
    """Returns `or` if one True is `decisive`, and `and` if one False is.

    A part that is not known is taken to leave the decision to the others.
    """
    known = [truth for truth in truths if truth]
    if deciding := [truth.lasts for truth in known if truth.value == decisive]:
        return LinearValue(decisive, 0, max(deciding))
    return LinearValue(not decisive, 0, min(truth.lasts for truth in known)) if known else None


def _compare(
    left: LinearValue | None, comparison: ast.cmpop, right: LinearValue | None
) -> LinearValue | None:
    if left is None or right is None:
        return None
    if isinstance(comparison, ast.In | ast.NotIn):
        return _is_member(left, right, negated=isinstance(comparison, ast.NotIn))
    compare, a, b = _COMPARISONS[type(comparison)], left.value, right.value
    lasts = min(left.lasts, right.lasts)
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        # Of an object that was read as SOMETHING, we know only that it is not None.
        can_tell = NONE in (a, b) or SOMETHING not in (a, b)
        is_equality = compare in (operator.eq, operator.ne)
        return LinearValue(compare(a, b), 0, lasts) if can_tell and is_equality else None
    if closing_speed := left.slope - right.slope:
        visits_until_equal = (b - a) / closing_speed
        if 0 <= visits_until_equal < math.inf:
            lasts = min(lasts, _whole_visits(visits_until_equal))
    return LinearValue(compare(a, b), 0, lasts)


def _is_member(item: LinearValue, container: LinearValue, negated: bool) -> LinearValue | None:
    """Returns `item in container` for a whole number that stands still or rises."""
    number, members = item.value, container.value
    if not (isinstance(number, int) and isinstance(members, range | frozenset)) or item.slope < 0:
        return None
    is_inside, lasts = number in members, min(item.lasts, container.lasts)
    if item.slope and is_inside:
        lasts = 1
    elif item.slope:
        ordered = members if isinstance(members, range) else sorted(members)
        if ahead := ordered[bisect.bisect_right(ordered, number) :]:
            lasts = min(lasts, math.ceil((ahead[0] - number) / item.slope))
    return LinearValue(is_inside != negated, 0, lasts)


def _calculate(a: LinearValue, operation: ast.operator, b: LinearValue) -> LinearValue | None:
    """Returns the result of a binary operator, if that is made of straight pieces."""
    lasts = min(a.lasts, b.lasts)
    match operation:
        case ast.Add():
            return LinearValue(a.value + b.value, a.slope + b.slope, lasts)
        case ast.Sub():
            return LinearValue(a.value - b.value, a.slope - b.slope, lasts)
        case ast.Mult() if not (a.slope and b.slope):
            return LinearValue(a.value * b.value, a.value * b.slope + b.value * a.slope, lasts)
    if b.slope:
        return None
    return _calculate_with_constant(a._replace(lasts=lasts), operation, b.value)


def _calculate_with_constant(a: LinearValue, operation: ast.operator, b: Any) -> LinearValue | None:
    match operation:
        case ast.Div():
            return LinearValue(a.value / b, a.slope / b, a.lasts)
        case ast.Pow() if not a.slope and abs(b) < _MAX_EXPONENT:
            return a._replace(value=a.value**b)
        case ast.LShift() if not a.slope and abs(b) < _MAX_EXPONENT:
            return a._replace(value=a.value * 2**b)
        case ast.FloorDiv() if b > 0:
            return _divide(a, b).quotient
        case ast.Mod() if b > 0:
            return _divide(a, b).remainder
        case ast.BitAnd() if _is_a_mask_of_low_bits(b):
            return _divide(a, b + 1).remainder
    return None


def _is_a_mask_of_low_bits(number: object) -> bool:
    return type(number) is int and number > 0 and number & (number + 1) == 0


def _call_builtin(name: str, arguments: list[LinearValue]) -> LinearValue | None:
    first = arguments[0]
    match name:
        case "int" if first.slope % 1:
            return _divide(first, 1).quotient
        case "int":
            return first._replace(value=int(first.value))
        case "float":
            return first
        case "abs":
            return _largest([first, _negate(first)])
        case "max" if len(arguments) > 1:
            return _largest(arguments)
        case "min" if len(arguments) > 1:
            return _negate(_largest(list(map(_negate, arguments))))
    return None


def _negate(number: LinearValue) -> LinearValue:
    return LinearValue(-number.value, -number.slope, number.lasts)


def _largest(numbers: Sequence[LinearValue]) -> LinearValue:
    """Returns the largest number, for as long as no other overtakes it."""
    largest = max(numbers)  # Of equal values, this is the one that rises fastest.
    leads = (_compare(largest, ast.GtE(), other) for other in numbers)
    return largest._replace(lasts=min(lead.lasts for lead in leads if lead))


class _Division(NamedTuple):
    """The two results of `divmod`."""

    quotient: LinearValue
    remainder: LinearValue


def _divide(number: LinearValue, divisor: float) -> _Division:
    """Returns `divmod` by a positive constant, until the remainder next wraps round."""
    quotient, remainder = divmod(number.value, divisor)
    slope, lasts = number.slope, number.lasts
    if slope % divisor == 0:  # The remainder is the same at every visit.
        return _Division(
            LinearValue(quotient, slope // divisor, lasts), LinearValue(remainder, 0, lasts)
        )
    wraps_in = (divisor - remainder) / slope if slope > 0 else remainder // -slope + 1
    lasts = min(lasts, _whole_visits(wraps_in))
    return _Division(LinearValue(quotient, 0, lasts), LinearValue(remainder, slope, lasts))
