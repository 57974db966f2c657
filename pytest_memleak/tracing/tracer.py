"""The one line tracer, and `lines`, the simplest way to subscribe to it.

Python allows a thread only one trace function. The tracer takes that place for as long as it has a
subscriber, and shares the events out. A debugger or a coverage tool that was there before still
gets every event, and has its place back when the last subscriber has left.
"""

import contextlib
import dis
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, Protocol

from ..compat import frames, torch_private, trace_hook
from ..compat.trace_hook import TraceFunction
from ..support import debug
from ..support.activity import Activity
from ..support.errors import from_a_signal_handler
from .ownership import Place, is_user_file, user_frames, user_place

# It is called once a line has run. Its arguments are that line, the frame that is now running,
# and the value that the frame returns, if it is returning.
Observer = Callable[[Place | None, FrameType, object], None]

_tracers: set["_Tracer"] = set()  # those that have a subscriber, on any thread
# While every line is traced, no sample may be taken, since a line would be charged with it.
_tracing_all = Activity()
working, at_work = _tracing_all.block, _tracing_all.is_under_way


class Follower(Protocol):
    """Receives the events of one frame. It must not keep the frame, and with it the variables."""

    def on_event(self, frame: FrameType, event: str, value: object) -> bool:
        """Takes an event as `sys.settrace` gives it. Returns False if it wants no more."""


class Subscriber(Protocol):
    """Chooses the frames that it wants to follow."""

    def follow(self, frame: FrameType, is_running: bool) -> Follower | None:
        """Returns a follower for a frame, or None.

        The frame is being called or resumed, unless it was running before the subscription.
        """

    def failed(self, error: Exception) -> None:
        """Takes an error that `follow` or a follower has raised, which the job must not see."""


def subscribe(
    subscriber: Subscriber, running: Iterable[FrameType] = (), by_instruction: bool = False
) -> "Subscription":
    """Offers a subscriber the `running` frames, and then every frame that this thread calls.

    Only one that goes `by_instruction` gets the events that a frame's `f_trace_opcodes` turns on.
    """
    tracer = next(filter(_Tracer.is_installed, list(_tracers)), None) or _Tracer()
    return tracer.add(Subscription(tracer, subscriber, by_instruction), running)


@contextlib.contextmanager
def lines(observe: Observer, also: Collection[str] = (), overrides: bool = False) -> Iterator[None]:
    """Calls `observe` after each line of the user's that this thread runs in the block.

    What a library does is charged to the user's line that called it. Its functions named in `also`
    are observed as they begin and end. The user's tensor subclasses and modes do not see the
    observer, unless it wants `overrides`. If the observer raises an error, it is not called again,
    and the error is raised at the end of the block.
    """
    subscriber = _LineSubscriber(observe, also, overrides)
    subscription = subscribe(subscriber, user_frames(sys._getframe()))
    try:
        with working():
            yield
    finally:
        subscriber.observe = None  # If another thread ends the block, frames still refer to it.
        subscription.close()
    if subscriber.error:
        raise subscriber.error


def is_entering(frame: FrameType) -> bool:
    """Tells an observer that none of the function's own lines has run yet."""
    return frame.f_lineno == frame.f_code.co_firstlineno


def is_leaving(frame: FrameType) -> bool:
    """Tells an observer that the function is returning."""
    return dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]].startswith("RETURN_")


class _LineSubscriber:
    """The subscriber behind a `lines` block, and the follower of all its frames."""

    def __init__(self, observe: Observer, also: Collection[str], overrides: bool) -> None:
        self.observe: Observer | None = observe
        self.error: Exception | None = None
        self._also = also
        self._context = contextlib.nullcontext if overrides else torch_private.without_overrides
        self._running_line: Place | None = None

    def follow(self, frame: FrameType, is_running: bool) -> Follower | None:
        code = frame.f_code
        if self.observe and (is_user_file(code.co_filename) or code.co_name in self._also):
            return self
        return None

    def on_event(self, frame: FrameType, event: str, value: object) -> bool:
        if not (observe := self.observe):
            return False
        if event == "line" and not is_user_file(frame.f_code.co_filename):
            return True
        returns = event == "return"
        if not torch_private.jit_is_tracing():  # A look at a tensor would enter the user's graph.
            with self._context():
                observe(self._running_line, frame, value if returns else None)
        self._running_line = user_place(frame.f_back if returns else frame)
        return True

    def failed(self, error: Exception) -> None:
        self.observe, self.error = None, error


