"""Makes a test's whole body the step, if the test does not use the fixture."""

import contextlib
import functools
import inspect
import itertools
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ..compat import pytest_private
from ..measurement.inputs import Workload
from ..recording import Setup
from ..settings import Settings
from ..support import text
from ..support.errors import MemleakError
from ..support.unpatched import time
from ..verdict.schedule import Schedule
from . import options
from .measured_test import MeasuredTest

_STEP_IS = "a run of the test's body"
_TRIAL_SHARE = 0.05  # A body's pace is believed once it has run for this share of `max_seconds`.


class TooSlow(MemleakError):
    """A test without the marker cannot be repeated often enough within `max_seconds`."""


@contextlib.contextmanager
def repeated(item: pytest.Item, test: MeasuredTest) -> Iterator[None]:
    """Inside this block, pytest's call of the test measures its body."""
    if not isinstance(item, pytest.Function) or "memleak" in item.fixturenames:
        yield
    elif options.UNMARKED in item.stash:
        vars(item)["runtest"] = functools.partial(_repeat_test, item, test)
        try:
            yield
        finally:
            del vars(item)["runtest"]
    else:
        body = item.obj
        item.obj = _repeating(body, test)
        try:
            yield
        finally:
            item.obj = body


def _repeating(body: Any, test: MeasuredTest) -> Any:
    """Wraps the body of a test with the marker, whose fixtures are set up once."""

    @functools.wraps(body)
    def repeat(*arguments: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True
        step = functools.partial(body, *arguments, **fixtures)
        test.call(Workload(_STEP_IS, {"step": step}, step=step))

    @functools.wraps(body)
    async def repeat_async(*arguments: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True
        for _ in test.loop(Workload(_STEP_IS, dict(fixtures))):
            await body(*arguments, **fixtures)

    return repeat_async if inspect.iscoroutinefunction(body) else repeat


def _repeat_test(item: pytest.Function, test: MeasuredTest) -> None:
    """Measures a test that was not written to be repeated, with fresh fixtures for each run."""
    __tracebackhide__ = True
    pace, runs = _Pace(test.settings), itertools.count()

    def step() -> None:
        __tracebackhide__ = True
        if not test.sampling_has_ended:
            pace.refuse_if_too_slow()
        with pace.timed():
            if next(runs):
                _set_up_again(item)
            pytest_private.run_test(item)

    test.call(Workload(_STEP_IS, pytest_private.lasting_fixtures(item), step=step))


def _set_up_again(item: pytest.Function) -> None:
    __tracebackhide__ = True
    folder = item.funcargs.get("tmp_path")
    pytest_private.tear_down_for_another_run(item)
    if isinstance(folder, Path):  # pytest keeps that of the test's usual run, which came before.
        shutil.rmtree(folder, ignore_errors=True)
    del item.user_properties[:]
    pytest_private.set_up(item)


class _Pace:
    """Times the runs of a test, without our own work in and between them."""

    def __init__(self, settings: Settings) -> None:
        schedule = Schedule.of(settings, Setup())
        self._needed_runs = schedule.warmup + schedule.min_steps
        self._max_seconds = settings.max_seconds
        self._users_tracer = sys.gettrace()
        self._runs = self._timed_runs = 0
        self._seconds = 0.0

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        __tracebackhide__ = True
        is_traced, began = sys.gettrace() is not self._users_tracer, time.monotonic()
        yield
        self._runs += 1
        if self._runs > 1 and not is_traced:  # The first run may have imported or compiled.
            self._timed_runs += 1
            self._seconds += time.monotonic() - began

    def refuse_if_too_slow(self) -> None:
        __tracebackhide__ = True
        needed = self._needed_runs * self._seconds / max(self._timed_runs, 1)
        is_believed = self._seconds > _TRIAL_SHARE * self._max_seconds
        if is_believed and self._runs < self._needed_runs and needed > self._max_seconds:
            raise TooSlow(
                f"it is too slow: {self._needed_runs:,} runs would take about "
                f"{text.duration(needed)}, and max_seconds is {self._max_seconds:g}"
            )
