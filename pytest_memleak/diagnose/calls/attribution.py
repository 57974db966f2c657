"""Gives each cause the call on its line that keeps the memory, by tracing that line once more."""

import collections
import sys
import types
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...compat import frames, object_header
from ...probes import heap
from ...support import debug
from ...tracing.ownership import Place
from .. import objects, sandbox
from ..causes import Call, Cause, LongLived
from ..diagnosis import CannotTell, Diagnosis, FurtherSteps, Gauge, OutOfBudget, matches
from ..tensors import Weigher
from . import callees, contents, operations, packages
from .callees import Callee
from .operations import Moment, Operation

_STEPS = 4
_TIME_SHARE = 1 / 10  # for one cause
_MEASURED_RUNS = 32  # of one site in a step
_MAX_CAUSES = 3
_MAX_LONG_LIVED = 2  # Each takes a copy of the process.
_CLOSERS = ("close", "shutdown", "stop", "terminate", "release")
_SOLE_REFERENCES = 3  # of an operand: the stack's, our list's, and the argument of getrefcount
# An object owns the growth if deleting it frees between these shares of it. An arena that doubles
# may have reserved twice what it holds.
_OWNS_FROM, _OWNS_UP_TO = 0.7, 2.5


def call_of(callee: Callee, times: float | None = None) -> Call:
    package, version = packages.distribution_of(callee.file) or (None, None)
    return Call(callee.name, package, version, callee.symbol, times)


def attribute(diagnosis: Diagnosis) -> FurtherSteps:
    """Completes the causes for which a search has left a gauge. A cause stands without its call."""
    for index, cause in enumerate(diagnosis.causes[:_MAX_CAUSES]):
        if cause.place and not cause.call and (gauge := diagnosis.gauges.get(cause)):
            with debug.suppressed(CannotTell, OutOfBudget):
                call = yield from _call_behind(cause, gauge, diagnosis)
                debug.log(f"diagnosis: the call at {cause.place} is {call}")
                diagnosis.causes[index] = replace(cause, call=call)


class _Operand(NamedTuple):
    """An object that an operation was given, as plain facts."""

    address: int
    type_address: int
    type_name: str
    variable: str


@dataclass
class _Site:
    """What the operations at one place of a line have done."""

    callees: collections.Counter[Callee] = field(default_factory=collections.Counter)
    runs: collections.Counter[int] = field(default_factory=collections.Counter)  # by step
    measured_gain: float = 0.0  # in those runs that `callees` counts
    closer: str = ""
    steps_by_operand: dict[_Operand, set[int]] = field(default_factory=dict)

    @property
    def callee(self) -> Callee:
        return self.callees.most_common(1)[0][0]

    @property
    def gain(self) -> float:
        return self.measured_gain * self.runs.total() / self.callees.total()


class _Observer:
    """Reads a gauge around each operation of a line."""

    def __init__(self, gauge: Gauge, diagnosis: Diagnosis) -> None:
        self.sites: dict[int, _Site] = collections.defaultdict(_Site)  # by offset
        self._gauge, self._budget = gauge, diagnosis.budget

    def before(self, operation: Operation, moment: Moment) -> None:
        site, step = self.sites[operation.offset], self._budget.steps_taken
        site.runs[step] += 1
        if site.runs[step] <= _MEASURED_RUNS:
            self._note_the_operands(operation, moment)
            operation.notes = self._gauge.read()  # What we made meanwhile has been freed by now.

    def _note_the_operands(self, operation: Operation, moment: Moment) -> None:
        site, operands = self.sites[operation.offset], moment.operands(operation)
        # An argument that only the stack refers to is freed with the call.
        dying = [
            operands[index]
            for index in range(len(operands))
            if sys.getrefcount(operands[index]) <= _SOLE_REFERENCES
        ]
        site.measured_gain += self._bytes_of(dying)
        for value in _with_receivers(operands):
            site.closer = site.closer or _closer_of(value)
            if objects.is_opaque(type(value)) or callees.of_method(type(value), "").is_foreign:
                operand = _operand(value, moment.frame)
                site.steps_by_operand.setdefault(operand, set()).add(self._budget.steps_taken)

    def after(self, operation: Operation, moment: Moment) -> None:
        if operation.notes is None:
            return
        site = self.sites[operation.offset]
        site.measured_gain += self._gauge.read() - operation.notes
        site.callees[operation.callee] += 1
        result = [moment.result(operation)]
        if sys.getrefcount(result[0]) <= _SOLE_REFERENCES:
            site.measured_gain -= self._bytes_of(result)
        for value in result[0] if type(result[0]) is tuple else result:
            site.closer = _closer_of(value) or site.closer

    def called_back(self, operation: Operation, place: Place, returned: Any) -> None:
        """What the callback allocates counts as the operation's."""

    def _bytes_of(self, values: list[Any]) -> float:
        """Weighs values whose coming and going would move a gauge of bytes."""
        if self._gauge.rate is None or self._gauge.is_coarse:
            return 0.0
        weigher = Weigher("cpu", max_nodes=0)
        return sum(contents.weight(value, weigher) for value in values if value is not None)


