"""Make SIGTERM end a run as Ctrl-C does, so that the finished tests are still reported."""

import atexit
import signal
import sys
import threading

from ..support.unpatched import os


class Termination:
    def __init__(self) -> None:
        self._interrupts = True
        self._received = False
        self._pid = os.getpid()

    def catch(self) -> None:
        """Another handler is left alone."""
        main = threading.current_thread() is threading.main_thread()
        if main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)
            if hasattr(os, "register_at_fork"):  # a test's children must end as they always did
                os.register_at_fork(after_in_child=self._restore)

    def defer(self) -> None:
        """From now on reports are being written."""
        self._interrupts = False

    def release(self) -> None:
        """Whoever sent the signal still sees the process die of it."""
        self._restore()
        if self._received:
            atexit.register(_die)

    def _restore(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, *_: object) -> None:
        self._restore()  # a second one kills
        if os.getpid() != self._pid:  # a child, in the moment after its fork
            signal.raise_signal(signal.SIGTERM)
        self._received = True
        if self._interrupts:
            raise KeyboardInterrupt("SIGTERM")


def _die() -> None:
    sys.stdout.flush()
    signal.raise_signal(signal.SIGTERM)
