"""The hooks in a watched process that has imported torch."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..compat.torch_private import never_compile, without_compiler
from ..diagnose.plan import in_worker
from ..probes import workers
from ..recording import BY_MODULE, BY_OPTIMIZER
from ..steps import batches, cuda_graphs, torch_hooks
from .marks import StepMarks
from .tracker import LINK

Tick = Callable[..., None]


def hook(tick: Tick, marks: StepMarks | None, hooks: contextlib.ExitStack) -> None:
    """With `marks`, it is those that count the steps."""
    hooks.enter_context(workers.hooked(in_worker, may_collect=False))
    hooks.enter_context(batches.digested(LINK))
    tick = hooks.enter_context(cuda_graphs.counting_replays(tick))
    if marks:
        marks.meet_torch(torch, tick)
    else:
        _Steps(tick)


class _Steps:
    """An optimizer's steps, or until it takes one, the outermost calls of modules.

    Those are wrapped and not hooked, since hooks take modules off their fast paths.
    """

    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        self._optimizers = torch_hooks.OptimizerSteps(None)
        self._has_optimizer = self._has_stepped = False
        self._calling: set[int] = set()  # the threads that are inside a module
        self._count_step, count_call = map(without_compiler, (self._stepped_eagerly, tick))
        register_optimizer_step_post_hook(self._stepped)
        call, init = torch.nn.Module.__call__, Optimizer.__init__

        @functools.wraps(call)
        def counted_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or self._has_stepped:
                return call(module, *arguments, **keywords)
            if (thread := threading.get_ident()) in self._calling:
                return call(module, *arguments, **keywords)
            self._calling.add(thread)
            try:
                output = call(module, *arguments, **keywords)
            finally:
                self._calling.discard(thread)
            if not self._has_stepped:
                count_call(BY_MODULE, self._has_optimizer)
            return output

        @functools.wraps(init)
        def noted_init(*arguments: Any, **keywords: Any) -> None:
            self._has_optimizer = True
            init(*arguments, **keywords)

        for function in (counted_call, noted_init, self._stepped):
            never_compile(function)
        self._calls = call, counted_call
        setattr(torch.nn.Module, "__call__", counted_call)  # noqa: B010
        setattr(Optimizer, "__init__", noted_init)  # noqa: B010

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._count_step(optimizer, sys._getframe(1))

    def _stepped_eagerly(self, optimizer: Optimizer, caller: FrameType) -> None:
        if not self._has_stepped and torch.nn.Module.__call__ is self._calls[1]:
            setattr(torch.nn.Module, "__call__", self._calls[0])  # noqa: B010
        self._has_stepped = True
        nested = torch_hooks.inside_a_call_of([optimizer], caller)
        if not nested and self._optimizers.begins_a_step(optimizer):
            self._tick(BY_OPTIMIZER, False)
