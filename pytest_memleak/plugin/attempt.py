"""One attempt at a memory test, in the process that runs it."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from ..compat import pytest_private, torch_private
from ..diagnose.plan import in_worker
from ..distributed.devices import check_cuda
from ..distributed.link import Link
from ..measurement.inputs import AfterStep, Context
from ..probes import workers
from ..probes.collector import collector_on, stay_frozen
from ..result import Result
from ..settings import Settings
from ..steps import batches
from ..steps.watch import StopWatching
from ..support import text
from ..support.errors import MemleakError
from ..support.keywords import SIMULATION_VARIABLE
from ..support.unpatched import os
from ..verdict import baseline
from . import capture, options, records, unmarked
from .fixture import Memleak
from .measured_test import MeasuredTest
from .progress import ProgressLine
from .repeating import TooSlow, repeated

if TYPE_CHECKING:
    from .multirank import RankAgreement
    from .rank import RankPlugin

# These fields of a result become properties in JUnit's XML.
_PROPERTIES = (
    *("verdict", "steps", "host_mb_per_1k", "cuda_mb_per_1k", "peak_host_mb", "peak_cuda_mb"),
    *("step_is", "simulated", "peak_mb", "peak_of", "peak_change_mb"),
)
_NEVER_USED = (
    "the memleak fixture was never used, so nothing was measured; call memleak(step), "
    "memleak.forward, .train, .steps or .watch"
)
_NOT_AGAIN = "Not measured again: in the same process, the first attempt has filled every cache."
# On a test: the result with which an earlier attempt in this process has failed.
_EARLIER_FAILURE: pytest.StashKey[Result] = pytest.StashKey()


class Attempt:
    """Lasts from a test's set-up to its teardown, and owns its fixture. `Runner` calls it so:

    1. In the set-up: `before_fixtures`, `before_fixture` for each of them, and `after_fixtures`.
    2. Around the test's body: `calling`.
    3. Around each of the three phases: `phase`. After each: `enforce`, and then `settle`.
    4. After the teardown: `close`. After Ctrl-C: `abandon`.
    """

    def __init__(
        self,
        item: pytest.Item,
        settings: Settings,
        rank: RankPlugin | None,
        agreement: RankAgreement | None,
        progress: ProgressLine,
    ) -> None:
        """`rank` is given in a fresh process, and `agreement` if there are other ranks."""
        self.is_the_last = True  # No memory test follows this one.
        self._item, self._settings, self._progress = item, settings, progress
        self._rank, self._agreement = rank, agreement
        self._simulation_folder = os.environ.get(SIMULATION_VARIABLE, "")
        self._nodeid = rank.assignment.nodeid if rank else item.nodeid
        self._link = agreement.peers if agreement else Link()
        if rank and agreement:
            agreement.peers.on_wait = rank.progress.waiting
        earlier = rank.assignment.baseline if rank else options.baseline_of(item)
        location = str(item.path), (item.location[1] or 0) + 1
        self._test = MeasuredTest(
            settings, self._context(earlier), location, earlier, self._command_has_stepped
        )
        self.fixture = Memleak(self._test)
        self._ended_phase: str | None = None  # until its report is settled
        self._errors: list[pytest.ExceptionInfo[BaseException]] = []
        self._failed_subtests: list[str] = []
        self._hooks = contextlib.ExitStack()
        # It is made now, since a fixture may replace the file system with one that lives in memory.
        self._spool = self._hooks.enter_context(contextlib.closing(capture.Spool()))

    @contextlib.contextmanager
    def phase(self, when: str) -> Iterator[None]:
        """Tells the other ranks of an error in the block. One of ours loses its traceback."""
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
        torch_private.load_if_usable()  # A fixture may import it, and start a loader's workers.
        self._hooks.enter_context(workers.hooked(in_worker))
        if self.fixture.world_size > 1:
            self._hooks.enter_context(batches.digested(self._link))

    def before_fixture(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        """Makes the process group as early as possible, but after a fixture that makes its own."""
        if not (self._agreement and self._agreement.must_join):
            return
        if fixturedef.scope == "session" and not self._rank:  # It outlives the group of a test.
            return
        pending = pytest_private.pending_fixtures(self._item)
        codes = (getattr(inspect.unwrap(function), "__code__", None) for function in pending)
        if not any(code and "init_process_group" in code.co_names for code in codes):
            self.after_fixtures()

    def after_fixtures(self) -> None:
        if self._agreement and self._agreement.must_join:
            self._agreement.join_the_group(self.fixture.device)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Repeats a body that has no fixture, and sees to it that the test has a result."""
        __tracebackhide__ = True
        test, stash = self._test, self._item.stash
        if earlier := stash.get(_EARLIER_FAILURE, None):
            test.result = replace(earlier, message=f"{earlier.message}\n\n  {_NOT_AGAIN}")
            records.fail(test.result.message)
        try:
            with self._ending_the_measurement(), repeated(self._item, test):
                yield
        except TooSlow as reason:
            test.result = unmarked.not_measured(self._nodeid, str(reason))
            raise
        finally:
            if test.result and test.result.verdict not in ("pass", "error", "skipped"):
                stash[_EARLIER_FAILURE] = test.result

    def enforce(self, call: pytest.CallInfo[None]) -> None:
        """Fails a body that returned although its measurement failed, before xfail looks at it.

        The fixture fails a test as soon as it can, but an `except`, a thread or a subtest may
        swallow that.
        """
        if not (call.when == self._ended_phase == "call"):
            return
        result, subtests = self._test.result, self._failed_subtests
        if result is None or not result.passed:
            records.fail_afterwards(call, (result and result.message) or _NEVER_USED)
        elif subtests:
            count = text.plural(len(subtests), "failed subtest")
            records.fail_afterwards(call, f"contains {count}: {subtests[0]}")
        elif self._test.refusal:
            records.fail_afterwards(call, self._test.refusal)

    def settle(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> pytest.TestReport:
        """Agrees with the other ranks on a phase's report, and puts the result on it."""
        if call.excinfo:
            self._errors.append(call.excinfo)
        if self._ended_phase != call.when:  # It is the report of a subtest.
            if report.failed:
                self._failed_subtests.append(text.printable(records.summary_line(report)[:300]))
            return report
        self._ended_phase = None
        result = self._test.result
        if self._agreement:
            shared_error = result.message if result and result.verdict == "error" else None
            follows_another = call.excinfo is not None and str(call.excinfo.value) == shared_error
            report = self._agreement.agree(report, follows_another)
            if self._rank and self._agreement.peers.why_alone:
                self._rank.alone = True
        records.attach(report, result, self._nodeid)
        if call.when == "call":
            self._add_properties(report)
        return report

    def close(self) -> None:
        self._hooks.close()
        if self._rank:
            stay_frozen()
        if self._agreement:
            self._agreement.close(may_keep_the_group=not (self.is_the_last or self._errors))
        if self._errors:
            self._drop_tracebacks()

    def abandon(self) -> None:
        self._test.end(KeyboardInterrupt())
        self._hooks.close()

    def _context(self, earlier: Result | None) -> Context:
        config, settings = self._item.config, self._settings
        context = Context(
            self._nodeid,
            self._link,
            fresh=self._rank is not None,
            root=config.rootpath,
            artifacts=config.invocation_params.dir / config.option.memleak_dir,
            baseline=baseline.of_rank(earlier, self._link.rank, settings),
            is_recorded=options.keeps_results(config),
            review=functools.partial(self._review, earlier),
            harness=self._harness,
        )
        if self._rank:
            context.start_bytes, context.start_live = self._rank.start_bytes, self._rank.start_live
        return context

    def _review(self, earlier: Result | None, result: Result) -> Result:
        if self._settings.simulate:
            from ..simulate import events, review

            posted = events.read(self._simulation_folder)
            result = review.review(result, posted, self._settings, self._item.config.rootpath)
        return baseline.review(earlier, result, self._settings.ignore)

    @contextlib.contextmanager
    def _ending_the_measurement(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except StopWatching:  # It comes from a `tick` outside `watch`.
            pass
        except BaseException as error:
            self._link.fault()
            self._test.end(error)
            if not isinstance(error, KeyboardInterrupt):
                self._tell_the_other_ranks(text.exception(error))
            raise
        self._test.end()
        if self._test.result is None:
            self._link.fault()
            self._tell_the_other_ranks(_NEVER_USED)
            raise MemleakError(_NEVER_USED)

    def _tell_the_other_ranks(self, why: str) -> None:
        """They wait for this rank's result, even if it has measured nothing."""
        if self._agreement and (result := self._agreement.result_without_measuring(why)):
            self._test.result = result

    def _add_properties(self, report: pytest.TestReport) -> None:
        if result := records.attached(report):
            ours = {f"memleak_{name}": getattr(result, name) for name in _PROPERTIES}
            properties = self._item.user_properties
            properties[:] = [pair for pair in properties if pair[0] not in ours]
            properties += ((name, value) for name, value in ours.items() if value is not None)
            report.user_properties = list(properties)

    def _drop_tracebacks(self) -> None:
        """A traceback keeps its frames' variables alive, and with them the leak."""
        while self._errors:
            caught = self._errors.pop()
            caught.traceback.clear()
            caught.tb.tb_next = None
            caught.value.__traceback__ = caught.value.__context__ = caught.value.__cause__ = None
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if collector_on() and not self._rank:
            gc.collect()

    def _command_has_stepped(self, steps: int) -> None:
        if self._rank:
            self._rank.progress.stepped(steps, math.nan, False)

    @contextlib.contextmanager
    def _harness(self) -> Iterator[AfterStep]:
        """Yields what to do after each step: set captured output aside, and show the progress."""
        show = self._rank.progress.stepped if self._rank else self._progress.show
        self._progress.start()
        with capture.set_aside(self._item.config, self._spool) as drain:

            def after_step(steps: int, rate: float, diagnosing: bool) -> None:
                drain()
                show(steps, rate, diagnosing)

            try:
                yield after_step
            finally:
                self._progress.clear()
