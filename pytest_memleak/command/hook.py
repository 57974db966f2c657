"""Arms a Python process of a watched job. pytest_memleak.pth calls `arm` as the process starts.

Every Python of the job runs this, so it imports little until the process takes its first step.
"""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from ..compat.import_hook import after_import
from ..compat.torch_private import loaded
from ..steps import instrument
from ..steps.marks import StepMarks
from ..support.debug import log_suppressed, suppressed
from ..support.errors import from_a_signal_handler
from ..support.unpatched import io, os, read_bytes
from . import faults, quiet_stop
from .driver import Driver
from .faults import FOLDER_VARIABLE
from .names import script_name

if TYPE_CHECKING:
    from ..distributed.link import Link
    from ..phases.tracker import PhaseTracker
    from ..probes.model_state import ModelState
    from ..tracing.loops import Position
    from .rank import WatchedRank

_MOST_NAMES_BYTES = 10_000  # A job may start processes without end.
# At exit we wait this long for a tick on another thread. `os._exit` is meant to be at once, and a
# signal handler may call it in the middle of a tick.
_EXIT_SECONDS, _ABRUPT_EXIT_SECONDS = 60.0, 1.0


@functools.cache  # A .pth file can be read twice.
def arm() -> None:
    folder = os.environ[FOLDER_VARIABLE]
    if not os.path.isdir(folder):
        return  # The watcher has gone, and this process has outlived it.
    with faults.kept_from_the_job(folder):
        script = script_name(sys.orig_argv)
        with io.open(f"{folder}/started", "a", encoding="utf-8", errors="replace") as names:
            if names.tell() < _MOST_NAMES_BYTES:
                names.write(script + "\n")
        step = os.fsdecode(read_bytes(f"{folder}/step"))
        process = WatchedProcess(folder, script, instrument.Target.parse(step) if step else None)
        after_import("torch", process.hook_torch)
        after_import(quiet_stop.LAUNCHER, functools.partial(quiet_stop.install, folder))


