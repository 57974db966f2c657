"""The operands of an instruction are read from the frame's memory."""

import argparse
import ast
import asyncio.base_events
import contextlib
import inspect
import sys
import types

import pytest

from pytest_memleak.compat import object_header, value_stack
from pytest_memleak.diagnose.calls import operations

pytestmark = pytest.mark.skipif(not value_stack.is_readable(), reason="an untested Python")


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@pytest.mark.parametrize("module", [argparse, ast, asyncio.base_events, contextlib])
def test_the_depths_of_real_code_add_up(module):
    for code in code_objects(compile(inspect.getsource(module), "", "exec")):
        found = value_stack.instructions(code)
        assert {one.depth for one in found.values() if one.name == "RETURN_VALUE"} <= {1}, code
        assert found, code


class Calls:
    def __init__(self):
        self.seen = []

    def before(self, operation, moment):
        numbers = [value for value in moment.operands(operation) if type(value) is float]
        operation.notes = numbers

    def after(self, operation, moment):
        if operation.notes:
            self.seen.append((operation.callee.name, *operation.notes, moment.result(operation)))

    def called_back(self, *_):
        pass


def awkward(cell):
    def halves():
        yield divmod(cell, 2.0)[0]

    with contextlib.suppress(KeyError):
        for value in [*halves()]:
            try:
                raise KeyError(max(value, *[0.5]))
            finally:
                round(number=value, ndigits=None)


def test_operands_and_results_in_loops_handlers_and_generators():
    calls, tracer = Calls(), sys.gettrace()
    with operations.traced(calls, 10):
        awkward(7.0)
    assert calls.seen[0] == ("divmod(float)", 7.0, 2.0, (3.0, 1.0))
    assert calls.seen[-1] == ("round(float)", 3.0, 3)
    assert sys.gettrace() is tracer and not sys._getframe().f_trace_opcodes


def test_another_tracer_gets_no_instructions():
    events, tracer = set(), sys.gettrace()

    def theirs(frame, event, value):
        events.add(event)
        return theirs

    sys.settrace(theirs)
    try:
        with operations.traced(Calls(), 10):
            awkward(7.0)
    finally:
        sys.settrace(tracer)
    assert {"call", "line"} <= events and "opcode" not in events


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("size", [100, 10**8])  # The larger one is unmapped when it dies.
def test_an_object_is_followed_by_its_address(size):
    value = bytes(size)
    address, also = id(value), [value]
    with contextlib.closing(object_header.Headers()) as headers:
        assert headers.references(address, id(bytes)) == 2
        assert headers.references(address, id(str)) == 0
        del value, also
        assert headers.references(address, id(bytes)) == 0
