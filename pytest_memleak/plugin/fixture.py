"""The `memleak` fixture."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..command.watching import Command, Watch
from ..distributed.devices import choose_device
from ..measurement.measurement import A_CALL, Context, Run, Workload
from ..recording import Loop
from ..result import Result
from ..settings import Settings
from ..steps import refusals, workloads
from ..steps.torch_hooks import StopWatching, Watcher
from ..support.errors import MemleakError
from . import checks, records


class Memleak:
    """Measures one step, once per test. Each call returns a `Result` or fails the test."""

    def __init__(self, settings: Settings, around: Context, location: tuple[str, int]) -> None:
        link = around.link
        self.rank = link.rank if settings.ranks else 0
        self.world_size = link.world_size if settings.ranks else 1
        self.result: Result | None = None
        self._settings, self._around, self._location = settings, around, location
        self._run: Run | None = None
        self._watcher: Watcher | None = None
        self._used = False
        self._refusal: str | None = None  # a measurement that was asked for and not made

    @functools.cached_property
    def device(self) -> torch.device:
        """This rank's device."""
        link = self._around.link
        return choose_device(self._settings, self.rank, link.local_rank, link.local_size)

    def __call__(self, step: Callable[[], object]) -> Result:
        """One step is a call of `step()`."""
        __tracebackhide__ = True
        return self._drive(refusals.as_step(step), Workload(A_CALL, {"step": step}))

    def forward(self, model: nn.Module, batch: Any = None, *, data: Any = None) -> Result:
        """One step is a forward pass in eval mode without grad. The mode is restored."""
        __tracebackhide__ = True
        with workloads.forward(model, batch, data, self._device_for(model)) as load:
            return self._drive(*load)

    def train(
        self,
        model: nn.Module,
        batch: Any = None,
        *,
        data: Any = None,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> Result:
        """One step is zero_grad, forward, loss, backward and a step of the optimizer."""
        __tracebackhide__ = True
        distribute = self._settings.ranks is not None
        with workloads.train(
            model, batch, data, self._device_for(model), loss_fn, optimizer, distribute
        ) as load:
            return self._drive(*load)

    def _device_for(self, model: nn.Module) -> torch.device:
        """A model on an accelerator that we would never choose, such as MPS, stays there."""
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        others = (p.device for p in parameters if p.device.type not in ("cpu", "cuda", "meta"))
        return next(others, self.device) if self._settings.device == "auto" else self.device

    def steps(self) -> refusals.Steps:
        """One step is a pass of your own loop: `for i in memleak.steps()`, or `async for`."""
        return self._loop(Workload("a pass of the loop over memleak.steps()"))

    def _loop(self, work: Workload) -> refusals.Steps:
        run = self._begin(work)

        def loop() -> Iterator[int]:
            __tracebackhide__ = True
            yield from run.steps
            self._conclude(None)

        return refusals.Steps(loop())

    @contextlib.contextmanager
    def watch(
        self, target: torch.optim.Optimizer | nn.Module | None = None, *, stop: bool = False
    ) -> Iterator[None]:
        """Observe a loop that you don't own, until the block ends.

        One step is a step of the first optimizer that takes one, a step or call of `target`, or
        a call of `tick`. With `stop=True` the block ends as soon as the verdict is in.
        """
        __tracebackhide__ = True
        watcher = self._watch(target, stop)
        del target  # which the loop may drop
        try:
            with watcher.counting():
                yield
        except StopWatching:
            pass
        except BaseException as error:
            self._conclude(error)
            raise
        self._conclude(None)

    def run(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        stop: bool = False,
        step: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Result:
        """Watch an unmodified command, as `pytest-memleak run` does."""
        __tracebackhide__ = True
        around, settings = self._around, self._settings
        if isinstance(command, str | bytes | os.PathLike) or not command:
            raise MemleakError('the command must be a list of words, such as ["bash", "train.sh"]')
        if settings.ranks or around.link.world_size > 1:
            raise MemleakError("ranks cannot be set: the command starts its own processes")
        self._claim()
        words = [os.fsdecode(word) for word in command]
        job = Command(words, around.name, settings, around.root, stop, step, cwd, env)
        with Watch.prepared(job) as watch:
            watch.run(lambda _: around.progress(sum(s.recording.steps for s in watch.states)))
            result = around.review(watch.result())
        self._settle(result, fails=True)
        return result

    def tick(self) -> None:
        """Count one step by hand, as from a callback. Other counting in `watch` then ceases."""
        __tracebackhide__ = True
        if self._watcher is None and not self._used:
            self._watch(None, stop=False)  # which lasts until the test ends
        if self._watcher:
            self._watcher.tick()

    def _watch(self, target: object, stop: bool) -> Watcher:
        roots = weakref.WeakValueDictionary(
            {"model": target} if isinstance(target, nn.Module) else {}
        )
        work = Workload(roots=roots, loop=Loop.SHARED if stop else Loop.USERS)

        def begin() -> Run:
            self._run = Run(self._settings, self._around, work)
            return self._run

        watcher = Watcher(target, stop, begin)
        self._claim()
        watcher.start()
        self._watcher = watcher
        return watcher

    def _is_judged(self) -> bool:
        return bool(self._run and self._run.judged)

    def _claim(self) -> None:
        if self._used:
            self._refusal = "a test measures once; put the second measurement in its own test"
            raise MemleakError(self._refusal)
        self._used = True

    def _begin(self, work: Workload) -> Run:
        self._claim()
        self._run = Run(self._settings, self._around, work)
        return self._run

    def _drive(self, step: Callable[[], object], work: Workload) -> Result:
        __tracebackhide__ = True
        run = self._begin(work)
        try:
            late_error = run.drive(step)
        except BaseException as error:
            self._conclude(error)
            raise
        self._conclude(late_error)
        assert self.result
        return self.result

    def _conclude(self, error: BaseException | None) -> None:
        """End the run, if one is open. Fails the test, unless `error` is the failure."""
        __tracebackhide__ = True
        run, self._run = self._run, None
        watcher, self._watcher = self._watcher, None
        if run is None:
            return
        if isinstance(error, KeyboardInterrupt):
            run.abandon()
            return
        if watcher:
            run.work.step_is, run.work.nothing_counted = watcher.step_is, watcher.advice()
        stands = error is not None and not run.is_incidental(error)
        self._settle(run.end(error), fails=not stands)

    def _settle(self, result: Result, fails: bool) -> None:
        __tracebackhide__ = True
        self.result = result
        for check in result.checks if self._around.link.rank == 0 else ():
            checks.warn(check, *self._location)
        if fails and not result.passed:
            records.fail(result.message)
