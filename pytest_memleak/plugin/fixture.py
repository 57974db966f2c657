"""The `memleak` fixture."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..compat import torch_private
from ..distributed.devices import choose_device
from ..measurement.inputs import A_CALL, Workload
from ..result import Result
from ..steps import loops
from ..support.errors import MemleakError
from .measured_test import MeasuredTest

if TYPE_CHECKING:
    import torch
    from torch import nn


class Memleak:
    """Measures one step, once per test. Each call returns a `Result` or fails the test."""

    def __init__(self, test: MeasuredTest) -> None:
        self._test = test
        link, has_ranks = test.context.link, test.settings.ranks
        self.rank = link.rank if has_ranks else 0
        self.world_size = link.world_size if has_ranks else 1

    @property
    def result(self) -> Result | None:
        """The result, once the measurement has ended."""
        return self._test.result

    @functools.cached_property
    def device(self) -> torch.device:
        """This rank's device."""
        link = self._test.context.link
        return choose_device(self._test.settings, self.rank, link.local_rank, link.local_size)

    def __call__(self, step: Callable[[], object]) -> Result:
        """One step is a call of `step()`."""
        __tracebackhide__ = True
        return self._test.call(Workload(A_CALL, {"step": step}, step=loops.as_step(step)))

    def forward(self, model: nn.Module, batch: Any = None, *, data: Any = None) -> Result:
        """One step is a forward pass in eval mode without grad. The mode is restored."""
        __tracebackhide__ = True
        torch_private.require("memleak.forward")
        from ..steps import workloads

        with workloads.forward(model, batch, data, self._device_for(model)) as workload:
            return self._test.call(workload)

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
        torch_private.require("memleak.train")
        from ..steps import workloads

        device, distribute = self._device_for(model), self._test.settings.ranks is not None
        with workloads.train(
            model, batch, data, device, loss_fn, optimizer, distribute
        ) as workload:
            return self._test.call(workload)

    def steps(self) -> loops.StepNumbers:
        """One step is a pass of your own loop: `for i in memleak.steps()`, or `async for`."""
        return self._test.loop(Workload("a pass of the loop over memleak.steps()"))

    def watch(
        self, target: torch.optim.Optimizer | nn.Module | None = None, *, stop: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Observe a loop that you don't own, until the block ends.

        One step is a step of the first optimizer that takes one, a step or call of `target`, or
        a call of `tick`. With `stop=True` the block ends as soon as the verdict is in.
        """
        return self._test.watch(target, stop)

    def tick(self) -> None:
        """Count one step by hand, as from a callback. Other counting in `watch` then ceases."""
        __tracebackhide__ = True
        self._test.tick()

    def run(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        stop: bool = False,
        step: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        keep_writes: bool = False,
    ) -> Result:
        """Watch an unmodified command, as `pytest-memleak run` does."""
        __tracebackhide__ = True
        if isinstance(command, str | bytes | os.PathLike) or not command:
            raise MemleakError('the command must be a list of words, such as ["bash", "train.sh"]')
        words = [os.fsdecode(word) for word in command]
        return self._test.run_command(words, stop, step, cwd, env, keep_writes)

    def _device_for(self, model: nn.Module) -> torch.device:
        """A model on an accelerator that we would never choose, such as MPS, stays there."""
        is_a_module = torch_private.is_torch(type(model), "nn.Module")
        if is_a_module and self._test.settings.device == "auto":
            for parameter in model.parameters():
                if parameter.device.type not in ("cpu", "cuda", "meta"):
                    return parameter.device
        return self.device
