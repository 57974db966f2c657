"""Finds the steps of a loop that we do not run, in `watch()` and in a watched command alike."""

import collections
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..compat import frames, torch_private
from ..compat.torch_private import is_torch, loaded, never_compile, without_compiler
from ..recording import BY_MODULE, BY_OPTIMIZER
from . import cuda_graphs, model_state

BY_WATCHED_MODULE = "a call of the watched module"
# The count passes to another optimizer once that has taken this many steps while the counted one
# took none. A GAN's critic takes about 5.
_STEPS_TO_TAKE_OVER = 32


class TorchHooks:
    """Calls `on_step`, with what a step is, whenever a step ends inside `installed`.

    A step is a step of an optimizer or an outermost call of a module. Without a target, the first
    optimizer to step is counted. With `counts_any_module`, calls of modules are counted until then.
    The hooks keep none of the user's objects alive, and add nothing to a compiled graph.
    """

    def __init__(
        self, on_step: Callable[[str], None], target: object = None, counts_any_module: bool = False
    ) -> None:
        self._on_step = on_step
        self._module = weakref.ref(target) if is_torch(type(target), "nn.Module") else None
        self._counts_modules = counts_any_module or self._module is not None
        self._optimizer_steps = _OptimizerSteps(None if self._module else target)
        self._threads_in_a_module: set[int] = set()
        self._module_patch = contextlib.ExitStack()
        # These are the models and optimizers that were seen, by their ids.
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parts: dict[str, int] = {}
        self.expects_an_optimizer = False  # One has been made, though it may not have stepped yet.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        with contextlib.ExitStack() as hooks:
            count = hooks.enter_context(cuda_graphs.counting_replays(self._on_step))
            self._count = without_compiler(count)
            self._is_compiling = loaded().compiler.is_compiling
            self._optimizer_has_stepped = without_compiler(self._count_an_optimizer_step)
            never_compile(self._optimizer_hook)
            hooks.enter_context(register_optimizer_step_post_hook(self._optimizer_hook))
            if self._counts_modules:
                hooks.enter_context(self._module_patch)
                torch = loaded()
                self._module_patch.enter_context(
                    _patched(torch.nn.Module, "__call__", self._counted)
                )
                hooks.enter_context(_patched(torch.optim.Optimizer, "__init__", self._noted))
            try:
                yield
            finally:
                self._counts_modules = False

    def parts(self) -> dict[str, int]:
        """Returns the bytes of the model's state, as they last were while the model was alive."""
        if modules := list(self._modules.values()):
            self._parts = model_state.parts(modules, list(self._optimizers.values()))
        return self._parts

    def _counted(self, call: Any) -> Any:
        """Wraps `Module.__call__`. A hook would leave the fast paths, and be saved with a model."""
        is_compiling, inside = self._is_compiling, self._threads_in_a_module
        begins_a_step = without_compiler(self._begins_a_step)
        step_is = BY_WATCHED_MODULE if self._module else BY_MODULE

        @functools.wraps(call)
        def counted_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if is_compiling() or threading.get_ident() in inside or not begins_a_step(module):
                return call(module, *arguments, **keywords)
            inside.add(threading.get_ident())
            try:
                output = call(module, *arguments, **keywords)
            finally:
                inside.discard(threading.get_ident())
            if self._counts_modules:
                self._count(step_is)
            return output

        return counted_call

    def _begins_a_step(self, module: Any) -> bool:
        if not self._counts_modules:  # Another patch lies over ours, so ours could not be removed.
            return False
        if self._module:
            target = self._module()
            if module is not target and not torch_private.is_compiled_wrapper(module, target):
                return False
        self._modules[id(module)] = module
        return True

    def _noted(self, init: Any) -> Any:
        @functools.wraps(init)
        def noted_init(optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
            self.expects_an_optimizer = True
            init(optimizer, *arguments, **keywords)

        return noted_init

    def _optimizer_hook(self, optimizer: Any, *_: object) -> None:
        __tracebackhide__ = True
        if not self._is_compiling():
            self._optimizer_has_stepped(optimizer, sys._getframe(1))

    def _count_an_optimizer_step(self, optimizer: Any, caller: FrameType) -> None:
        __tracebackhide__ = True
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
        if self._module:
            return
        if self._counts_modules:
            self._counts_modules = False
            self._module_patch.close()
        if not _is_nested(optimizer, caller) and self._optimizer_steps.begins_a_step(optimizer):
            self._count(BY_OPTIMIZER)


class _OptimizerSteps:
    """Tells which calls of an optimizer's `step` are training steps."""

    def __init__(self, target: object) -> None:
        # A framework's wrapper steps the real optimizer, which is the one with hooks.
        while is_torch(type(inner := getattr(target, "optimizer", None)), "optim.Optimizer"):
            target = inner
        self._is_fixed = target is not None
        self._counted: Callable[[], object] = (
            weakref.ref(target) if self._is_fixed else lambda: None
        )
        self._steps_of_others: collections.Counter[int] = collections.Counter()
        self._updated_groups: set[int] = set()  # in this step, each by its first parameter
        self._graph_nodes = -1

    def begins_a_step(self, optimizer: Any) -> bool:
        if not self._is_counted(optimizer):
            return False
        # DeepSpeed's ZeRO calls `step` for each group in turn, with no forward pass in between.
        groups = {id(group["params"][0]) for group in optimizer.param_groups if group["params"]}
        nodes = torch_private.graph_nodes_made()
        has_other_groups = bool(groups) and groups.isdisjoint(self._updated_groups)
        is_the_same_step = nodes == self._graph_nodes and has_other_groups
        if not is_the_same_step:
            self._updated_groups.clear()
        self._updated_groups |= groups
        self._graph_nodes = nodes
        return not is_the_same_step

    def _is_counted(self, optimizer: Any) -> bool:
        """The first to step is counted, until it is dropped or another one takes over."""
        counted = self._counted()
        if counted is not optimizer:
            if self._is_fixed:
                return False
            self._steps_of_others[id(optimizer)] += 1
            if counted is not None and self._steps_of_others[id(optimizer)] < _STEPS_TO_TAKE_OVER:
                return False
            self._counted = weakref.ref(optimizer)
        self._steps_of_others.clear()
        return True


def _is_nested(optimizer: object, hook_caller: FrameType) -> bool:
    """Returns True inside another step of the same optimizer, as when it calls `super().step()`.

    The stack is read, since a count of entries and exits goes wrong at the first exception.
    """
    frame, step = hook_caller.f_back, hook_caller.f_code
    while frame:  # This runs at each step, so it does without the generator `frames.stack`.
        if frame.f_code is step and frames.variables(frame).get("self") is optimizer:
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def _patched(owner: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wraps a method. If another patch has been laid over it by the end, both stay in place."""
    original = getattr(owner, name)
    wrapper = wrap(original)
    never_compile(wrapper)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
