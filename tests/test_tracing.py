"""The line tracer, the reader of source, and whose code a file is. None of this needs torch."""

import ast
import contextlib
import json
import linecache
import signal
import sys
import threading
import weakref

import pytest

from pytest_memleak.compat import frames
from pytest_memleak.tracing import ownership, source, threads, tracer


def work():
    first = 1
    second = 2
    return first + second


def count_up():
    yield 1
    yield 2


# What a trace function gets for `work`, with the lines counted from its `def`.
WORK_EVENTS = [("call", 0), ("line", 1), ("line", 2), ("line", 3), ("return", 3)]


class Thing:
    pass


class Recorder:
    """A subscriber that follows one function."""

    def __init__(self, function=work):
        self.code, self.events, self.errors = function.__code__, [], []

    def follow(self, frame, is_running):
        return self if frame.f_code is self.code else None

    def on_event(self, frame, event, value):
        self.events.append((event, frame.f_lineno - self.code.co_firstlineno))
        return True

    def failed(self, error):
        self.errors.append(error)


class OtherTracer(Recorder):
    """A trace function as a debugger has one."""

    def __call__(self, frame, event, value):
        if frame.f_code is not self.code:
            return None
        self.on_event(frame, event, value)
        return self


def subscribed(subscriber, running=()):
    return contextlib.closing(tracer.subscribe(subscriber, running))


def tracing_state():
    stack = frames.stack(sys._getframe(1))
    return sys.gettrace(), [(frame.f_trace, frame.f_trace_lines) for frame in stack]


@pytest.fixture(autouse=True)
def _without_a_coverage_tool():
    before = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(before)
    assert not tracer.at_work()


def test_two_subscribers_get_the_same_events():
    first, second = Recorder(), Recorder()
    with subscribed(first), subscribed(second):
        work()
    work()
    assert first.events == second.events == WORK_EVENTS


@pytest.mark.parametrize("leaves", [0, 1], ids=["the_first", "the_second"])
def test_a_subscriber_leaves_before_the_other(leaves):
    before, recorders = tracing_state(), [Recorder(), Recorder()]
    subscriptions = [tracer.subscribe(recorder) for recorder in recorders]
    work()
    subscriptions[leaves].close()
    work()
    subscriptions[1 - leaves].close()
    assert recorders[leaves].events == WORK_EVENTS
    assert recorders[1 - leaves].events == 2 * WORK_EVENTS
    assert tracing_state() == before


@pytest.mark.parametrize("others", [0, 1])
def test_a_subscriber_leaves_in_the_middle_of_a_frame(others):
    class Impatient(Recorder):
        def on_event(self, frame, event, value):
            if event == "line":
                subscription.close()
            return super().on_event(frame, event, value)

    impatient, patient = Impatient(), Recorder()
    subscription = tracer.subscribe(impatient)
    with subscribed(patient) if others else contextlib.nullcontext():
        work()
    assert impatient.events == WORK_EVENTS[:2]
    assert patient.events == others * WORK_EVENTS
    assert sys.gettrace() is None


def test_a_follower_can_drop_one_frame():
    class Brief(Recorder):
        def on_event(self, frame, event, value):
            return super().on_event(frame, event, value) and event == "call"

    brief, whole = Brief(), Recorder()
    with subscribed(brief), subscribed(whole):
        work()
        work()
    assert (brief.events, whole.events) == (2 * WORK_EVENTS[:2], 2 * WORK_EVENTS)


def test_a_later_subscriber_follows_a_frame_that_the_first_has_skipped():
    def job():
        subscription = tracer.subscribe(late, [sys._getframe()])
        work()
        subscription.close()

    late = Recorder(job)
    with subscribed(Recorder()):
        job()
    assert late.events == [("line", 2), ("line", 3)]


def test_an_error_reaches_its_subscriber_and_neither_the_job_nor_another():
    class Broken(Recorder):
        def on_event(self, frame, event, value):
            raise ValueError

    broken, sound = Broken(), Recorder()
    with subscribed(broken), subscribed(sound):
        assert work() == 3
    assert sound.events == WORK_EVENTS
    assert [(type(error), error.__traceback__) for error in broken.errors] == [(ValueError, None)]


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs a signal that is free")
def test_an_error_of_a_signal_handler_reaches_the_job():
    def time_out(number, frame):
        raise TimeoutError

    class Interrupted(Recorder):
        def on_event(self, frame, event, value):
            signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with subscribed(Interrupted()), pytest.raises(TimeoutError):
            work()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sys.gettrace() is None


