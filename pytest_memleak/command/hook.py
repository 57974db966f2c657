"""Arm a Python process of a watched job. pytest_memleak.pth calls this at its start."""

import contextlib
import functools
import sys
import threading
from typing import Any

from ..compat.torch_private import loaded
from ..support.debug import suppressed
from ..support.errors import from_a_signal_handler
from ..support.unpatched import io, os, read_bytes
from . import faults, instrument
from .faults import FOLDER_VARIABLE
from .marks import StepMarks

_MOST_NAMES_BYTES = 10_000  # a job may start processes without end
_EXIT_SECONDS = 1.0  # to wait for a sample that another thread is taking


@functools.cache  # a .pth file can be read twice
def arm() -> None:
    folder = os.environ[FOLDER_VARIABLE]
    if not os.path.isdir(folder):
        return  # the watcher has gone, and this process has outlived it
    with faults.kept_from_the_job(folder):
        script = instrument.script_name(sys.orig_argv)
        with io.open(f"{folder}/started", "a", encoding="utf-8", errors="replace") as names:
            if names.tell() < _MOST_NAMES_BYTES:
                names.write(script + "\n")
        target = os.fsdecode(read_bytes(f"{folder}/step"))
        counter = Counter(folder, script, counts_ahead=bool(target))
        marks = StepMarks(instrument.Target.parse(target).step_is, counter.tick) if target else None
        if marks:
            instrument.count(instrument.Target.parse(target), folder)
        instrument.after_import("torch", functools.partial(_hook_torch, counter, marks))


def _hook_torch(counter: "Counter", marks: StepMarks | None, _: object) -> None:
    with faults.kept_from_the_job(counter.folder):
        from . import torch_steps

        torch_steps.hook(counter.tick, marks, counter.hooks)


class Counter:
    """Makes this process a rank at its first step."""

    def __init__(self, folder: str, script: str, counts_ahead: bool) -> None:
        """With `counts_ahead`, a step is counted as it begins, and not once it is over."""
        self.folder, self._script, self._counts_ahead = folder, script, counts_ahead
        self.hooks = contextlib.ExitStack()  # never closed
        self._tracker: Any = None
        self._broken = self._began_early = False
        self._lock = threading.Lock()
        self._unseen = 0  # steps, as other threads may finish some while the lock is held
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        self._notice_abrupt_exits()

    def tick(self, step_is: str, tentative: bool = False) -> None:
        """`tentative` steps only stand in until those of an optimizer come, which it expects."""
        self._unseen += 1
        if self._broken or not self._lock.acquire(blocking=False):
            return
        try:
            if not (self._tracker and self._tracker.step_is == step_is):
                self._begin(step_is)
                self._unseen, self._began_early = 1, self._counts_ahead
            elif self._began_early:  # what the first step has built is no growth
                self._begin(step_is)
                self._unseen, self._began_early = self._unseen + 1, False
            while self._unseen > 0 and not self._broken:
                self._unseen -= 1
                self._tracker.tick(tentative)
        except Exception as error:
            if from_a_signal_handler(error):
                raise
            self._broken = True
            faults.post(self.folder, error)
            self._let_go()
        finally:
            self._lock.release()

    def _notice_abrupt_exits(self) -> None:
        """`os._exit` runs no exit handler, and so would look like a kill."""

        def exit_at_once(status: int) -> None:
            try:
                if self._tracker and self._lock.acquire(timeout=_EXIT_SECONDS):
                    self._tracker.exit()
            finally:
                os._exit(status)

        # Under this name it can still be pickled.
        exit_at_once.__module__, exit_at_once.__qualname__ = "os", "_exit"
        vars(sys.modules["os"])["_exit"] = exit_at_once

    def _begin(self, step_is: str) -> None:
        torch = loaded()
        # A loader's worker may call modules too, but it belongs to the rank that started it.
        self._broken = bool(torch and torch.utils.data.get_worker_info())
        if not self._broken:
            from .tracker import Tracker

            if self._tracker:
                self._tracker.discard()
            self._tracker = Tracker(self.folder, self._script, step_is)

    def _forked(self) -> None:
        self._lock = threading.Lock()
        self._let_go()

    def _let_go(self) -> None:
        tracker, self._tracker = self._tracker, None
        with suppressed(Exception):
            tracker.disown()
