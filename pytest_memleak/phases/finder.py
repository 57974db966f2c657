"""Says which phase a call of a module belongs to.

A phase beside the training is known by the outermost loop that the call is in and the optimizer's
step is not. Calls that come with every step, such as a teacher's, are a part of the training.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..tracing.loops import Loop, Position
from ..tracing.ownership import Place

# A few calls that come again within a few steps are no phase, as those of a GAN's other half.
_FEW_STEPS, _FEW_CALLS = 8, 8
_MOST_KNOWN = 1024


class Key(NamedTuple):
    """Identifies a phase beside the training."""

    loop: Loop | Place | None  # or the line, for a call that has no loop of its own
    within_the_step_loop: bool


class Call(NamedTuple):
    """Where and how a module is called."""

    position: Position
    learns: bool  # Gradients are on, and the module is in training mode.


class PhaseFinder:
    """Learns which calls are a part of a training step, from how they alternate with steps."""

    def __init__(self) -> None:
        self._step_loops: tuple[Loop, ...] | None = None
        self._steps = 0
        self._of_training: set[Call] = set()
        self._since_the_step: dict[Call, int] = {}  # how often each other call was made
        self._last_made: dict[Call, int] = {}  # before which step

    def phase_of(self, call: Call) -> Key | None:
        """Counts a call, and returns its phase, or None if it is a part of the training."""
        if call in self._of_training:
            return None
        if len(self._since_the_step) < _MOST_KNOWN:
            self._since_the_step[call] = self._since_the_step.get(call, 0) + 1
        return self.key(call.position)

    def key(self, position: Position) -> Key:
        if self._step_loops is None:
            users = (loop for loop in position.loops if loop.is_the_users)
            return Key(next(users, None) or next(reversed(position.loops), position.place), False)
        own = next((loop for loop in position.loops if loop not in self._step_loops), None)
        if own or not self._is_within_the_step_loop(position):
            return Key(own or position.place, False)
        return Key(next(reversed(position.loops), None), True)

    def step(self, position: Position) -> list[Call]:
        """Notes a step, and returns the calls before it that have turned out to be training."""
        self._step_loops = position.loops
        self._steps += 1
        if not self._since_the_step:
            return []
        if len(self._of_training) + len(self._last_made) > _MOST_KNOWN:
            self._of_training.clear()
            self._last_made.clear()
        found = list(self._calls_of_training())
        self._of_training.update(found)
        self._last_made.update(dict.fromkeys(self._since_the_step, self._steps))
        self._since_the_step.clear()
        return found

    def _calls_of_training(self) -> Iterator[Call]:
        for call, count in self._since_the_step.items():
            wait = self._steps - self._last_made.get(call, -_FEW_STEPS)
            is_frequent = wait == 1 or (wait <= _FEW_STEPS and count <= _FEW_CALLS)
            is_first = call.learns and self._is_within_the_step_loop(call.position)
            if is_frequent or is_first:
                yield call

    def _is_within_the_step_loop(self, position: Position) -> bool:
        loops = self._step_loops or ()
        return position.loops[: len(loops)] == loops
