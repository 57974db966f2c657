"""Counts the steps of a trainer's loop inside a test: `memleak.watch()` and `memleak.tick()`."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator

from ..compat import torch_private
from ..compat.torch_private import is_torch
from ..measurement.inputs import Context, Workload
from ..measurement.measurement import Measurement
from ..phase_log import TRAIN
from ..phases.tracker import PhaseTracker
from ..recording import BY_OPTIMIZER, Ending
from ..settings import MB, Settings
from ..support.errors import MemleakError
from ..support.unpatched import os, time
from ..timeline import Track
from ..verdict import phase_rules
from ..verdict.ongoing import LARGE_GROWTH_BYTES
from .torch_hooks import BY_WATCHED_MODULE, TorchHooks

_BY_HAND = "a call of memleak.tick()"
_HOW_TO_COUNT = (
    "outside a compiled region. Watch what the loop does call, with `memleak.watch(model)` or "
    "`memleak.watch(optimizer)`, or call `memleak.tick()` from a callback."
)
_WITHOUT_TORCH = "torch is missing or too old, so steps must be counted with `memleak.tick()`."


class StopWatching(BaseException):
    """Ends the watched block. It is no Exception, which a framework might catch and go on."""


class LoopWatcher:
    """Passes the steps of a loop on to a measurement, from torch's hooks or from `tick`.

    The first call of `tick` ends the counting by hooks.
    """

    def __init__(
        self,
        target: object,
        stop: bool,
        begin: Callable[[Workload], Measurement],
        settings: Settings,
        context: Context,
    ) -> None:
        """`begin` makes a measurement. With `stop`, the loop is ended once that is done."""
        self._stop, self._begin, self._is_hooked = stop, begin, False
        self._workload = workload = _workload(target)
        self._most_collected = settings.max_bounded_mb * MB
        self._track = workload.track = Track(f"rank {context.link.rank}", os.getpid())
        self._phases = PhaseTracker(settings, context.root, workload.roots, self._after_a_reading)
        self._hooks = TorchHooks(self._count_from_a_hook, self._phases, target)
        workload.model, workload.phases = self._hooks.model, self._phases

    def start(self) -> None:
        self._measurement = self._begin(self._workload)
        self._measurement.start()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with self._hooks.installed() if torch_private.loaded() else contextlib.nullcontext():
            self._is_hooked = True
            try:
                yield
            finally:
                self._is_hooked = False

    def tick(self) -> None:
        __tracebackhide__ = True
        if self._workload.step_is != _BY_HAND:
            self._workload.step_is, self._hooks.tells_of_steps = _BY_HAND, False
            if self._measurement.steps == 1:
                return  # A hook has counted this same step already.
            if self._measurement.steps:  # Those were steps of another size.
                self._measurement.close()
                self.start()
        self._count()
        self._phases.step(sys._getframe(1))

    def _after_a_reading(self) -> None:
        """Records the memory, and ends a loop beside the training that endangers the process."""
        __tracebackhide__ = True
        phase = self._phases.log.last_phase
        assert phase
        run = phase.recent[-1]
        self._track.add(time.time(), run.latest.resident, run.latest.cuda)
        is_first_run = self._is_hooked and phase.kind != TRAIN and phase.runs == 1
        is_too_much = run.gain_in_the_loop("host") > max(self._most_collected, LARGE_GROWTH_BYTES)
        if is_first_run and is_too_much and phase_rules.grows_all_along(run, "host"):
            raise StopWatching

    def _count_from_a_hook(self, step_is: str) -> None:
        __tracebackhide__ = True
        if self._workload.step_is != _BY_HAND:
            self._count()

    def _count(self) -> None:
        __tracebackhide__ = True
        measurement = self._measurement
        measurement.tick()
        if not measurement.wants_steps and (self._stop or measurement.ending is Ending.CAP):
            raise StopWatching


def _workload(target: object) -> Workload:
    if target is None:
        why = f"no optimizer took a step {_HOW_TO_COUNT}"
        return Workload(
            BY_OPTIMIZER, why_no_steps=why if torch_private.loaded() else _WITHOUT_TORCH
        )
    torch_private.require("watching a module or an optimizer")
    if is_torch(type(target), "optim.Optimizer"):
        why = f"the watched optimizer took no step {_HOW_TO_COUNT}"
        return Workload(BY_OPTIMIZER, why_no_steps=why)
    if is_torch(type(target), "nn.Module"):
        why = f"the watched module was never called through `module(...)` {_HOW_TO_COUNT}"
        roots = weakref.WeakValueDictionary({"model": target})  # The loop may drop its model.
        return Workload(BY_WATCHED_MODULE, roots, why_no_steps=why)
    raise MemleakError(f"watch() takes an optimizer or a module, not {type(target).__name__}")
