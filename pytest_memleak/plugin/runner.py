"""Decides where a memory test runs, and leads an attempt at it through pytest's phases."""

from __future__ import annotations

import functools
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..compat import pytest_private, torch_private
from ..settings import Settings
from ..support import debug
from ..support.errors import MemleakError
from . import options, records, unmarked
from .isolated import IsolatedRunner
from .options import is_memory_test
from .progress import ProgressLine

if TYPE_CHECKING:
    from .attempt import Attempt
    from .multirank import ProcessGroups, RankAgreement
    from .rank import RankPlugin

_DEBUGGERS = ("pydevd", "debugpy")
# An attempt with this number is past any limit of pytest-rerunfailures, and so is never rerun.
_LAST_ATTEMPT = sys.maxsize


class Runner:
    """The hooks around each memory test. They are registered only if the run has one.

    `pytest_runtest_protocol` hands a test that needs fresh processes to `IsolatedRunner`. Any other
    goes on through pytest's own protocol, as does that test inside its fresh processes. There the
    set-up makes an `Attempt`, each later hook calls it, and the report of the teardown closes it.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.attempt: Attempt | None = None
        self._config = config
        self._rank: RankPlugin | None = config.pluginmanager.get_plugin(options.RANK_PLUGIN)
        self._progress = ProgressLine(config)
        self._isolated = IsolatedRunner(config, self._progress)
        self._groups: ProcessGroups | None = None
        if not options.writes_reports():
            pytest_private.discard_junit_file(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        option = self._config.option
        if option.memleak_all and isinstance(item, pytest.Function) and not is_memory_test(item):
            measure = functools.partial(self._run_unreported, item, nextitem)
            return None if option.setuponly else unmarked.run(item, nextitem, measure)
        settings = self._settings_if_isolated(item)
        if settings is None:
            return None
        self._isolated.run(item, nextitem, settings)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not is_memory_test(item) or (pytest_private.marked_to_skip(item) and not self._rank):
            return (yield)
        if self._config.option.memleak_skip:
            raise pytest_private.skip_at_the_test("--memleak-skip")
        if self._rank and self._rank.is_rerun:
            # Unlike an exit, a skip lets the fixtures tear down.
            pytest.skip("the next attempt gets a fresh process")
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
        self.attempt.is_the_last = nextitem is None or not is_memory_test(nextitem)
        with self.attempt.phase("teardown"):
            yield

    # As the outermost wrapper, this sees the outcome that xfail and unittest have settled on.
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
        self._isolated.close()
        self._progress.close()

    def _run_unreported(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> list[pytest.TestReport]:
        if settings := self._settings_if_isolated(item):
            return self._isolated.run_once(item, settings, _LAST_ATTEMPT)
        return pytest_private.run_unreported(item, nextitem)

    def _begin(self, item: pytest.Item) -> Attempt:
        from .attempt import Attempt

        settings = self._rank.assignment.settings if self._rank else options.resolve(item)
        if settings.simulate and not self._rank:
            raise MemleakError("simulate cannot be used under torchrun; set ranks instead")
        has_peers = settings.ranks or (not self._rank and options.under_torchrun())
        agreement = self._meet_the_other_ranks(item, settings) if has_peers else None
        return Attempt(item, settings, self._rank, agreement, self._progress)

    def _meet_the_other_ranks(self, item: pytest.Item, settings: Settings) -> RankAgreement:
        torch_private.require("ranks")
        from .multirank import ProcessGroups, RankAgreement

        rank = self._rank
        self._groups = self._groups or ProcessGroups(rank.folder.store_file if rank else None)
        nodeid = rank.assignment.nodeid if rank else item.nodeid
        return RankAgreement(self._groups, nodeid, settings, self._config)

    def _settings_if_isolated(self, item: pytest.Item) -> Settings | None:
        """Returns a test's settings if it is to run in fresh processes, and otherwise None."""
        if not is_memory_test(item) or self._rank or options.under_torchrun():
            return None
        option = self._config.option
        if option.memleak_skip or option.setuponly or pytest_private.marked_to_skip(item):
            return None
        try:
            settings = options.resolve(item)
        except MemleakError as error:  # The set-up will meet it again, and report it.
            debug.log_suppressed(error)
            return None
        is_debugged = option.usepdb or option.trace or any(m in sys.modules for m in _DEBUGGERS)
        if settings.ranks or settings.simulate or (settings.isolate and not is_debugged):
            debug.log(f"{item.nodeid} runs isolated, with ranks={settings.ranks}")
            return settings
        debug.log(f"{item.nodeid} runs in pytest's process, with isolate={settings.isolate}")
        return None