def _call_behind(
    cause: Cause, gauge: Gauge, diagnosis: Diagnosis
) -> Generator[None, None, Call | None]:
    budget, observer = diagnosis.budget, _Observer(gauge, diagnosis)
    is_uneven = diagnosis.leak.stairs or gauge.is_coarse
    steps = budget.fitting(max(diagnosis.gap, _STEPS) if is_uneven else _STEPS, 1)
    with operations.traced(observer, _TIME_SHARE * budget.seconds, cause.place):
        yield from budget.advance(steps)
    sites = [site for site in observer.sites.values() if site.callees]
    debug.log(f"diagnosis: the line's calls gain {[(one.callee.name, one.gain) for one in sites]}")
    suspects = _suspects(sites, None if gauge.rate is None else gauge.rate * steps)
    if not suspects or not all(site.callee.is_foreign for site in suspects):
        return None
    times = sum(site.runs.total() for site in suspects) / steps
    call, *others = dict.fromkeys(call_of(site.callee, times) for site in suspects)
    if others:
        is_one_package = call.package and all(one.package == call.package for one in others)
        return Call(None, call.package, call.version) if is_one_package else None
    call = replace(call, closer=suspects[0].closer)
    if gauge.rate is None:
        return call
    of_the_package = [site for site in sites if call_of(site.callee).package == call.package]
    return replace(call, long_lived=_long_lived(of_the_package, steps, cause, diagnosis))


def _suspects(sites: list[_Site], expected: float | None) -> list[_Site]:
    """Returns the sites that may have kept the `expected` bytes, or else those that gained most."""
    if expected is None:
        highest = max((site.gain for site in sites), default=0)
        return [site for site in sites if site.gain > max(highest, 0) / 2]
    # A site gains more than it keeps if its result has parts that we could not weigh.
    enough = [site for site in sites if site.gain >= expected / 2]
    return [site for site in enough if matches(site.gain, expected)] or enough or sites


def _long_lived(
    sites: list[_Site], steps: int, cause: Cause, diagnosis: Diagnosis
) -> LongLived | None:
    """Returns an object that the line uses at every step, unless it cannot own the growth."""
    lasting = {
        operand: None
        for site in sites
        for operand, seen in site.steps_by_operand.items()
        if len(seen) >= max(steps, 2) and operand.variable
    }
    leak, candidates = diagnosis.leak, []
    share = 1 if leak.fragmented or not cause.rate else cause.rate / leak.rate
    grown = (leak.grown + leak.rate * diagnosis.budget.steps_taken) * share
    for operand in list(lasting)[:_MAX_LONG_LIVED]:
        freed = sandbox.result_in_a_copy(diagnosis, float, _deleter(operand))
        debug.log(f"diagnosis: deleting `{operand.variable}` in a copy frees {freed} of {grown}")
        found = LongLived(operand.variable, operand.type_name)
        if freed is None or freed > _OWNS_UP_TO * grown:
            candidates.append(found)
        elif freed >= _OWNS_FROM * grown:
            return replace(found, frees=freed)
    return next(iter(candidates), None)


def _deleter(operand: _Operand) -> Callable[[], float]:
    def freed_by_deleting() -> float:
        before = heap.live_bytes()
        object_header.destroy(operand.address, operand.type_address)
        return float(before - heap.live_bytes())

    return freed_by_deleting


def _with_receivers(operands: list[Any]) -> Iterator[Any]:
    """Yields the operands that are data, and the object of a bound method."""
    for value in operands:
        if type(value) in (types.MethodType, types.BuiltinMethodType):
            value = value.__self__
        is_data = not issubclass(type(value), type | types.ModuleType) and value is not None
        if is_data and not objects.is_tensor(value) and not callees.has_a_name(value):
            yield value


def _operand(value: Any, frame: types.FrameType) -> _Operand:
    return _Operand(id(value), id(type(value)), type(value).__name__, _variable(value, frame))


def _variable(value: Any, frame: types.FrameType) -> str:
    """Returns the name of a variable, or of a variable's attribute, that has the value."""
    variables = {**frame.f_globals, **frames.variables(frame)}
    if name := next((name for name, one in variables.items() if one is value), ""):
        return name
    for name in (*frame.f_code.co_varnames, *frame.f_code.co_freevars, *frame.f_code.co_names):
        for attribute, one in list(objects.attributes(variables.get(name)).items()):
            if one is value and attribute in frame.f_code.co_names:
                return f"{name}.{attribute}"
    return ""


def _closer_of(value: Any) -> str:
    """Returns a method by which the user could release what a library's object has opened."""
    kind = type(value)
    name = next(
        (name for name in _CLOSERS if callees.in_class(kind, name) is not callees.MISSING), ""
    )
    return f"{kind.__name__}.{name}" if name and callees.of_method(kind, name).is_foreign else ""
