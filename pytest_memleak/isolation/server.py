"""The warm server: it imports torch once, runs no operator, and forks each rank.

It takes one JSON request a line on standard input and answers on standard output. When its
input ends, because pytest finished or was killed, it ends its ranks and removes its folder.

Run as a module of its own, not through multiprocessing, whose forkserver would run the user's
`__main__` again and pass its start method on to DataLoader workers.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import json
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
from typing import Any, NoReturn

import psutil

from ..compat.torch_private import COMPILER, keep_operators_at_exit
from ..support.debug import suppressed
from .launcher import SERVER_ONLY

_ALWAYS = ("torch", COMPILER, "torch.distributed", "numpy.ma", "pytest")
_GRACE_SECONDS = 2.0


class Server:
    def __init__(self, folder: Path, modules: list[str]) -> None:
        self.folder, self._modules = folder, modules
        self.forks = sys.platform == "linux"  # macOS's libraries do not survive a fork
        self._ranks: dict[int, subprocess.Popen[bytes] | None] = {}
        self._codes: dict[int, int] = {}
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
            self.stop(True)
            shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, folders: list[str], modules: list[str]) -> list[int]:
        if self.forks:
            self._preload([*_ALWAYS, *self._modules, *modules])
        self._codes.clear()
        for folder in folders:
            if not self.forks:
                command = [sys.executable, "-m", __spec__.name, self._modules[0], "--rank", folder]
                process = subprocess.Popen(command, start_new_session=True)
                self._ranks[process.pid] = process
            elif pid := os.fork():
                self._ranks[pid] = None
            else:
                os.setsid()
                self._requests.close()
                self._answers.close()
                become_rank(self._modules[0], Path(folder))
        return list(self._ranks)

    def poll(self) -> list[int | None]:
        """Each rank's exit code; negative for a signal, None while it runs."""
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
        """End the ranks and all that they started. `gently` lets their fixtures tear down."""
        self.poll()
        family = []
        for pid in self._ranks.keys() - self._codes.keys():
            with suppressed(psutil.Error, ValueError):
                rank = psutil.Process(pid)
                family += [rank, *rank.children(recursive=True)]
                if gently:
                    rank.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _GRACE_SECONDS * gently
        while None in self.poll() and time.monotonic() < deadline:
            time.sleep(0.01)
        for member in family:
            with suppressed(psutil.Error):
                member.kill()
        for pid in self._ranks if sys.platform != "win32" else ():
            with suppressed(OSError):
                os.killpg(pid, signal.SIGKILL)  # the workers of a rank that died before them
        while None in self.poll():
            time.sleep(0.005)
        self._ranks.clear()

    def _preload(self, modules: list[str]) -> None:
        missing = [name for name in modules if name not in sys.modules]
        if not missing:
            return
        gc.disable()  # imports make little garbage, and many collections
        with self._leaving_with_pytest(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in missing:
                with suppressed(Exception):  # the rank will meet it again, and report it
                    importlib.import_module(name)
        gc.enable()
        gc.collect()
        keep_operators_at_exit()
        gc.freeze()  # or each rank's first collection would copy every page
        torch: Any = sys.modules.get("torch")
        # A thread or a CUDA context does not survive a fork.
        self.forks = bool(torch) and threading.active_count() == 1 and not _used_cuda(torch)

    @contextlib.contextmanager
    def _leaving_with_pytest(self) -> Iterator[None]:
        """Imports take seconds. Nothing but the end of the input can arrive meanwhile."""
        wake, done = os.pipe()

        def watch() -> None:
            if wake not in select.select([self._requests.fileno(), wake], [], [])[0]:
                shutil.rmtree(self.folder, ignore_errors=True)
                os._exit(1)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            os.close(done)
            watcher.join()
            os.close(wake)


def _used_cuda(torch: Any) -> bool:
    """Whether an import has woken the driver, as `torch.cuda.is_available()` does."""
    if not (torch.version.cuda or torch.version.hip):
        return False
    return torch.cuda.is_initialized() or any(
        os.path.realpath(f"/proc/self/fd/{name}") in ("/dev/nvidia-uvm", "/dev/kfd")
        for name in os.listdir("/proc/self/fd")
    )


def become_rank(module: str, folder: Path) -> NoReturn:
    code = 1
    try:
        os.environ.pop(os.environ.pop(SERVER_ONLY, SERVER_ONLY), None)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            with open(folder / name, "ab") as file:
                os.dup2(file.fileno(), descriptor)
        code = importlib.import_module(module).main(folder)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppressed(Exception):
                stream.flush()
        os._exit(code)


if __name__ == "__main__":
    if sys.argv[2] == "--rank":
        become_rank(sys.argv[1], Path(sys.argv[3]))
    Server(Path(sys.argv[1]), sys.argv[2:]).serve()
    os._exit(0)  # unloading torch takes a second, and pytest waits for it
