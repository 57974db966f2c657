"""One attempt at a memory test, in the process that runs it."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import math
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from ..compat import pytest_private
from ..diagnose.plan import in_worker
from ..distributed.devices import check_cuda
from ..distributed.peers import Peers
from ..measurement.setup import AfterStep, Context
from ..probes import workers
from ..probes.collector import collector_on, stay_frozen
from ..result import RankResult, Result
from ..settings import Settings
from ..steps import batches
from ..steps.watch import StopWatching
from ..support import text
from ..support.errors import MemleakError
from ..verdict import baseline
from ..verdict.health import RankReport
from ..verdict.merge import merge
from . import agreement, capture, options, outcome, records
from .fixture import Memleak
from .groups import Groups
from .measured_test import MeasuredTest
from .progress import ProgressLine
from .repeating import repeated

_PROPERTIES = (
    *("verdict", "steps", "host_mb_per_1k", "cuda_mb_per_1k", "peak_host_mb", "peak_cuda_mb"),
    "step_is",
)


class Attempt:
    def __init__(
        self, item: pytest.Item, settings: Settings, groups: Groups, rank: Any, line: ProgressLine
    ) -> None:
        config, option = item.config, item.config.option
        self.last = True  # no memory test follows this one
        self._item, self._settings, self._groups = item, settings, groups
        self._rank, self._progress = rank, line
        self._nodeid = rank.job.nodeid if rank else item.nodeid
        self._link = groups.link(self._nodeid, settings)
        self._peers = self._link if isinstance(self._link, Peers) else None
        earlier = (
            rank.job.baseline if rank else config.stash.get(options.BASELINE, {}).get(item.nodeid)
        )
        around = Context(
            self._nodeid,
            self._link,
            fresh=bool(rank),
            root=config.rootpath,
            artifacts=config.invocation_params.dir / config.option.memleak_dir,
            harness=self._harness,
            baseline=baseline.of_rank(earlier, self._link.rank, settings),
            is_recorded=bool(
                option.memleak_report or option.memleak_json or option.memleak_baseline
            ),
            review=functools.partial(baseline.review, earlier, ignore=settings.ignore),
        )
        if rank:
            around.start_bytes, around.start_live = rank.start_bytes, rank.start_live
        if rank and self._peers:
            self._peers.on_wait = rank.status.waiting
        location = str(item.path), (item.location[1] or 0) + 1
        self._test = MeasuredTest(settings, around, location, earlier, self._command_has_stepped)
        self.fixture = Memleak(self._test)
        self._ended_phase: str | None = None
        self._errors: list[pytest.ExceptionInfo[BaseException]] = []
        self._joined = not settings.ranks
        self._cut = False
        self._failed_subtests: list[str] = []
        self._hooks = contextlib.ExitStack()
        # Made now, since a fixture may replace the file system with one that lives in memory.
        self._spool = self._hooks.enter_context(contextlib.closing(capture.Spool()))

    @contextlib.contextmanager
    def phase(self, when: str) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except BaseException as error:
            self._link.fault()
            if isinstance(error, MemleakError):
                records.fail(f"{self._nodeid}: {error}")
            raise
        finally:
            self._ended_phase = when

    def before_fixtures(self) -> None:
        check_cuda(self._settings)
        self._hooks.enter_context(workers.hooked(in_worker))
        if self.fixture.world_size > 1:
            self._hooks.enter_context(batches.digested(self._link))

    def before_fixture(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        """Make the group as early as possible, but after a fixture that makes its own."""
        if self._joined or (self._groups.torchrun and fixturedef.scope == "session"):
            return
        pending = pytest_private.pending_fixtures(self._item)
        codes = (getattr(inspect.unwrap(function), "__code__", None) for function in pending)
        if not any(code and "init_process_group" in code.co_names for code in codes):
            self.after_fixtures()

    def after_fixtures(self) -> None:
        if not self._joined:
            self._joined = True
            self._groups.join(self._link, self._settings, self.fixture.device)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around the test's body: repeat it if it has no fixture, and see that it measured."""
        __tracebackhide__ = True
        if standing := outcome.standing(self._item):
            self._test.result = standing
            records.fail(standing.message)
        try:
            with self._concluded(), repeated(self._item, self._test):
                yield
        finally:
            outcome.remember(self._item, self._test.result)

    @contextlib.contextmanager
    def _concluded(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except StopWatching:  # from tick() without watch()
            pass
        except BaseException as error:
            self._link.fault()
            self._test.end(error)
            if not isinstance(error, KeyboardInterrupt):
                self._report_nothing(text.exception(error))
            raise
        self._test.end()
        if self._test.result is None:
            self._link.fault()
            self._report_nothing(outcome.UNUSED)
            raise MemleakError(outcome.UNUSED)

    def enforce(self, call: pytest.CallInfo[None]) -> None:
        if call.when == self._ended_phase == "call":
            outcome.enforce(call, self._test.result, self._test.refusal, self._failed_subtests)

    def settle(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> pytest.TestReport:
        """Agree with the other ranks on a phase's report, and put the result on it."""
        if call.excinfo:
            self._errors.append(call.excinfo)
        if self._ended_phase != call.when:
            if report.failed:  # a subtest
                self._failed_subtests.append(text.printable(records.summary_line(report)[:300]))
            return report
        self._ended_phase = None
        result = self._test.result
        if self._peers:
            told = call.excinfo and result and str(call.excinfo.value) == result.message
            derived = bool(told and result and result.verdict == "error")
            report, cut = agreement.agree(
                self._item.config, self._peers, report, derived, share_output=not self._rank
            )
            self._cut |= cut
            if self._rank and self._peers.alone:
                self._rank.alone = True
        records.attach(report, result, self._nodeid)
        if call.when == "call" and (entry := records.attached(report)):
            figures = [(f"memleak_{name}", getattr(entry, name)) for name in _PROPERTIES]
            others = [p for p in self._item.user_properties if p[0] not in dict(figures)]
            self._item.user_properties[:] = others + [p for p in figures if p[1] is not None]
            report.user_properties = list(self._item.user_properties)
        return report

    def close(self) -> None:
        self._hooks.close()
        if self._rank:
            stay_frozen()
        if self._peers:
            self._peers.close()
            # A local rank exits next, unless the test is run again.
            if self._cut or (self._groups.torchrun and (self.last or self._errors)):
                self._groups.leave(broken=self._cut)
        if self._errors:
            self._let_go()

    def abandon(self) -> None:
        self._test.end(KeyboardInterrupt())
        self._hooks.close()

    def _let_go(self) -> None:
        """A traceback keeps its frames' variables, and with them the leak."""
        while self._errors:
            caught = self._errors.pop()
            caught.traceback.clear()
            caught.tb.tb_next = None
            caught.value.__traceback__ = caught.value.__context__ = caught.value.__cause__ = None
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if collector_on() and not self._rank:
            gc.collect()

    def _report_nothing(self, why: str) -> None:
        """Take this rank's turn in the exchange of results, which the others are waiting for."""
        peers = self._peers
        if peers is None or peers.has_exchanged("result"):
            return
        reading = RankResult(peers.rank, message=f"Rank {peers.rank} measured nothing: {why}")
        mine = RankReport(reading, fault=None if peers.stranded else peers.ticket)
        self._test.result = peers.gather(
            mine, lambda given: merge(Result(self._nodeid, "error"), given, ())
        )

    def _command_has_stepped(self, steps: int) -> None:
        if self._rank:
            self._rank.status.stepped(steps, math.nan, False)

    @contextlib.contextmanager
    def _harness(self) -> Iterator[AfterStep]:
        tell = self._rank.status.stepped if self._rank else self._progress.show
        self._progress.start()
        with capture.set_aside(self._item.config, self._spool) as drain:

            def after_step(steps: int, rate: float, diagnosing: bool) -> None:
                drain()
                tell(steps, rate, diagnosing)

            try:
                yield after_step
            finally:
                self._progress.clear()
