"""Finds tensors that `backward(create_graph=True)` has tied to their own gradients.

Such a gradient has a graph that leads back to its tensor. C++ holds that cycle, so no collection
frees it, and no variable need lead to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ...compat import frames, torch_private
from ...tracing import ownership, tracer
from ...tracing.ownership import Place
from .. import objects
from ..causes import Cause
from ..diagnosis import MIN_SHARE, Diagnosis, FurtherSteps
from ..heap_diff.libraries import tracked_objects
from ..heap_diff.snapshot import MAX_NODES
from ..tensors import Weigher

_STEPS = 4  # unless the leak comes in stairs


@dataclass(frozen=True, kw_only=True)
class GradientCycle(Cause):
    """A backward pass that leaves new tensors in cycles with their gradients."""

    kind = "graph"

    def description(self) -> str:
        return (
            "With create_graph=True, each tensor's `.grad` gets a graph that refers to the tensor, "
            f"so neither is freed: {self.per_step}"
        )

    def advice(self) -> str:
        return (
            "Use torch.autograd.grad(..., create_graph=True), which sets no `.grad`, or set the "
            "`.grad` of every such tensor to None, that of an input too."
        )


def may_exist(diagnosis: Diagnosis) -> bool:
    return bool(torch_private.loaded()) and _weigh(diagnosis) > MIN_SHARE * diagnosis.leak.grown


def find(diagnosis: Diagnosis) -> FurtherSteps:
    budget, leak, places = diagnosis.budget, diagnosis.leak, list[Place]()

    def after_line(place: Place | None, frame: FrameType, returned: object) -> None:
        in_torch = not ownership.is_user_file(frame.f_code.co_filename)
        if place and in_torch and frames.variables(frame).get("create_graph") is True:
            places.append(place)

    steps = budget.fitting(diagnosis.short_gap if leak.stairs else _STEPS, 4)
    before = _weigh(diagnosis)
    with tracer.lines(after_line, also=["backward"]):
        yield from budget.advance(steps)
    rate = (_weigh(diagnosis) - before) / steps
    if places and leak.may_include(rate):
        diagnosis.add(GradientCycle(place=places[0], rate=rate))


def _weigh(diagnosis: Diagnosis) -> float:
    """Returns the bytes of all such cycles in the process."""
    weigher = Weigher(diagnosis.leak.device, MAX_NODES)
    with objects.undisturbed():
        return sum(
            weigher.tensor(leaf) + weigher.tensor(leaf.grad) + weigher.graph(leaf.grad).bytes
            for leaf in _tied_tensors(diagnosis)
        )


def _tied_tensors(diagnosis: Diagnosis) -> Iterator[Any]:
    for part in tracked_objects(diagnosis.budget):
        kinds = {kind for kind in set(map(type, part)) if objects.is_tensor_type(kind)}
        for tensor in (value for value in part if type(value) in kinds):
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.grad_fn is not None:
                yield tensor
