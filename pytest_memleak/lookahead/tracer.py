"""Follow single steps, and read the operands at each site that they pass."""

import collections
import contextlib
import functools
import inspect
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..compat import frames, torch_private, trace_hook
from ..support import text
from ..support.errors import from_a_signal_handler
from ..support.unpatched import time
from .linear import Reading
from .syntax import Kind, Outline, Site, outline
from .values import Reader

# They hold no training loop. Anything else may, installed or not.
_PLUMBING = frozenset(
    {
        *("torch", "numpy", "sympy", "triton", "pandas", "scipy", "PIL", "tqdm", "rich", "psutil"),
        *("pytest_memleak", "_pytest", "pytest", "pluggy", "xdist", "execnet", "hypothesis"),
        *("coverage", "pytest_asyncio", "pyfakefs", "freezegun", "anyio", "typing_extensions"),
    }
)
_STANDARD = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts")})
_LAUNCHERS = ("_pytest.", "multiprocessing.")
_MOST_VISITS = 32  # of a site or a function in one step; what runs more often is an inner loop
_MOST_LINES = 5000  # of a frame that does not outlast the step
_MOST_EVENTS = 300_000  # in one step, a few seconds' worth


class Visit(NamedTuple):
    readings: tuple[Reading, ...]
    time: float
    touched: tuple[int, ...]


class Spot(NamedTuple):
    code: CodeType
    outline: Outline
    site: Site


class Step:
    """What was seen in one."""

    def __init__(self) -> None:
        self.visits: dict[Site, list[Visit]] = collections.defaultdict(list)
        self.rounds: collections.Counter[Site] = collections.Counter()  # of each `for`
        self.entered: set[Site] = set()  # the `for` loops that began


