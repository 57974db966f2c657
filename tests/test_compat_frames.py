"""Reading and tracing a frame leaves its variables as they were."""

import sys
import weakref

import pytest

from pytest_memleak.compat import frames
from pytest_memleak.tracing import tracer


class Thing:
    pass


def test_each_kind_of_variable_is_read():
    free = "free"

    def function(argument, captured, *rest, keyword="keyword"):
        local, cell, deleted = "local", "cell", None
        del deleted
        assert (lambda: (captured, cell, free))() and local
        return dict(frames.variables(sys._getframe()))

    found = function("argument", "captured")
    assert found.pop("rest") == ()
    names = ("argument", "captured", "keyword", "local", "cell", "free")
    assert {name: value for name, value in found.items() if name[0] != "@"} == {n: n for n in names}


def test_a_waiting_generator_is_read():
    def generator(argument):
        yield argument

    next(waiting := generator(1))
    assert frames.variables(waiting.gi_frame) == {"argument": 1}


def test_del_still_frees_and_locals_stays_as_it_was():
    def function(rate):
        config, thing = locals(), Thing()
        alive = weakref.ref(thing)
        with tracer.lines(lambda place, frame, _: frames.variables(frame)):
            del thing
            return alive(), config

    assert function(0.1) == (None, {"rate": 0.1})


def test_a_write_from_elsewhere_is_not_undone():
    stop = False

    def observe(place, frame, _):
        nonlocal stop
        frames.variables(frame)
        stop = True  # as a signal handler would, in the middle of our look

    with tracer.lines(observe):
        seen = stop
    assert seen and stop


def test_an_interrupt_in_the_tracer_reaches_the_job():
    raised = []

    def observe(*_):
        if not raised:
            raised.append(True)
            raise KeyboardInterrupt

    before = sys.gettrace()
    with pytest.raises(KeyboardInterrupt), tracer.lines(observe):
        Thing()
    assert sys.gettrace() is before
