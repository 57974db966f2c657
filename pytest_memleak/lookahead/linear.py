"""From a few readings of a test's operands to the visits at which its truth will change.

A value is followed as a line until the next visit at which it could bend, so a change that is
millions of visits away is found as soon as the next one.
"""

import ast
import bisect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .syntax import operands


class Chance(NamedTuple):
    """A random number below this."""

    limit: float


# A string stands for anything that can only be equal or not, and None for what is not known.
Reading = int | float | str | Chance | range | frozenset[int] | None
NONE, SOMETHING = "", "?"
FLIPS = 8  # so many, and it is taken to go on for ever
_MOST_PIECES = 400
_CLOCK_TOLERANCE = 0.3
_COMPARE = {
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
    value: Any
    slope: float = 0  # per visit
    lasts: float = math.inf  # visits, this one included, for which the line holds


Leaves = Mapping[ast.expr, LinearValue | None]


def by_visit(readings: Sequence[Reading], gap: int) -> LinearValue | None:
    """The line through readings taken `gap` steps apart, from the last on."""
    *earlier, last = readings
    if last is None or all(reading == last for reading in earlier):
        return None if last is None else LinearValue(last)
    numbers = [reading for reading in readings if type(reading) in (int, float)]
    if len(numbers) < len(readings):
        return None
    rises: list[Any] = [*map(operator.sub, numbers[1:], numbers)]
    even = all(math.isclose(rise, rises[0], rel_tol=1e-9) for rise in rises)
    # Any two numbers lie on a line, so two must move as a counter does.
    counts = len(rises) > 1 or abs(rises[0]) in (1, gap)
    return LinearValue(last, rises[0]) if even and counts and math.isfinite(rises[0]) else None


def on_average(readings: Sequence[Reading]) -> LinearValue | None:
    """For a sum that rises unevenly, such as a count of tokens."""
    counts = [reading for reading in readings if type(reading) is int]
    if len(counts) < max(len(readings), 3) or not all(map(operator.lt, counts, counts[1:])):
        return None
    return LinearValue(counts[-1], (counts[-1] - counts[0]) / (len(counts) - 1))


def by_clock(readings: Sequence[Any], times: Sequence[float], tick: float) -> LinearValue | None:
    """If it keeps pace with the clock, its line for visits that are `tick` seconds apart."""
    if not all(type(reading) is float for reading in readings):
        return None
    rises, waits = (map(operator.sub, values[1:], values) for values in (readings, times))
    pairs = zip(rises, waits, strict=True)
    paced = all(abs(rise - wait) < _CLOCK_TOLERANCE * wait for rise, wait in pairs)
    return LinearValue(readings[-1], tick) if paced else None


def flips(test: ast.expr, leaves: Leaves) -> list[int]:
    """The coming visits at which the truth differs from that at the visit before."""
    found: list[int] = []
    visit, before = 0, None
    for _ in range(_MOST_PIECES):
        now = _truth(_course(test, leaves, visit))
        if now is None:
            break
        found += [visit] * (before is not None and now.value != before)
        if now.lasts == math.inf or len(found) == FLIPS:
            break
        visit, before = visit + int(now.lasts), now.value
    return found


def chance(test: ast.expr, leaves: Leaves) -> float | None:
    """Of the rarer outcome, for a random number against a constant."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            sides = [_course(side, leaves, 0) for side in operands(node)]
            values = [side.value for side in sides if side and not side.slope]
            bars = [value for value in values if type(value) is float and 0 < value < 1]
            if bars and any(type(value) is Chance for value in values):
                return min(bars[0], 1 - bars[0])
    return None


def _course(node: ast.expr, leaves: Leaves, visit: int) -> LinearValue | None:
    if node in leaves:
        leaf = leaves[node]
        return leaf._replace(value=leaf.value + leaf.slope * visit) if leaf and leaf.slope else leaf
    parts = [_course(part, leaves, visit) for part in operands(node)]
    try:
        match node:
            case ast.BoolOp(kind):
                return _joined([*map(_truth, parts)], isinstance(kind, ast.Or))
            case ast.Compare(_, kinds):
                return _joined([*map(_compared, parts, kinds, parts[1:])], decisive=False)
            case ast.UnaryOp(ast.Not()):
                truth = _truth(parts[0])
                return truth and truth._replace(value=not truth.value)
            case ast.Call(ast.Name("bool")):
                return _truth(parts[0])
        numbers = [p for p in parts if p and isinstance(p.value, int | float)]
        return _calculated(node, *numbers) if len(numbers) == len(parts) else None
    except (ArithmeticError, ValueError):
        return None


def _truth(course: LinearValue | None) -> LinearValue | None:
    if course is None or type(course.value) is Chance:
        return None
    if not course.slope:
        return course._replace(value=bool(course.value))
    return _compared(course, ast.NotEq(), LinearValue(0))


def _joined(truths: Sequence[LinearValue | None], decisive: bool) -> LinearValue | None:
    """`and` or `or`. A part that is not known is taken to leave it to the others."""
    known = [truth for truth in truths if truth]
    if deciding := [truth.lasts for truth in known if truth.value == decisive]:
        return LinearValue(decisive, 0, max(deciding))
    return LinearValue(not decisive, 0, min(truth.lasts for truth in known)) if known else None


def _compared(
    left: LinearValue | None, kind: ast.cmpop, right: LinearValue | None
) -> LinearValue | None:
    if left is None or right is None:
        return None
    a, b, lasts = left.value, right.value, min(left.lasts, right.lasts)
    numbers = isinstance(a, int | float), isinstance(b, int | float)
    if isinstance(kind, ast.In | ast.NotIn):
        if not (isinstance(a, int) and isinstance(b, range | frozenset)) or left.slope < 0:
            return None
        members = b if isinstance(b, range) else sorted(b)
        ahead = members[bisect.bisect_right(members, a) :][:1] if left.slope else []
        until = min((math.ceil((member - a) / left.slope) for member in ahead), default=math.inf)
        inside = a in b
        until = 1 if inside and left.slope else until
        return LinearValue(inside == isinstance(kind, ast.In), 0, min(until, lasts))
    compare = _COMPARE[type(kind)]
    if not all(numbers):
        known = compare in (operator.eq, operator.ne) and (
            NONE in (a, b) or SOMETHING not in (a, b)
        )
        return LinearValue(compare(a, b), 0, lasts) if known else None
    slope = left.slope - right.slope
    meets = (b - a) / slope if slope else -1
    until = max(math.ceil(meets), 1) if 0 <= meets < math.inf else math.inf
    return LinearValue(compare(a, b), 0, min(until, lasts))


def _calculated(node: ast.expr, *parts: LinearValue) -> LinearValue | None:
    (a, da, _), (b, db, _) = parts[0], parts[-1]
    lasts = min(part.lasts for part in parts)
    match node:
        case ast.UnaryOp(ast.USub()):
            return LinearValue(-a, -da, lasts)
        case ast.BinOp(op=ast.Add()):
            return LinearValue(a + b, da + db, lasts)
        case ast.BinOp(op=ast.Sub()):
            return LinearValue(a - b, da - db, lasts)
        case ast.BinOp(op=ast.Mult()) if not (da and db):
            return LinearValue(a * b, a * db + b * da, lasts)
        case ast.BinOp(op=ast.Div()) if not db:
            return LinearValue(a / b, da / b, lasts)
        case ast.BinOp(op=ast.Pow() | ast.LShift() as kind) if not (da or db) and abs(b) < 64:
            return LinearValue(a**b if isinstance(kind, ast.Pow) else a * 2**b, 0, lasts)
        case ast.BinOp(op=ast.Mod() | ast.FloorDiv() as kind) if not db and b > 0:
            return _divided(parts[0], b, lasts)[isinstance(kind, ast.Mod)]
        case ast.BinOp(op=ast.BitAnd()) if not db and type(b) is int and b > 0 == b & (b + 1):
            return _divided(parts[0], b + 1, lasts)[1]
        case ast.Call(ast.Name("int")) if da % 1:
            return _divided(parts[0], 1, lasts)[0]
        case ast.Call(ast.Name("int" | "float" as name)):
            return LinearValue(int(a) if name == "int" else a, da, lasts)
        case ast.Call(ast.Name("abs")):
            return _chosen([parts[0], LinearValue(-a, -da, lasts)], ast.GtE(), max)
        case ast.Call(ast.Name("min" | "max" as name)) if len(parts) > 1:
            return _chosen(parts, *((ast.LtE(), min) if name == "min" else (ast.GtE(), max)))
    return None


def _chosen(parts: Sequence[LinearValue], kind: ast.cmpop, choose: Any) -> LinearValue:
    best: LinearValue = choose(parts)
    holds = (_compared(best, kind, other) for other in parts)
    return best._replace(lasts=min(truth.lasts for truth in holds if truth))


def _divided(course: LinearValue, by: float, lasts: float) -> tuple[LinearValue, LinearValue]:
    """The quotient and the remainder."""
    (whole, rest), slope = divmod(course.value, by), course.slope
    if not slope % by:
        return LinearValue(whole, slope // by, lasts), LinearValue(rest, 0, lasts)
    until = math.ceil((by - rest) / slope) if slope > 0 else rest // -slope + 1
    lasts = min(max(until, 1), lasts)
    return LinearValue(whole, 0, lasts), LinearValue(rest, slope, lasts)
