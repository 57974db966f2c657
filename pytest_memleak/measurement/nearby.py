"""Finds the models and optimizers of a step that we were given only as a function or a loop."""

import itertools
from collections.abc import Iterable
from types import FrameType

from ..compat import frames
from ..compat.torch_private import is_torch, loaded
from ..diagnose import objects
from ..probes.model_state import ModelState

_DEPTH = 3  # as from a partial to its method, on to that one's object, and to an attribute
_MOST_OBJECTS = 500  # at each depth


def note_models(state: ModelState, roots: Iterable[object], running: Iterable[FrameType]) -> None:
    """Looks among the roots and the frames' variables, and a little way into them."""
    if not loaded():
        return
    level = [*roots, *(value for frame in running for value in frames.variables(frame).values())]
    with objects.undisturbed():
        for _ in range(_DEPTH + 1):
            for value in level:
                state.note(value)
            parts = (
                part for value in filter(_may_lead_on, level) for _, part in objects.members(value)
            )
            level = list(itertools.islice(parts, _MOST_OBJECTS))


def _may_lead_on(value: object) -> bool:
    kind = type(value)
    is_torchs = is_torch(kind, "nn.Module") or is_torch(kind, "optim.Optimizer")
    return not (is_torchs or objects.is_tensor_type(kind) or objects.is_boundary(value))
