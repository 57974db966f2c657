"""A server that imports torch and other heavy libraries once, and forks each rank.

It takes one JSON request a line on standard input and answers on standard output. When its
input ends, because pytest finished or was killed, it ends its ranks and removes its folder.

It runs as a module of its own. multiprocessing's forkserver would run the user's `__main__` again,
and pass its start method on to DataLoader workers.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from ..compat import python_private, torch_private
from ..support import debug
from ..support.debug import suppressed
from ..support.keywords import SIMULATION_FILE, SIMULATION_VARIABLE
from . import preloading
from .folder import STREAMS, RankFolder
from .launcher import SERVER_ONLY

# Nearly every rank would import these, at the start of its test or in its first step.
_COMMON_MODULES = ("numpy.ma", "pytest")
_TORCH_MODULES = ("torch", torch_private.COMPILER, "torch.distributed")
# Ranks that are interrupted get this long to tear their fixtures down.
_TEARDOWN_SECONDS = 2.0
_POLL_SECONDS = 0.005
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", SIMULATION_FILE)


class Server:
    """Answers a `Launcher`, whose requests are the names of its methods.

    Where a fork is not safe, it starts each rank as a new Python, which is only slower.
    """

    def __init__(self, folder: Path, modules: list[str]) -> None:
        self._folder, self._modules = folder, modules
        self._may_fork = sys.platform == "linux"  # macOS's libraries do not survive a fork.
        self._ranks: dict[int, subprocess.Popen[bytes] | None] = {}  # by pid; None if forked
        self._codes: dict[int, int] = {}  # of the ranks that have exited
        # Whatever an import prints must not reach the answers, nor ranks inherit the requests.
        self._requests = os.fdopen(os.dup(0), "r")
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def serve(self) -> None:
        try:
            for line in self._requests:
                verb, *arguments = json.loads(line)
                print(json.dumps(getattr(self, verb)(*arguments)), file=self._answers, flush=True)
        finally:
            self.stop(gently=True)
            shutil.rmtree(self._folder, ignore_errors=True)

    def preload_if_harmless(self, modules: list[str], tests: list[str]) -> None:
        missing = [name for name in modules if name not in sys.modules]
        if self._may_fork and missing:
            self._preload(preloading.harmless(missing, tests, _obstacle_to_a_fork))

    def start(self, folders: list[str], modules: list[str]) -> list[int]:
        if self._may_fork:
            of_torch = _TORCH_MODULES if torch_private.is_installed() else ()
            self._preload([*of_torch, *_COMMON_MODULES, *self._modules, *modules])
        self._codes.clear()
        for folder in folders:
            if not self._may_fork:
                command = [sys.executable, "-m", __spec__.name, self._modules[0], "--rank", folder]
                process = subprocess.Popen(command, start_new_session=True)
                self._ranks[process.pid] = process
            elif pid := os.fork():
                self._ranks[pid] = None
            else:
                os.setsid()
                self._requests.close()
                self._answers.close()
                _become_rank(self._modules[0], RankFolder(Path(folder)))
        return list(self._ranks)

    def poll(self) -> list[int | None]:
        for pid, process in self._ranks.items():
            if pid in self._codes:
                continue
            if process is None:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    self._codes[pid] = os.waitstatus_to_exitcode(status)
            elif (code := process.poll()) is not None:
                self._codes[pid] = code
        return [self._codes.get(pid) for pid in self._ranks]

    def stop(self, gently: bool) -> None:
        self.poll()
        family = []
        for pid in self._ranks.keys() - self._codes.keys():
            with suppressed(psutil.Error, ValueError):
                rank = psutil.Process(pid)
                family += [rank, *rank.children(recursive=True)]
                if gently:
                    rank.send_signal(signal.SIGINT)
        if gently:
            self._wait_for_exits(_TEARDOWN_SECONDS)
        for member in family:
            with suppressed(psutil.Error):
                member.kill()
        if sys.platform != "win32":
            # The workers of a rank that died before them are still in its process group.
            for pid in self._ranks:
                with suppressed(OSError):
                    os.killpg(pid, signal.SIGKILL)
        self._wait_for_exits(math.inf)
        self._ranks.clear()

    def _wait_for_exits(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while None in self.poll() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _preload(self, modules: list[str]) -> None:
        missing = [name for name in modules if name not in sys.modules]
        if not missing:
            return
        gc.disable()  # Imports make little garbage, but set off many collections.
        with self._exiting_if_pytest_does(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in missing:
                with suppressed(Exception):  # The rank will meet it again, and report it.
                    importlib.import_module(name)
        gc.enable()
        gc.collect()
        torch_private.keep_operators_at_exit()
        gc.freeze()  # Otherwise each rank's first collection would copy every page.
        if obstacle := _obstacle_to_a_fork():
            debug.log(f"ranks are started anew and not forked, since {obstacle}")
            self._may_fork = False

    @contextlib.contextmanager
    def _exiting_if_pytest_does(self) -> Iterator[None]:
        """Ends the server at once if its input ends during the block, which may take seconds.

        pytest is waiting for an answer, so nothing but the end of the input can arrive.
        """
        wake, done = os.pipe()

        def watch() -> None:
            if wake not in select.select([self._requests.fileno(), wake], [], [])[0]:
                shutil.rmtree(self._folder, ignore_errors=True)
                os._exit(1)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            os.close(done)
            watcher.join()
            os.close(wake)


def _obstacle_to_a_fork() -> str | None:
    if threading.active_count() > 1:
        return "an import has started a thread"
    if torch_private.is_installed() and sys.modules.get("torch") is None:
        return "the import of torch failed part of the way"
    return "an import has used CUDA" if _has_used_cuda() else None


def _has_used_cuda() -> bool:
    """Returns True if an import has started the driver, as `torch.cuda.is_available()` does."""
    torch = torch_private.loaded()
    return bool(torch and torch.cuda.is_initialized()) or any(
        os.path.realpath(f"/proc/self/fd/{name}") in _DRIVER_FILES
        for name in os.listdir("/proc/self/fd")
    )


def _become_rank(module: str, folder: RankFolder) -> NoReturn:
    """Sends this process's output to `folder`, runs the `main` of `module`, and exits."""
    code = 1
    try:
        if variable := os.environ.pop(SERVER_ONLY, None):
            os.environ.pop(variable, None)
        for descriptor, name in enumerate(STREAMS, start=1):
            with open(folder.uncaptured(name), "ab") as file:
                os.dup2(file.fileno(), descriptor)
        code = importlib.import_module(module).main(folder)
        python_private.run_exit_functions()
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppressed(Exception):
                stream.flush()
        os._exit(code)


if __name__ == "__main__":
    # The arguments are FOLDER MODULE... for the server, and MODULE --rank FOLDER for a rank.
    if SIMULATION_VARIABLE in os.environ:  # The package may be importable without its .pth file.
        from ..simulate.activation import activate

        activate()
    if sys.argv[2] == "--rank":
        _become_rank(sys.argv[1], RankFolder(Path(sys.argv[3])))
    Server(Path(sys.argv[1]), sys.argv[2:]).serve()
    os._exit(0)  # Unloading torch takes a second, for which pytest would wait.