class Tracer:
    def __init__(self) -> None:
        self.spots: dict[Site, Spot] = {}
        self.outermost: object = None  # the loop whose end is the job's
        self.schedules: set[CodeType] = set()  # functions that only calculate a number
        self.notes: dict[str, None] = {}
        self._outlines: dict[CodeType, Outline | None] = {}
        self._reader, self._step = Reader(), Step()
        self._calls: collections.Counter[CodeType] = collections.Counter()
        self._idle: set[Site] = set()  # without a number among their operands
        self._events = 0
        self._start: Any = None
        self._previous: Any = None
        self.line: Any = self._line

    @contextlib.contextmanager
    def step(self) -> Iterator[Step]:
        """A tracer that is at work already, as coverage.py's, still gets every event."""
        self._step, self._events, self._previous = Step(), 0, sys.gettrace()
        self._calls.clear()
        self._idle.clear()
        known = set(linecache.cache)
        torch_private.never_compile(_Follower.__call__)
        self._start = trace_hook.prepared(self._enter)
        self.line = torch_private.without_compiler(self._line)
        self._follow_running_frames()
        trace_hook.set_trace(self._start)
        try:
            yield self._step
        finally:
            self._stop()
            for frame in _stack():
                if isinstance(frame.f_trace, _Follower):
                    frame.f_trace = frame.f_trace.theirs
            for name in linecache.cache.keys() - known:
                if os.path.isabs(name):
                    linecache.cache.pop(name, None)

    def _follow_running_frames(self) -> None:
        running = [frame for frame in _stack() if self._outline(frame)]
        self.outermost = next((loop for f in running for loop in self._loops_around(f)), None)
        for frame in running:
            frame.f_trace = _Follower(self, frame, frame.f_trace, under_way=True)

    def forget_returns(self) -> None:
        self._reader = Reader()

    def _stop(self) -> None:
        if self._start is not None and sys.gettrace() is self._start:
            trace_hook.restore_trace(self._previous)
        self._start = None

    def _loops_around(self, frame: FrameType) -> list[Any]:
        found = self._outlines[frame.f_code]
        return found.loops_around(frame.f_lineno or 0) if found else []

    def _outline(self, frame: FrameType) -> Outline | None:
        code = frame.f_code
        if code not in self._outlines:
            self._outlines[code] = None
            if _worth_following(code, frame.f_globals):
                try:
                    found = self._outlines[code] = outline(code, frame.f_globals)
                except Exception as error:
                    self._failed(error)
                    return None
                for _, sites in found.heads.values() if found else ():
                    self.spots.update({site: Spot(code, found, site) for site in sites})  # type: ignore[arg-type]
                if not found and not code.co_name.startswith("__"):  # as a dataclass's are
                    self._say(f"{code.co_name} in {code.co_filename} has no source to read")
        return self._outlines[code]

    def _say(self, why: str) -> None:
        if len(self.notes) < 2:
            self.notes[text.printable(f"Looking ahead may have missed something: {why}.")] = None

    def _enter(self, frame: FrameType, event: str, value: object) -> Any:
        theirs = frame.f_trace.theirs if isinstance(frame.f_trace, _Follower) else None
        start = self._start
        if self._previous:
            theirs = self._previous(frame, event, value)
            trace_hook.set_trace(start or self._previous)  # coverage.py puts itself back at a call
        self._events += 1
        if start is None or self._events > _MOST_EVENTS:
            self._give_up("a step was too long to follow to its end" * (start is not None))
            return theirs
        code = frame.f_code
        if self._outlines.get(code, True) is None:
            return theirs
        self._calls[code] += 1
        wanted = self._calls[code] <= _MOST_VISITS and self._outline(frame)
        if not wanted or torch_private.jit_is_tracing():
            return theirs
        return _Follower(self, frame, theirs, under_way=frame.f_lasti > 2 and _resumes(code))

    def _give_up(self, why: str) -> None:
        if why:
            self._say(why)
        if self._start is None and sys.gettrace() is not self._previous:  # ended by another thread
            trace_hook.restore_trace(self._previous)
        self._stop()

    def _failed(self, error: Exception) -> bool:
        """It must never surface in the user's step."""
        if from_a_signal_handler(error):
            raise error
        self._say(f"it raised {text.exception(error)}")
        return False

    def _line(self, follower: "_Follower", frame: FrameType, event: str, value: object) -> bool:
        """Whether to go on with this frame. A statement's sites are read once it has run."""
        self._events += 1
        follower.lines += not follower.under_way
        found = self._outlines[frame.f_code]
        if self._start is None or not found or follower.lines > _MOST_LINES:
            return False
        line, before = frame.f_lineno, follower.line
        try:
            lines, sites = found.heads.get(before, (range(0), ()))
            if sites and (event == "return" or (event == "line" and line not in lines)):
                self._visit(frame, sites, follower.came_from)
            if event == "line":
                follower.came_from = follower.came_from if line in lines else before
                follower.line = line
            elif event == "return":
                self._reader.note_return(frame, value)
                if found.arithmetic and type(value) is float:
                    self.schedules.add(frame.f_code)
        except Exception as error:
            return self._failed(error)
        return True

    def _visit(self, frame: FrameType, sites: Any, came_from: int) -> None:
        reader, step = self._reader, self._step
        for site in sites:
            if site.kind is Kind.LOOP:
                if site.line < came_from <= site.ends.end_lineno:
                    step.rounds[site] += 1
                else:
                    step.entered.add(site)
            if site in self._idle or len(step.visits[site]) >= _MOST_VISITS:
                continue
            with reader.reading(frame):
                if site.kind is Kind.LOOP:
                    readings = [None if step.visits[site] else reader.length(site.test)]
                else:
                    readings = [reader.read(leaf, leaf in site.members) for leaf in site.leaves]
            step.visits[site].append(Visit((*readings,), time.monotonic(), (*reader.touched,)))
            if not any(type(reading) in (int, float) for reading in readings):
                self._idle.add(site)


class _Follower:
    """The trace function of one frame."""

    __slots__ = ("_tracer", "came_from", "line", "lines", "theirs", "under_way")

    def __init__(self, tracer: Tracer, frame: FrameType, theirs: Any, under_way: bool) -> None:
        self._tracer, self.theirs, self.under_way = tracer, theirs, under_way
        self.line = self.came_from = (frame.f_lineno or 0) * under_way
        self.lines = 0

    def __call__(self, frame: FrameType, event: str, value: object) -> Any:
        if self.theirs:
            self.theirs = self.theirs(frame, event, value) or self.theirs
        if not self._tracer.line(self, frame, event, value):
            frame.f_trace = self.theirs
            return self.theirs
        return self


def _stack() -> list[FrameType]:
    """The outermost first, from the test or the process's own function on."""

    def is_inside(frame: FrameType) -> bool:
        return not str(frame.f_globals.get("__name__")).startswith(_LAUNCHERS)

    return [*itertools.takewhile(is_inside, frames.stack(sys._getframe(1).f_back))][::-1]


def _resumes(code: CodeType) -> bool:
    return bool(
        code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    )


def _worth_following(code: CodeType, module: dict[str, Any]) -> bool:
    inline = code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
    package = str(module.get("__name__")).partition(".")[0]
    inline |= package.startswith("namedtuple_")
    return not (inline or package in _PLUMBING or _is_plumbing(code.co_filename))


@functools.cache
def _is_plumbing(file: str) -> bool:
    generated = file.startswith(("<frozen", "<eval_with_key", "<attrs")) or "torchinductor_" in file
    return generated or (file.startswith(_STANDARD) and "-packages" not in file)
