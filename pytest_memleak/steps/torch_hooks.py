"""Count the steps of a loop that the user does not own."""

import collections
import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
)

from ..compat import frames, torch_private
from ..measurement.measurement import Run
from ..recording import BY_OPTIMIZER, Ending
from ..support.errors import MemleakError
from . import cuda_graphs

# Steps that another optimizer takes while the counted one takes none. A GAN's critic takes about 5.
_RETIRED_AFTER = 32


class StopWatching(BaseException):
    """Ends the watched block. Not an Exception, which a framework might catch and go on."""


class OptimizerSteps:
    """Tells which calls of `step` are training steps."""

    def __init__(self, target: object) -> None:
        # A framework's wrapper steps the real optimizer, which is the one with hooks.
        while isinstance(inner := getattr(target, "optimizer", None), Optimizer):
            target = inner
        self._fixed = isinstance(target, Optimizer)
        self._chosen: Callable[[], object] = weakref.ref(target) if self._fixed else lambda: None
        self._passed_over: collections.Counter[int] = collections.Counter()
        self._updated: set[int] = set()  # in this step, by the first parameter of each group
        self._graph_nodes = -1

    def begins_a_step(self, optimizer: Optimizer) -> bool:
        if not self._is_chosen(optimizer):
            return False
        # DeepSpeed's ZeRO calls `step` for each group in turn, with no forward pass in between.
        groups = {id(group["params"][0]) for group in optimizer.param_groups if group["params"]}
        nodes = torch_private.graph_nodes_made()
        goes_on = nodes == self._graph_nodes and bool(groups) and groups.isdisjoint(self._updated)
        if not goes_on:
            self._updated.clear()
        self._updated |= groups
        self._graph_nodes = nodes
        return not goes_on

    def _is_chosen(self, optimizer: Optimizer) -> bool:
        """The first to step, until it is dropped or has retired, as after a phase of training."""
        chosen = self._chosen()
        if chosen is not optimizer:
            if self._fixed:
                return False
            self._passed_over[id(optimizer)] += 1
            if chosen is not None and self._passed_over[id(optimizer)] < _RETIRED_AFTER:
                return False
            self._chosen = weakref.ref(optimizer)
        self._passed_over.clear()
        return True


class Watcher:
    def __init__(self, target: object, stop: bool, begin: Callable[[], Run]) -> None:
        if target is not None and not isinstance(target, nn.Module | Optimizer):
            raise MemleakError(
                f"watch() takes an optimizer or a module, not {type(target).__name__}"
            )
        self._watches = "module" if isinstance(target, nn.Module) else "optimizer" * bool(target)
        # Looked for now: once the run has frozen the collector, no old object can be found.
        modules = _with_compiled_wrappers(target) if isinstance(target, nn.Module) else []
        self._modules = weakref.WeakSet(modules)  # the loop may drop its model
        self._stop = stop
        self._begin = begin
        self._optimizers = OptimizerSteps(target)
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

    @property
    def step_is(self) -> str:
        if self._by_hand:
            return "a call of memleak.tick()"
        if self._watches == "module":
            return "a call of the watched module"
        return BY_OPTIMIZER

    def advice(self) -> str:
        if self._watches == "module":
            seen = "the watched module was never called through `module(...)`"
        elif self._watches:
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
            self._count_a_hook = hooks.enter_context(cuda_graphs.counting_replays(self._count))
            self._count_eagerly = torch_private.without_compiler(self._returned)
            torch_private.never_compile(self._hook)
            handles = [module.register_forward_hook(self._hook) for module in self._modules]
            for handle in handles or [register_optimizer_step_post_hook(self._hook)]:
                hooks.enter_context(handle)
            yield

    # Under torch.compile this is traced, and must add nothing to the graph.
    def _hook(self, stepper: Any, *_: object) -> None:
        __tracebackhide__ = True
        if not torch.compiler.is_compiling():
            self._count_eagerly(stepper, sys._getframe(1))

    def _returned(self, stepper: Any, caller: FrameType) -> None:
        __tracebackhide__ = True
        if self._by_hand or inside_a_call_of([*self._modules, stepper], caller):
            return
        if self._watches == "module" or self._optimizers.begins_a_step(stepper):
            self._count_a_hook()

    def _count(self) -> None:
        __tracebackhide__ = True
        over = next(self._run.steps, None) is None
        if over and (self._stop or self._run.meter.recording().ending is Ending.CAP):
            raise StopWatching


def inside_a_call_of(steppers: Sequence[object], hook_caller: FrameType) -> bool:
    """Read off the stack, since a count of entries and exits goes wrong at the first exception."""
    for frame in frames.stack(hook_caller.f_back):
        if frame.f_code is hook_caller.f_code:
            outer = frames.variables(frame).get("self")
            if any(outer is stepper for stepper in steppers):
                return True
    return False


def _with_compiled_wrappers(module: nn.Module) -> list[nn.Module]:
    """The module, and what torch.compile has made of it: those hooks run outside the graph."""
    candidates = gc.get_objects() if torch_private.COMPILER in sys.modules else []
    return [module, *(o for o in candidates if torch_private.is_compiled_wrapper(o, module))]
