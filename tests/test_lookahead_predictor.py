"""What `EventPredictor` makes of each spelling of a trigger. No memory is measured here."""

import itertools
import queue
import random
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest

from pytest_memleak.lookahead.predictor import EventPredictor

NAMES = {"itertools": itertools, "queue": queue, "random": random, "time": time}


@pytest.fixture
def predict(tmp_path):
    """Runs a job for 200 steps at most. The job calls `tick()` at the end of each."""

    def run(job):
        (file := tmp_path / "job.py").write_text(textwrap.dedent(job))
        predictor, steps = EventPredictor(tmp_path, again=True), itertools.count(1)

        def tick():
            done = next(steps)
            if 0 <= predictor.due <= done:
                predictor.pause()
                predictor.between(done)
            if done == 200:
                raise SystemExit

        before = sys.gettrace()
        scope = {**NAMES, "__name__": "job", "tick": tick, "state": SimpleNamespace(count=0)}
        with pytest.raises(SystemExit):
            exec(compile(file.read_text(), str(file), "exec"), scope)
        predictor.close()
        assert sys.gettrace() is before
        assert predictor.notes == ()
        return predictor

    return run


def loop(body, setup=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return f"{textwrap.dedent(setup)}\nfor step in itertools.count(1):\n{body}\n    tick()\n"


def timings(predictor):
    events = (event for event in predictor.events(0.001) if event.file == "job.py")
    return {(event.first, event.period) for event in events}


@pytest.mark.parametrize(
    ("body", "setup", "expected"),
    [
        ("if step % 500 == 0: pass", "", {(500, 500)}),
        ("if not step & 511: pass", "", {(512, 512)}),
        ("phase = step % 500\nif phase == 499: pass", "", {(499, 500)}),
        ("if step > 5000: pass", "", {(5001, None)}),
        ("if step in marks: pass", "marks = [300, 900]", {(300, None), (900, None)}),
        ("rates.get(step)", "rates = {700: 0.1}", {(700, None)}),
        ("match step:\n    case 800: pass", "", {(800, None)}),
        ("next(data, None)", "data = iter(range(600))", {(601, None)}),
        ("if random.random() < 0.002: pass", "", {(500, 500)}),
        ("if step % config['every'] == 0: pass", "config = {'every': 300}", {(300, 300)}),
        ("if step % every() == 0: pass", "def every(): return 300", {(300, 300)}),
        ("if step >= due: due += 50", "due = 50", {(50, 50)}),
        ("if step > 5000: raise ValueError", "", set()),
        ("if step > 5000: break", "", set()),
        ("rate(step)", "def rate(step): return 0.1 if step < 5000 else 0.01", set()),
    ],
)
def test_a_trigger(predict, body, setup, expected):
    assert timings(predict(loop(body, setup))) == expected


def test_an_event_that_only_another_leads_to(predict):
    body = """
        if step % 20 == 0:
            state.count += 1
            if state.count % 50 == 0: pass
    """
    assert timings(predict(loop(body))) == {(20, 20), (1000, 1000)}


def test_epochs(predict):
    job = """
        while True:
            for batch in range(700):
                tick()
    """
    assert timings(predict(job)) == {(701, 700)}


def test_a_sum_that_rises_unevenly(predict):
    body = """
        states[0].count += 90 + 20 * (step & 1)
        if states[0].count > 100_000: pass
    """
    events = predict(loop(body, "states = [state]")).events(0.001)
    (event,) = (event for event in events if event.by_chance)
    assert event.period == pytest.approx(1000, rel=0.05)


def test_the_clock(predict):
    body = """
        if step < 7: time.sleep(0.05)
        if time.monotonic() - began > 600: pass
    """
    events = predict(loop(body, "began = time.monotonic()")).events(step_seconds=2)
    (event,) = (event for event in events if event.seconds)
    assert event.period == pytest.approx(300, abs=3)


@pytest.mark.parametrize(
    ("body", "setup", "length"),
    [
        ("items.append(0)\nif len(items) > 900: items.pop(0)", "items = []", 901),
        ("items.append(0)\ndel items[:-900]", "items = []", 901),
        ("items.put(0)\nif items.full(): items.get()", "items = queue.Queue(900)", 900),
    ],
)
def test_a_limit(predict, body, setup, length):
    limits = (limit for limit in predict(loop(body, setup)).limits if limit.event.file == "job.py")
    assert [(limit.event.first, limit.length) for limit in limits] == [(length, length)]
