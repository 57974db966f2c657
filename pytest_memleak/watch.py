"""Count the steps of a loop that the user does not own."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .errors import MemleakError
from .meter.run import Run
from .trend.judge import Ending


class StopWatching(BaseException):
    """Ends the watched block. Not an Exception, which a framework might catch and go on."""


class Watcher:
    def __init__(self, target: object, stop: bool, begin: Callable[[], Run]) -> None:
        if target is not None and not isinstance(target, nn.Module | Optimizer):
            raise MemleakError(
                f"watch() takes an optimizer or a module, not {type(target).__name__}"
            )
        self._target = target
        # Looked for now: once the run has frozen the collector, no old object can be found.
        self._modules = _with_compiled_wrappers(target) if isinstance(target, nn.Module) else []
        self._stop = stop
        self._begin = begin
        self._chosen: weakref.ref[Optimizer] | None = None
        self._depth = 0
        self._by_hand = False

    def start(self) -> None:
        self._run = self._begin()
        next(self._run.steps)

    def tick(self) -> None:
        __tracebackhide__ = True
        if not self._by_hand:
            self._by_hand = True
            if self._run.calls == 1:
                return  # the same step, which a hook has counted already
            if self._run.calls:  # steps of another size
                self._run.abandon()
                self.start()
        self._count()

    def advice(self) -> str:
        if isinstance(self._target, nn.Module):
            seen = "the watched module was never called through `module(...)`"
        elif self._target:
            seen = "the watched optimizer took no step"
        else:
            seen = "no optimizer took a step"
        return (
            f"{seen} outside a compiled region. Watch what the loop does call, with "
            "`memleak.watch(model)` or `memleak.watch(optimizer)`, or call `memleak.tick()` "
            "from a callback."
        )

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            if isinstance(self._target, nn.Module):
                for module in self._modules:
                    hooks.enter_context(module.register_forward_pre_hook(self._enter))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            else:
                # A framework's wrapper steps the real optimizer, which is the one with hooks.
                while isinstance(inner := getattr(self._target, "optimizer", None), Optimizer):
                    self._target = inner
                if isinstance(self._target, Optimizer):
                    self._chosen = weakref.ref(self._target)
                hooks.enter_context(register_optimizer_step_pre_hook(self._enter))
                hooks.enter_context(register_optimizer_step_post_hook(self._leave))
            yield

    # Under torch.compile these two are traced, and must add nothing to the graph.
    def _enter(self, stepper: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._eager_enter(stepper)

    def _leave(self, stepper: Any, *_: object) -> None:
        __tracebackhide__ = True
        if not torch.compiler.is_compiling():
            self._eager_leave(stepper)

    def _is_counted(self, stepper: Any) -> bool:
        if isinstance(stepper, nn.Module):
            return True
        # A trainer that makes a new optimizer for each fit drops the old one.
        if self._chosen is None or self._chosen() is None:
            self._chosen, self._depth = weakref.ref(stepper), 0
        return self._chosen() is stepper

    def _eager_enter(self, stepper: Any) -> None:
        self._depth += self._is_counted(stepper)

    def _eager_leave(self, stepper: Any) -> None:
        __tracebackhide__ = True
        if self._is_counted(stepper):
            self._depth = max(self._depth - 1, 0)
            if not self._depth and not self._by_hand:
                self._count()

    def _count(self) -> None:
        __tracebackhide__ = True
        over = next(self._run.steps, None) is None
        if over and (self._stop or self._run.meter.ending is Ending.CAP):
            raise StopWatching


def _with_compiled_wrappers(module: nn.Module) -> list[nn.Module]:
    """The module, and what torch.compile has made of it: those hooks run outside the graph."""
    if "torch._dynamo" not in sys.modules:
        return [module]
    wrapper = torch._dynamo.OptimizedModule
    return [module, *(o for o in gc.get_objects() if type(o) is wrapper and o._orig_mod is module)]
