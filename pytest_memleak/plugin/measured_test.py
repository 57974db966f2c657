"""The one measurement of a test, from the call that begins it to the test's failure or pass."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..command.watcher import Command, Watcher
from ..compat import torch_private
from ..measurement.finish import finish, is_incidental
from ..measurement.inputs import Context, Policy, Workload
from ..measurement.measurement import Measurement
from ..recording import Loop
from ..result import Result
from ..settings import Settings
from ..steps import loops
from ..steps.watch import LoopWatcher, StopWatching
from ..support.errors import MemleakError
from . import checks, records


class MeasuredTest:
    """Stands behind the fixture, and is what the rest of the plugin talks to.

    One of `call`, `loop`, `watch`, `tick` and `run_command` begins the measurement. `end` makes
    its `result`, and fails the test unless that is a pass. The plugin calls `end` once more after
    the test's body, for a measurement that is still open then.
    """

    def __init__(
        self,
        settings: Settings,
        context: Context,
        location: tuple[str, int],
        baseline: Result | None = None,
        on_command_progress: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """Warnings point at `location`. A command's ranks are compared with `baseline`."""
        self.settings, self.context = settings, context
        self.result: Result | None = None
        self.refusal: str | None = None  # why a second measurement was asked for and not made
        self._location, self._baseline = location, baseline
        self._on_command_progress = on_command_progress
        self._has_begun = False
        self._measurement: Measurement | None = None  # while it is open
        self._watcher: LoopWatcher | None = None

    @property
    def sampling_has_ended(self) -> bool:
        """Whether the steps that are still taken only serve a diagnosis."""
        return self._measurement is not None and self._measurement.sampling_has_ended

    def call(self, workload: Workload) -> Result:
        """Calls the workload's step until the measurement is done."""
        __tracebackhide__ = True
        self._claim()
        try:
            incidental_error = loops.call_repeatedly(self._begin(workload, Loop.OURS))
        except BaseException as error:
            self.end(error)
            raise
        self.end(incidental_error)
        assert self.result
        return self.result

    def loop(self, workload: Workload) -> loops.StepNumbers:
        """Returns the steps for the test's own loop."""
        self._claim()
        return loops.StepNumbers(self._begin(workload, Loop.OURS), when_done=self.end)

    @contextlib.contextmanager
    def watch(self, target: object, stop: bool) -> Iterator[None]:
        __tracebackhide__ = True
        torch_private.load_if_usable()
        watcher = self._begin_watching(target, stop)
        del target  # The loop may drop it.
        try:
            with watcher.hooked():
                yield
        except StopWatching:
            pass
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def tick(self) -> None:
        """Counts a step by hand. Outside `watch`, the measurement lasts until the test ends."""
        __tracebackhide__ = True
        if not self._has_begun:
            self._begin_watching(None, stop=False)
        if self._watcher:
            self._watcher.tick()

    def run_command(
        self,
        words: Sequence[str],
        stop: bool,
        step: str | None,
        cwd: str | os.PathLike[str] | None,
        env: Mapping[str, str] | None,
        keeps_writes: bool,
    ) -> Result:
        __tracebackhide__ = True
        context, settings = self.context, self.settings
        if settings.ranks or context.link.world_size > 1:
            raise MemleakError("ranks cannot be set: the command starts its own processes")
        self._claim()
        how = stop or bool(settings.simulate), step, cwd, env, self._baseline, keeps_writes
        command = Command(words, context.name, settings, context.root, *how)
        with Watcher.prepared(command) as watcher:
            watcher.run(lambda _: self._on_command_progress(watcher.steps))
            result = context.review(watcher.result())
        self._report(result, may_fail=True)
        return result

    def end(self, error: BaseException | None = None) -> None:
        """Ends an open measurement. It fails the test, unless `error` is what fails it."""
        __tracebackhide__ = True
        measurement, self._measurement, self._watcher = self._measurement, None, None
        if measurement is None:
            return
        if isinstance(error, KeyboardInterrupt):
            measurement.close()
            return
        may_fail = error is None or is_incidental(measurement, error)
        self._report(finish(measurement, error), may_fail)

    def _claim(self) -> None:
        if self._has_begun:
            self.refusal = "a test measures once; put the second measurement in its own test"
            raise MemleakError(self.refusal)
        self._has_begun = True

    def _begin(self, workload: Workload, loop: Loop) -> Measurement:
        if not self.settings.ranks:  # Under torchrun, such a test is each rank's own.
            workload.communicates = False
        policy = Policy.for_a_test(loop, self.settings)
        self._measurement = Measurement(self.settings, policy, self.context, workload)
        return self._measurement

    def _begin_watching(self, target: object, stop: bool) -> LoopWatcher:
        loop = Loop.EITHER if stop else Loop.THEIRS
        watcher = LoopWatcher(
            target, stop, lambda workload: self._begin(workload, loop), self.settings, self.context
        )
        self._claim()
        watcher.start()
        self._watcher = watcher
        return watcher

    def _report(self, result: Result, may_fail: bool) -> None:
        __tracebackhide__ = True
        self.result = result
        if self.context.link.rank == 0:
            for check in result.checks:
                checks.warn(check, *self._location)
        if may_fail and not result.passed:
            records.fail(result.message)