class Subscription:
    """Sends events to one subscriber until it is closed."""

    def __init__(self, tracer: "_Tracer", subscriber: Subscriber, by_instruction: bool) -> None:
        self.tracer, self.subscriber, self.by_instruction = tracer, subscriber, by_instruction
        self.is_open = True

    def close(self) -> None:
        """Ends the subscription. Any thread may call this, and so may the subscriber itself."""
        if self.is_open:
            self.is_open = False
            self.tracer.remove(self)

    def follow(self, frame: FrameType, is_running: bool) -> None:
        """Offers the subscriber a frame, and links its follower to the frame if it wants one."""
        try:
            follower = self.subscriber.follow(frame, is_running)
        except Exception as error:
            self._report(error)
            return
        if follower is not None:
            link = _Link(self, follower, frame.f_trace)
            if is_running or self.notify(follower, frame, "call", None):
                frame.f_trace, frame.f_trace_lines = link, True

    def notify(self, follower: Follower, frame: FrameType, event: str, value: object) -> bool:
        """Gives a follower an event. Returns True if it is to get the frame's next one too."""
        if event == "opcode" and not self.by_instruction:
            return self.is_open
        try:
            return self.is_open and follower.on_event(frame, event, value) and self.is_open
        except Exception as error:
            self._report(error)
            return False

    def _report(self, error: Exception) -> None:
        if from_a_signal_handler(error):
            raise error
        debug.log_suppressed(error)
        # Each of these leads to the user's frames, and would keep their variables alive.
        error.__cause__ = error.__context__ = error.__traceback__ = None
        self.subscriber.failed(error)


class _Link:
    """A frame's `f_trace`. It stands for one follower, and for the `f_trace` that was there before.

    Links form a chain and not a list, because diagnosis would take a new list for the user's.
    """

    __slots__ = ("follower", "previous", "subscription")

    def __init__(
        self, subscription: Subscription, follower: Follower, previous: TraceFunction | None
    ) -> None:
        self.subscription, self.follower, self.previous = subscription, follower, previous

    def __call__(self, frame: FrameType, event: str, value: object) -> Any:
        return self.subscription.tracer.on_frame_event(self, frame, event, value)


class _Tracer:
    """The trace function of one thread.

    The first subscription makes and installs it, and the last one to close removes it. Python
    sends it each call, and it offers the new frame to every subscriber. The frame's other events
    go to the `_Link`s of those who follow it, which leave the frame when it returns or yields.

    Only a thread itself can change its trace function. So if another thread closes the last
    subscription, the tracer removes itself at its own thread's next call.
    """

    def __init__(self) -> None:
        self._subscriptions: tuple[Subscription, ...] = ()
        self._previous: TraceFunction | None = sys.gettrace()
        self._hook = trace_hook.prepared(self._on_call)
        self.on_frame_event = torch_private.without_compiler(self._on_frame_event)
        torch_private.never_compile(_Link.__call__)

    def is_installed(self) -> bool:
        """Returns False on another thread, and once a debugger has taken the tracer's place."""
        return sys.gettrace() is self._hook

    def add(self, subscription: Subscription, running: Iterable[FrameType]) -> Subscription:
        for frame in running:
            subscription.follow(frame, is_running=True)
        self._subscriptions += (subscription,)
        _tracers.add(self)
        trace_hook.set_trace(self._hook)
        return subscription

    def remove(self, subscription: Subscription) -> None:
        self._subscriptions = tuple(s for s in self._subscriptions if s is not subscription)
        if not self._subscriptions:
            _tracers.discard(self)
        self._clean_up()

    def _clean_up(self) -> None:
        """Takes from this thread all that closed subscriptions have left on it."""
        if not self._subscriptions:
            if self.is_installed():
                trace_hook.set_trace(self._previous)
            trace_hook.resume_line_events()
        for frame in frames.stack(sys._getframe()):
            if isinstance(frame.f_trace, _Link):
                frame.f_trace = _without_closed_links(frame.f_trace)

    def _on_call(self, frame: FrameType, event: str, value: object) -> Any:
        if not self._subscriptions:
            self._clean_up()
        if self._previous is not None:
            self._pass_on(self._previous, frame, event, value)
        for subscription in self._subscriptions:
            subscription.follow(frame, is_running=False)
        return frame.f_trace

    def _on_frame_event(self, link: _Link, frame: FrameType, event: str, value: object) -> Any:
        has_not_asked = event == "opcode" and not isinstance(link.previous, _Link)
        if link.previous is not None and not has_not_asked:
            frame.f_trace = link.previous
            self._pass_on(link.previous, frame, event, value)
            link.previous = frame.f_trace
        wants_more = link.subscription.notify(link.follower, frame, event, value)
        # A generator's frame outlives a yield. It is offered again when it is resumed.
        frame.f_trace = link if wants_more and event != "return" else link.previous
        return frame.f_trace

    def _pass_on(self, function: TraceFunction, frame: FrameType, event: str, value: Any) -> None:
        """Gives an event to another trace function, as Python would."""
        was_installed = self.is_installed()
        if (following := function(frame, event, value)) is not None:
            frame.f_trace = following
        # coverage.py installs itself again at each call, and pdb removes itself at `continue`.
        if was_installed and self._subscriptions and not self.is_installed():
            self._previous = sys.gettrace()
            trace_hook.set_trace(self._hook)


def _without_closed_links(function: TraceFunction | None) -> TraceFunction | None:
    if not isinstance(function, _Link):
        return function
    function.previous = _without_closed_links(function.previous)
    return function if function.subscription.is_open else function.previous
