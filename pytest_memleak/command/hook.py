"""Arm a Python process of a watched job. pytest_memleak.pth calls this at its start."""

import contextlib
import functools
import sys
import threading
from typing import Any

from ..errors import from_a_signal_handler
from ..torch_private import loaded
from ..unpatched import io, os, read_bytes
from . import faults, instrument
from .faults import FOLDER_VARIABLE

_MOST_NAMES_BYTES = 10_000  # a job may start processes without end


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
        counter = Counter(folder, script)
        target = os.fsdecode(read_bytes(f"{folder}/step"))
        if target:
            instrument.count(instrument.Target.parse(target), counter.tick, folder)
        instrument.after_import("torch", functools.partial(_hook_torch, counter, not target))


def _hook_torch(counter: "Counter", counts: bool, _: object) -> None:
    with faults.kept_from_the_job(counter.folder):
        from . import torch_steps

        torch_steps.hook(counter.tick if counts else None, counter.hooks)


class Counter:
    """Makes this process a rank at its first step."""

    def __init__(self, folder: str, script: str) -> None:
        self.folder, self._script = folder, script
        self.hooks = contextlib.ExitStack()  # never closed
        self._tracker: Any = None
        self._broken = False
        self._lock = threading.Lock()
        self._unseen = 0  # steps, as other threads may finish some while the lock is held
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def tick(self, step_is: str, tentative: bool = False) -> None:
        """`tentative` steps only stand in until those of an optimizer come, which it expects."""
        self._unseen += 1
        if self._broken or not self._lock.acquire(blocking=False):
            return
        try:
            if not (self._tracker and self._tracker.step_is == step_is):
                self._begin(step_is)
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

    def _begin(self, step_is: str) -> None:
        torch = loaded()
        # A loader's worker may call modules too, but it belongs to the rank that started it.
        self._broken = bool(torch and torch.utils.data.get_worker_info())
        if not self._broken:
            from .tracker import Tracker

            if self._tracker:
                self._tracker.discard()
            self._tracker, self._unseen = Tracker(self.folder, self._script, step_is), 1

    def _forked(self) -> None:
        self._lock = threading.Lock()
        self._let_go()

    def _let_go(self) -> None:
        tracker, self._tracker = self._tracker, None
        with contextlib.suppress(Exception):
            tracker.disown()
