"""Counts the steps of a trainer's loop inside a test: `memleak.watch()` and `memleak.tick()`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

from ..compat import torch_private
from ..compat.torch_private import is_torch
from ..measurement.inputs import Workload
from ..measurement.measurement import Measurement
from ..recording import BY_OPTIMIZER, Ending
from ..support.errors import MemleakError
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
        self, target: object, stop: bool, begin: Callable[[Workload], Measurement]
    ) -> None:
        """`begin` makes a measurement. With `stop`, the loop is ended once that is done."""
        self._stop, self._begin = stop, begin
        self._workload = _workload(target)
        self._hooks = TorchHooks(self._count_from_a_hook, target)
        self._workload.parts = self._hooks.parts

    def start(self) -> None:
        self._measurement = self._begin(self._workload)
        self._measurement.start()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with self._hooks.installed() if torch_private.loaded() else contextlib.nullcontext():
            yield

    def tick(self) -> None:
        __tracebackhide__ = True
        if self._workload.step_is != _BY_HAND:
            self._workload.step_is = _BY_HAND
            if self._measurement.steps == 1:
                return  # A hook has counted this same step already.
            if self._measurement.steps:  # Those were steps of another size.
                self._measurement.close()
                self.start()
        self._count()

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