@pytest.mark.parametrize("ours_follows", [work, count_up])
def test_a_tracer_that_was_there_misses_nothing_and_gets_its_place_back(ours_follows):
    theirs, ours = OtherTracer(), Recorder(ours_follows)
    sys.settrace(theirs)
    with subscribed(ours), tracer.lines(lambda *_: None):
        work()
    work()
    assert sys.gettrace() is theirs
    assert theirs.events == 2 * WORK_EVENTS
    assert ours.events == (WORK_EVENTS if ours_follows is work else [])


def test_a_running_frame_keeps_its_own_tracer():
    def job():
        with tracer.lines(lambda *_: None):
            work()
        return sys._getframe().f_trace

    theirs = OtherTracer(job)
    sys.settrace(theirs)
    assert job() is theirs
    assert {("line", 2), ("line", 3), ("return", 3)} <= set(theirs.events)


def test_a_tracer_that_removes_itself_is_not_put_back():
    class Continues(OtherTracer):
        def on_event(self, frame, event, value):
            if event == "line":
                sys.settrace(None)

    ours = Recorder()
    sys.settrace(Continues())
    with subscribed(ours):
        work()
        work()
    assert ours.events == 2 * WORK_EVENTS
    assert sys.gettrace() is None


def test_a_debugger_that_starts_meanwhile_stays():
    theirs, ours = OtherTracer(), Recorder()
    with subscribed(Recorder()):
        sys.settrace(theirs)
        with subscribed(ours):
            work()
    assert sys.gettrace() is theirs
    assert theirs.events == ours.events == WORK_EVENTS


def test_code_that_saves_the_tracer_and_sets_it_again():
    ours = Recorder()
    with subscribed(ours):
        saved = sys.gettrace()
        sys.settrace(None)
        sys.settrace(saved)
        work()
    sys.settrace(saved)  # too late
    work()
    assert ours.events == WORK_EVENTS
    assert sys.gettrace() is None


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_coverage_py_misses_no_line(monkeypatch, core):
    coverage = pytest.importorskip("coverage")
    monkeypatch.setenv("COVERAGE_CORE", core)
    measurement = coverage.Coverage(data_file=None, config_file=False, include=__file__)
    ours = Recorder()
    measurement.start()
    try:
        with subscribed(ours), tracer.lines(lambda *_: None):
            work()
        list(count_up())
    finally:
        measurement.stop()
    first, later = work.__code__.co_firstlineno, count_up.__code__.co_firstlineno
    expected = {first + 1, first + 2, first + 3, later + 1, later + 2}
    assert expected <= set(measurement.get_data().lines(__file__))
    assert ours.events == WORK_EVENTS


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_each_thread_has_its_own_subscribers():
    here, there = Recorder(), Recorder()

    def job():
        work()
        with subscribed(there):
            work()

    with subscribed(here):
        on_another_thread(job)
        assert here.events == []
        work()
    assert here.events == there.events == WORK_EVENTS


def test_another_thread_can_end_a_subscription():
    theirs, ours = OtherTracer(), Recorder()
    sys.settrace(theirs)
    before = tracing_state()
    on_another_thread(tracer.subscribe(ours).close)
    work()
    assert (ours.events, theirs.events) == ([], WORK_EVENTS)
    assert tracing_state() == before


def test_nothing_is_left_installed_or_alive():
    def observe(*_):
        pass

    before, waiting, observer = tracing_state(), count_up(), weakref.ref(observe)
    with tracer.lines(observe):
        next(waiting)
    del observe
    assert tracing_state() == before
    assert (waiting.gi_frame.f_trace, waiting.gi_frame.f_trace_lines) == (None, True)
    assert observer() is None


def test_a_generator_is_followed_each_time_that_it_is_resumed():
    waiting, ours = count_up(), Recorder(count_up)
    next(waiting)
    with subscribed(ours):
        next(waiting)
    assert ours.events == [("call", 1), ("line", 2), ("return", 2)]


