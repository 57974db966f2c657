"""Notes where a job uses a made-up value, and ends a loop that waits for one to change."""

import ast
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from ..compat import frames
from ..compat.kernels_private import TENSOR_PRINTER
from ..support.unpatched import time
from ..tracing import ownership, source
from . import events

# A loop that can end only through a made-up value is given this long without an optimizer's step.
_MOST_PASSES, _MOST_SECONDS, _FEWEST_PASSES = 10_000, 60.0, 100
_Condition = ast.If | ast.While | ast.IfExp | ast.Assert


class _Role(NamedTuple):
    """What a line's value decides."""

    is_a_condition: bool = False
    ends_loop: int | None = None  # the line of a `while` loop


class _Callers(NamedTuple):
    """Who has read a value. On autograd's own thread there may be nobody."""

    direct: FrameType | None  # the innermost frame outside torch
    shown: FrameType | None  # the innermost one of the user's, or else that one
    is_printing: bool  # torch branches on a tensor's values only to format them.


@dataclass
class _Wait:
    frame: int  # its id
    began: float
    passes: int = 0


class Reads:
    """Posts each line's use once."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._posted: set[events.MadeUp] = set()
        self._waits: dict[tuple[str, int], _Wait] = {}

    def note_progress(self, *_: object) -> None:
        self._waits.clear()

    def note_a_shape(self) -> None:
        callers = _callers()
        self._post("read" if callers.is_printing else "shape", callers.shown)

    def note_a_read(self, decides: bool) -> None:
        """`decides` says that the value is known to steer the job, as a single boolean does."""
        direct, shown, is_printing = _callers()
        if shown and _role(shown.f_code.co_filename, shown.f_lineno).is_a_condition:
            self._post("branch", shown)
        elif decides and not is_printing:
            self._post("branch" if direct is shown else "library branch", shown)
        else:
            self._post("read", shown)
        for frame in ownership.user_frames(direct) if direct else ():
            if loop := _role(frame.f_code.co_filename, frame.f_lineno).ends_loop:
                self._count_a_pass(frame, loop)

    def _post(self, use: str, frame: FrameType | None) -> None:
        place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        if (event := events.MadeUp(use, *place)) not in self._posted:
            self._posted.add(event)
            events.post(self._folder, event)

    def _count_a_pass(self, frame: FrameType, line: int) -> None:
        place, now = (frame.f_code.co_filename, line), time.monotonic()
        wait = self._waits.get(place)
        if wait is None or wait.frame != id(frame):
            wait = self._waits[place] = _Wait(id(frame), now)
        wait.passes += 1
        is_late = wait.passes > _FEWEST_PASSES and now > wait.began + _MOST_SECONDS
        if wait.passes > _MOST_PASSES or is_late:
            message = (
                f"The loop at {place[0]}:{line} has tested a made-up value {wait.passes - 1:,} "
                "times without ending. On a simulated GPU that value never changes, so give the "
                "loop a greatest number of passes."
            )
            events.post(self._folder, events.Failure(message))
            raise RuntimeError(message)


def _callers() -> _Callers:
    is_printing = False
    for frame in frames.stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        is_printing |= module == TENSOR_PRINTER
        if module.partition(".")[0] != "torch" and not ownership.is_ours(module):
            return _Callers(frame, next(ownership.user_frames(frame), frame), is_printing)
    return _Callers(None, None, is_printing)


@functools.cache
def _role(file: str, line: int) -> _Role:
    with source.not_cached(file):
        around = [node for node in source.nodes(file) if _holds(node, line)]
    tests = [node.test for node in around if isinstance(node, _Condition)]
    assignments = (n for n in around if isinstance(n, ast.Assign | ast.AugAssign | ast.AnnAssign))
    assigned = {name for node in assignments for name in _names(node, ast.Store)}
    for loop in reversed([node for node in around if isinstance(node, ast.While)]):
        if any(_holds(test, line) or assigned & _names(test, ast.Load) for test in _exits(loop)):
            return _Role(True, loop.lineno)
    return _Role(any(_holds(test, line) for test in tests))


def _holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    found = (one for one in ast.walk(node) if isinstance(one, ast.Name | ast.Attribute))
    return {ast.unparse(one) for one in found if isinstance(one.ctx, use)}


def _exits(loop: ast.While) -> Iterator[ast.expr]:
    """Yields the conditions on which a loop ends."""
    yield loop.test
    for branch in (node for node in ast.walk(loop) if isinstance(node, ast.If)):
        if any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(branch)):
            yield branch.test
