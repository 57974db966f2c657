"""Finds the steps of a loop that we do not run, in `watch()` and in a watched command alike."""

import collections
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from ..compat import frames, torch_private
from ..compat.torch_private import is_torch, loaded, never_compile, without_compiler
from ..probes.model_state import ModelState
from ..recording import BY_MODULE, BY_OPTIMIZER, BY_TRANSFORM
from ..tracing.loops import Position, Positions
from . import cuda_graphs

BY_WATCHED_MODULE = "a call of the watched module"
# The count passes to another optimizer once that has taken this many steps while the counted one
# took none. A GAN's critic takes about 5.
_STEPS_TO_TAKE_OVER = 32
_MOST_LAYERS = 2000  # If a model's first layer stays out for this many calls, another is the first.


class PhaseEvents(Protocol):
    """Is told where the job takes its steps and calls its models, as a `PhaseTracker` is."""

    def step(self, frame: FrameType, optimizer: object = None) -> None: ...

    def call(self, frame: FrameType, position: Position, learns: bool) -> None: ...


class TorchHooks:
    """Calls `on_step`, with what a step is, whenever a step ends inside `installed`.

    A step is a step of an optimizer or an outermost call of a module. Without a target, the first
    optimizer to step is counted. With `counts_any_module`, calls of modules are counted until then.
    `phases` is told of both, whichever is counted. The hooks keep none of the user's objects alive,
    and add nothing to a compiled graph.
    """

    def __init__(
        self,
        on_step: Callable[[str], None],
        phases: PhaseEvents,
        target: object = None,
        counts_any_module: bool = False,
    ) -> None:
        self._on_step, self._phases = on_step, phases
        self._module = weakref.ref(target) if is_torch(type(target), "nn.Module") else None
        self._counts_modules = counts_any_module or self._module is not None
        self._optimizer_steps = _OptimizerSteps(None if self._module else target)
        self._module_calls, self._positions = _ModuleCalls(), Positions()
        self._is_installed = False
        self._threads_in_a_module: set[int] = set()
        self.model = ModelState(target)  # of the modules and optimizers that were seen
        self.expects_an_optimizer = False  # One has been made, though it may not have stepped yet.
        self.tells_of_steps = True  # If not, another source says where the job's steps are.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        with contextlib.ExitStack() as hooks:
            torch = loaded()
            count = hooks.enter_context(cuda_graphs.counting_replays(self._has_stepped))
            self._count = without_compiler(count)
            self._is_compiling, self._has_gradients = (
                torch.compiler.is_compiling,
                torch.is_grad_enabled,
            )
            self._optimizer_has_stepped = without_compiler(self._count_an_optimizer_step)
            never_compile(self._optimizer_hook)
            hooks.enter_context(register_optimizer_step_post_hook(self._optimizer_hook))
            hooks.enter_context(_patched(torch.nn.Module, "__call__", self._counted))
            hooks.enter_context(_patched(torch.optim.Optimizer, "__init__", self._noted))
            self._is_installed = True
            try:
                yield
            finally:  # Another patch may lie over ours, which then cannot be removed.
                self._is_installed = False

    def _counted(self, call: Any) -> Any:
        """Wraps `Module.__call__`. A hook would leave the fast paths, and be saved with a model."""
        is_compiling, inside, thread = (
            self._is_compiling,
            self._threads_in_a_module,
            threading.get_ident,
        )
        before_the_call = without_compiler(self._before_a_call)

        @functools.wraps(call)
        def counted_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if is_compiling() or thread() in inside:
                return call(module, *arguments, **keywords)
            is_outermost, step_is = before_the_call(module, sys._getframe(1))
            if not is_outermost:
                return call(module, *arguments, **keywords)
            inside.add(thread())
            try:
                output = call(module, *arguments, **keywords)
            finally:
                inside.discard(thread())
            if step_is and self._counts_modules:
                self._count(step_is)
            return output

        return counted_call

    def _before_a_call(self, module: Any, caller: FrameType) -> tuple[bool, str]:
        """Returns whether the calls within this one are its parts, and what step it is, if any."""
        __tracebackhide__ = True
        if not self._is_installed:
            return False, ""
        if self._module:
            target = self._module()
            if module is not target and not torch_private.is_compiled_wrapper(module, target):
                return False, ""
        learns = self._has_gradients() and vars(module).get("training", False)
        if learns and not self._counts_modules and caller.f_code.co_name == "forward":
            return True, ""  # It is one of many layers in a training step, so this must be quick.
        position = self._positions.of(caller)
        step_is = (
            BY_WATCHED_MODULE if self._module else self._module_calls.step_is(module, position)
        )
        if step_is and not position.is_in_a_loader:
            self._phases.call(caller, position, learns)
        self.model.note(module)
        return True, step_is

    def _noted(self, init: Any) -> Any:
        @functools.wraps(init)
        def noted_init(optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
            self.expects_an_optimizer = True
            self._optimizer_steps.note_a_new_one(optimizer)
            init(optimizer, *arguments, **keywords)
            self.model.note(optimizer)

        return noted_init

    def _optimizer_hook(self, optimizer: Any, *_: object) -> None:
        __tracebackhide__ = True
        if not self._is_compiling():
            self._optimizer_has_stepped(optimizer, sys._getframe(1))

    def _count_an_optimizer_step(self, optimizer: Any, caller: FrameType) -> None:
        __tracebackhide__ = True
        self.model.note(optimizer)
        self._counts_modules = self._module is not None
        if not _is_nested(optimizer, caller) and self._optimizer_steps.begins_a_step(optimizer):
            self._count(BY_OPTIMIZER)

    def _has_stepped(self, step_is: str) -> None:
        __tracebackhide__ = True
        if step_is != BY_OPTIMIZER or not self._module:
            self._on_step(step_is)
        if step_is == BY_OPTIMIZER and self.tells_of_steps:
            self._phases.step(sys._getframe(1), self._optimizer_steps.turn)


class _ModuleCalls:
    """Tells which outermost calls of modules are steps. A sample's transform or a layer is none."""

    def __init__(self) -> None:
        self._has_seen_a_model = False
        self._first_layer: tuple[Position, int] | None = None
        self._layers_since = 0

    def step_is(self, module: Any, position: Position) -> str:
        """Returns what kind of step a call is, or no text."""
        if position.is_in_a_loader:
            return "" if self._has_seen_a_model else BY_TRANSFORM
        self._has_seen_a_model = True
        if not position.is_under_forward:
            return BY_MODULE
        # A model whose `forward` is called directly counts each time that its first layer does.
        layer, first = (position, id(module)), self._first_layer
        self._layers_since += 1
        is_another_loop = first is None or first[0].place != position.place
        if layer != first and not is_another_loop and self._layers_since < _MOST_LAYERS:
            return ""
        self._first_layer, self._layers_since = layer, 0
        return BY_MODULE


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
        self._made_since_the_step: set[int] = set()  # the ids of optimizers
        self.turn = 0  # how often the count has passed to another one

    def note_a_new_one(self, optimizer: object) -> None:
        if len(self._made_since_the_step) < _STEPS_TO_TAKE_OVER:
            self._made_since_the_step.add(id(optimizer))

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
        """The first to step is counted, until it is dropped or another one takes over.

        One that was made after the counted one's last step, as in the next trial, does so at once.
        """
        counted = self._counted()
        if counted is not optimizer:
            if self._is_fixed:
                return False
            self._steps_of_others[id(optimizer)] += 1
            is_its_successor = counted is None or id(optimizer) in self._made_since_the_step
            if not is_its_successor and self._steps_of_others[id(optimizer)] < _STEPS_TO_TAKE_OVER:
                return False
            self._counted, self.turn = weakref.ref(optimizer), self.turn + 1
        self._steps_of_others.clear()
        self._made_since_the_step.clear()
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