class WatchedProcess:
    """Finds the steps of this process, and makes it a rank at the first one.

    Steps may come from any thread. A fault of ours ends the measuring, and never reaches the job.
    """

    def __init__(self, folder: str, script: str, target: instrument.Target | None) -> None:
        """`target` is what `--step` names. Without it, torch's hooks find the steps."""
        self._folder, self._script = folder, script
        self._rank: WatchedRank | None = None
        self._is_off = False  # It has failed or ended, or is a loader's worker.
        self._lock = threading.Lock()
        self._waiting_steps = 0  # Other threads may finish some while the lock is held.
        self._is_in_first_step = False
        self._hooks = contextlib.ExitStack()  # They stay until the process ends.
        # These three are known once torch has been imported.
        self._link: Link | None = None
        self._start_bytes: int | None = None
        self._model: ModelState | None = None
        self._phases: PhaseTracker | None = None  # from the first step or call of a module on
        self._driver = Driver(folder, is_a_rank=lambda: self._rank is not None)
        atexit.register(self._driver.answer)
        self._marks = StepMarks(target.step_is, self._mark) if target else None
        if target:
            instrument.add_marks(target, functools.partial(faults.post, folder))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_the_parent)
        self._notice_abrupt_exits()

    def hook_torch(self, torch: object) -> None:
        with faults.kept_from_the_job(self._folder):
            if not loaded():  # It is too old for our hooks, though `--step` still works.
                return
            import multiprocessing.util

            from ..diagnose.plan import in_worker
            from ..distributed.link import Link
            from ..probes import process, workers
            from ..recording import GUESSED_STEPS
            from ..steps import batches, cuda_graphs
            from ..steps.torch_hooks import TorchHooks

            self._link, self._start_bytes = Link(), process.quick_sample()[1]
            self._hooks.enter_context(workers.hooked(in_worker, may_collect=False))
            self._hooks.enter_context(batches.digested(self._link))
            if self._marks:
                tick = self._hooks.enter_context(cuda_graphs.counting_replays(self._mark))
                self._marks.hook_torch(torch, tick)

            def on_step(step_is: str) -> None:
                if not self._marks:
                    self.tick(step_is, step_is in GUESSED_STEPS and hooks.expects_an_optimizer)

            hooks = TorchHooks(on_step, self, counts_any_module=True)
            hooks.tells_of_steps = not self._marks
            self._hooks.enter_context(hooks.installed())
            self._model = hooks.model
            # The first step may run out of memory, in this process or in one that it starts.
            self._register_exit()
            multiprocessing.util.register_after_fork(self, WatchedProcess._register_exit)

    def tick(self, step_is: str, is_tentative: bool = False) -> None:
        """Counts a step. A module's call is tentative while an optimizer has yet to step."""
        self._waiting_steps += 1
        self._guarded(self._tick, step_is, is_tentative)

    def step(self, frame: FrameType, optimizer: object = None) -> None:
        """Notes where the job has taken a step."""
        if self._phases:
            self._guarded(self._phases.step, frame, optimizer)

    def call(self, frame: FrameType, position: "Position", learns: bool) -> None:
        """Notes where the job calls a module."""
        self._guarded(self._call, frame, position, learns)

    def _mark(self, step_is: str) -> None:
        self.tick(step_is)
        self.step(sys._getframe(1))

    def _call(self, frame: FrameType, position: "Position", learns: bool) -> None:
        if phases := self._phases or self._new_phases():
            phases.call(frame, position, learns)

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        if self._is_off or not self._lock.acquire(blocking=False):
            return
        try:
            action(*arguments)
        except MemoryError as error:  # The job is about to meet it too, and that we must see.
            log_suppressed(error)
        except Exception as error:
            if from_a_signal_handler(error):
                raise
            self._is_off = True
            faults.post(self._folder, error)
            self._drop_the_rank()
        finally:
            self._lock.release()

    def exit(self, most_seconds: float = _EXIT_SECONDS) -> None:
        """Completes the journal as the process ends."""
        if self._is_off or not self._lock.acquire(timeout=most_seconds):
            return
        try:
            with faults.kept_from_the_job(self._folder):
                if not self._rank and self._has_run_out_of_memory():
                    self._begin(self._marks.step_is if self._marks else "")
                if self._rank:
                    self._is_off = True
                    self._rank.exit()
        finally:
            self._lock.release()

    def _tick(self, step_is: str, is_tentative: bool) -> None:
        if not (self._rank and self._rank.step_is == step_is):
            self._begin(step_is)
            # A mark counts a step as it begins, and a hook once it is over.
            self._waiting_steps, self._is_in_first_step = 1, self._marks is not None
        elif self._is_in_first_step:
            self._begin(step_is)  # What the first step has built is no growth.
            self._waiting_steps, self._is_in_first_step = self._waiting_steps + 1, False
        while self._rank and self._waiting_steps > 0:
            self._waiting_steps -= 1
            self._rank.tick(is_tentative)

    def _new_phases(self) -> "PhaseTracker | None":
        torch = loaded()
        # A loader's worker may call modules too, but it belongs to the rank that started it.
        if torch and torch.utils.data.get_worker_info():
            self._is_off = True
            return None
        from pathlib import Path

        from ..phases.tracker import PhaseTracker
        from ..tracing import ownership
        from .journal import Instructions

        instructions = Instructions.read(self._folder)
        settings = instructions.adopted_settings()
        ownership.adopt_the_trainer(sys._getframe())
        self._phases = PhaseTracker(settings, Path(instructions.root), {}, self._after_a_reading)
        return self._phases

    def _after_a_reading(self) -> None:
        if self._rank:
            self._rank.save_the_phases()

    def _begin(self, step_is: str) -> None:
        if not (self._phases or self._new_phases()):
            return
        from ..distributed.link import Link
        from ..measurement.inputs import Workload
        from .rank import WatchedRank

        if self._rank:
            self._rank.discard()
        workload = Workload(step_is, phases=self._phases)
        workload.model = self._model or workload.model
        self._rank = WatchedRank(
            self._folder, self._script, workload, self._link or Link(), self._start_bytes
        )
        self._register_exit()

    def _register_exit(self) -> None:
        """Exit handlers run last to first, so this puts ours before those of the job so far."""
        import multiprocessing.util

        atexit.unregister(self.exit)
        atexit.register(self.exit)
        multiprocessing.util.Finalize(None, self.exit, exitpriority=0)  # A fork skips atexit.

    def _has_run_out_of_memory(self) -> bool:
        if getattr(sys, "last_value", None) is None and sys.exc_info()[1] is None:
            return False
        from .rank import out_of_memory_error

        return out_of_memory_error() is not None

    def _notice_abrupt_exits(self) -> None:
        """`os._exit` runs no exit handler, and so would look like a kill."""

        def exit_at_once(status: int) -> None:
            try:
                if self._rank:
                    self.exit(_ABRUPT_EXIT_SECONDS)
            finally:
                os._exit(status)

        # Under this name it can still be pickled.
        exit_at_once.__module__, exit_at_once.__qualname__ = "os", "_exit"
        vars(sys.modules["os"])["_exit"] = exit_at_once

    def _forget_the_parent(self) -> None:
        self._lock = threading.Lock()
        self._drop_the_rank()
        self._phases = None

    def _drop_the_rank(self) -> None:
        rank, self._rank = self._rank, None
        if rank:
            with suppressed(Exception):
                rank.stop_tracing()
