"""The hooks around a memory test. They are registered only if the suite has one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..compat import pytest_private
from ..settings import Settings
from ..support.errors import MemleakError
from . import options, records, unmarked
from .isolation import Isolation
from .options import is_memory_test
from .progress import ProgressLine

if TYPE_CHECKING:
    from .engine import Attempt
    from .groups import Groups


class Gate:
    def __init__(self, config: pytest.Config) -> None:
        self.attempt: Attempt | None = None
        self._config = config
        self._rank: Any = config.pluginmanager.get_plugin(options.RANK_PLUGIN)
        self._progress = ProgressLine(config)
        self._isolation = Isolation(config, self._progress)
        self._groups: Groups | None = None
        if not options.writes_reports():
            pytest_private.discard_junit_file(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        option = self._config.option
        if option.memleak_all and isinstance(item, pytest.Function) and not is_memory_test(item):
            measure = functools.partial(self._measure, item, nextitem)
            return None if option.setuponly else unmarked.run(item, nextitem, measure)
        settings = self._isolated_settings(item)
        if settings is None:
            return None
        self._isolation.run(item, nextitem, settings)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not is_memory_test(item) or (pytest_private.marked_to_skip(item) and not self._rank):
            return (yield)
        if self._config.option.memleak_skip:
            raise pytest_private.skip_at_the_test("--memleak-skip")
        if self._rank and self._rank.superseded:
            pytest.skip("the next attempt gets a fresh process")  # which lets fixtures tear down
        try:
            self.attempt = attempt = self._begin(item)
        except MemleakError as error:
            records.fail(f"{item.nodeid}: {error}")
        with attempt.phase("setup"):
            attempt.before_fixtures()
            yield
            attempt.after_fixtures()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if self.attempt:
            self.attempt.before_fixture(fixturedef)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self.attempt is None:
            return (yield)
        with self.attempt.phase("call"), self.attempt.calling():
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self.attempt is None:
            return (yield)
        self.attempt.last = nextitem is None or not is_memory_test(nextitem)
        with self.attempt.phase("teardown"):
            yield

    # Outermost, so that it sees the outcome after xfail and unittest have had their say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if self.attempt:
            self.attempt.enforce(call)
        report = yield
        attempt = self.attempt
        if attempt is None:
            if is_memory_test(item):
                records.attach(report, None, item.nodeid)
            return report
        report = attempt.settle(report, call)
        if call.when == "teardown":
            self.attempt = None
            attempt.close()
        return report

    def pytest_keyboard_interrupt(self) -> None:
        attempt, self.attempt = self.attempt, None
        if attempt:
            attempt.abandon()

    def pytest_unconfigure(self) -> None:
        self._isolation.close()
        self._progress.close()

    def _measure(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        if settings := self._isolated_settings(item):
            return self._isolation.reports(item, settings, attempt=sys.maxsize)  # never rerun
        return pytest_private.run_unreported(item, nextitem)

    def _begin(self, item: pytest.Item) -> Attempt:
        from .engine import Attempt
        from .groups import Groups

        settings = self._rank.job.settings if self._rank else options.resolve(item)
        self._groups = self._groups or Groups(self._rank)
        return Attempt(item, settings, self._groups, self._rank, self._progress)

    def _isolated_settings(self, item: pytest.Item) -> Settings | None:
        """The test's settings, if it is to run in fresh processes."""
        option = self._config.option
        here = self._rank or options.under_torchrun() or option.memleak_skip or option.setuponly
        if here or not is_memory_test(item) or pytest_private.marked_to_skip(item):
            return None
        try:
            settings = options.resolve(item)
        except MemleakError:
            return None  # the set-up reports it
        debugging = option.usepdb or option.trace or {"pydevd", "debugpy"} & sys.modules.keys()
        return settings if settings.ranks or (settings.isolate and not debugging) else None