def test_a_returning_frame_is_not_kept():
    def job():
        thing = Thing()
        return weakref.ref(thing)

    with tracer.lines(lambda place, frame, _: frames.variables(frame)):
        assert job()() is None


def test_lines_names_the_line_that_has_just_run():
    seen = []

    def observe(place, frame, returned):
        if frame.f_code is work.__code__ and not tracer.is_entering(frame):
            seen.append((place[1] - frame.f_code.co_firstlineno, returned))

    with tracer.lines(observe):
        work()
    assert seen == [(0, None), (1, None), (2, None), (3, 3)]


def test_lines_charges_a_library_to_the_line_that_calls_it():
    seen = []

    def observe(place, frame, returned):
        if frame.f_code.co_filename != __file__:
            seen.append((frame.f_code.co_name, place, tracer.is_leaving(frame)))

    with tracer.lines(observe, also=["dumps"]):
        line = json.dumps([]) and sys._getframe().f_lineno
    assert seen == [("dumps", (__file__, line), False), ("dumps", (__file__, line), True)]


def test_lines_raises_an_observers_error_at_the_end_of_the_block():
    calls, results = [], []

    def observe(*_):
        calls.append(None)
        raise LookupError

    with pytest.raises(LookupError), tracer.lines(observe):
        results.append(work())
    assert (len(calls), results) == (1, [3])


def test_only_a_lines_block_is_at_work():
    with subscribed(Recorder()):
        assert not tracer.at_work()
        with tracer.lines(lambda *_: None):
            assert tracer.at_work()
        assert not tracer.at_work()


MODULE = """\
def keep(function):
    return function

class Trainer:
    @keep
    def step(self):
        return [
            1,
        ]

    def text(self):
        return len('''
not indented''')
        ...

double = lambda number: 2 * number
"""


def test_a_definition_is_found_and_its_file_is_not_cached(tmp_path):
    (file := tmp_path / "module.py").write_text(MODULE)
    module, top_level = {}, compile(MODULE, str(file), "exec")
    exec(top_level, module)
    functions = (module["keep"], module["Trainer"].step, module["Trainer"].text, module["double"])
    assert [source.definition(f.__code__).lineno for f in functions] == [1, 6, 11, 16]
    assert isinstance(source.definition(top_level), ast.Module)
    assert str(file) not in linecache.cache


@pytest.mark.parametrize("edited", ["", "def (", "def other(): pass"])
def test_a_file_that_was_edited_has_no_definition(tmp_path, edited):
    (file := tmp_path / "module.py").write_text(edited)
    exec(compile("def step(): pass", str(file), "exec"), module := {})
    assert source.definition(module["step"].__code__) is None
    assert not any(getattr(node, "name", "") == "step" for node in source.nodes(str(file)))


@pytest.mark.parametrize(
    ("module", "file", "is_the_users", "may_steer"),
    [
        ("train", "/home/me/train.py", True, True),
        ("lightning.loops", "/env/site-packages/lightning/loops.py", False, True),
        ("__main__", "<string>", False, True),
        ("torch.nn", "/env/site-packages/torch/nn/__init__.py", False, False),
        ("kernel", "/tmp/torchinductor_me/kernel.py", False, False),
        ("json", json.__file__, False, False),
        (tracer.__name__, tracer.__file__, False, False),
    ],
)
def test_whose_code_it_is(module, file, is_the_users, may_steer):
    frame = eval(compile("sys._getframe()", file, "eval"), {"__name__": module, "sys": sys})
    assert ownership.is_user_file(file) == is_the_users
    assert ownership.may_steer_the_job(frame) == may_steer
    is_ours = module == tracer.__name__
    assert ownership.is_our_frame(frame) == ownership.is_our_file(file) == is_ours


def test_the_users_code_on_another_thread_is_noticed():
    started, ended = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (started.set(), ended.wait()))
    thread.start()
    started.wait()
    try:
        assert threads.other_threads_run_user_code() and threads.other_threads_run_python()
        assert threads.time_of_other_threads()
    finally:
        ended.set()
        thread.join()
