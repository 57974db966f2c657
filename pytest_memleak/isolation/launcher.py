"""Starts the server that forks ranks, and sends it requests from pytest's process."""

import shutil
import sys
import tempfile
import types
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..compat import python_private
from ..support.debug import suppressed
from ..support.unpatched import io, json, os, subprocess, temporary_folder
from ..tracing import ownership

if TYPE_CHECKING:
    from ..simulate.session import Simulation

# This variable names another one, which was set for the server and which ranks must not inherit.
SERVER_ONLY = "PYTEST_MEMLEAK_SERVER_ONLY"
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_REWRITTEN = "@pytest_ar"  # pytest adds this name to a module whose assertions it rewrites.
_CHANGES_WITH_EACH_TEST = "PYTEST_CURRENT_TEST"
# The server needs two seconds to end its ranks. If it has not left after this long, it is killed.
_EXIT_SECONDS = 5
_SHOWN_LOG_CHARACTERS = 2000


class ServerDied(Exception):
    """The server did not answer. The message is the end of what it wrote."""


def heavy_imports() -> list[str]:
    """Returns the modules of large frameworks that this process has imported."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in ownership.FRAMEWORKS]


def _libraries_and_tests() -> tuple[list[str], list[str]]:
    """Returns the imported modules that are not Python's own, and those that pytest has loaded."""
    libraries, tests = list[str](), list[str]()
    for name, module in list(sys.modules.items()):
        file = issubclass(type(module), types.ModuleType) and ownership.file_of(module)
        if not file or name.startswith("__") or ownership.is_pythons_file(file):
            continue
        if _REWRITTEN not in object.__getattribute__(module, "__dict__"):
            libraries.append(name)
        elif ownership.is_user_file(file):
            tests.append(name)
    return libraries, tests


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != _CHANGES_WITH_EACH_TEST}


class Launcher:
    """A running server, which serves one test at a time until it is closed.

    For each test, call `start`, then `poll` until the ranks are done, and then `stop`.
    """

    def __init__(
        self, *modules: str, simulate: str | None = None, ranks: int | None = None
    ) -> None:
        """Starts a server that imports `modules`. Each rank calls `main(folder)` of the first.

        With `simulate`, it runs over simulated GPUs for that many `ranks`.
        """
        self.folder = Path(tempfile.mkdtemp(prefix="leak-", dir=temporary_folder()))
        self._environment = environment = _environment()
        self.simulation = self._simulation(simulate, ranks) if simulate else None
        if self.simulation:
            environment = self.simulation.environment(environment)
        defaults = {
            # The flight recorder would keep up to 3 KB for each of the first 2,000 collectives.
            "TORCH_FR_BUFFER_SIZE": "0",
        }
        # An import that asks whether there is a GPU must not spoil the fork. A rank asks CUDA.
        if _NVML_CHECK not in self._environment:
            defaults |= {_NVML_CHECK: "1", SERVER_ONLY: _NVML_CHECK}
        flags = python_private.interpreter_flags()
        # The package may be importable only through this process's sys.path.
        home = str(Path(__file__).parents[2])
        start = (
            f"import runpy, sys; sys.path[:] = {[*map(str, sys.path), home]!r}; "
            "runpy.run_module('pytest_memleak.isolation.server', run_name='__main__')"
        )
        with io.open(self.folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", start, str(self.folder), *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=defaults | environment,
                start_new_session=True,  # Ctrl-C goes to pytest, which ends the ranks in order
            )
        self._modules_sent: set[str] = set()
        self._has_libraries = False
        self._takes_requests = True  # It is open, and every request has had its answer.
        # A forked child of pytest would hold the server's input open after pytest is killed.
        _close_in_forked_children(self._process.stdin)

    @property
    def usable(self) -> bool:
        """Whether the server can take another test.

        Libraries read the environment as they are imported, so a change of it takes a new server.
        """
        is_running = self._takes_requests and self._process.poll() is None
        return is_running and self._environment == _environment()

    def start(self, folders: Sequence[Path], modules: Sequence[str]) -> list[int]:
        """Starts a rank in each folder, with `modules` imported, and returns their pids."""
        new = [name for name in modules if name not in self._modules_sent]
        self._modules_sent.update(new)
        if self.simulation:
            self.simulation.start_over()
        return list(self._ask("start", [str(folder) for folder in folders], new))

    def preload_libraries(self) -> None:
        """Has the server import all that the tests have, if that does no harm. It does so once."""
        if not self._has_libraries:
            self._has_libraries = True
            self.start([], heavy_imports())
            self._ask("preload_if_harmless", *_libraries_and_tests())

    def poll(self) -> list[int | None]:
        """Returns each rank's exit code: negative for a signal, and None while it runs."""
        return list(self._ask("poll"))

    def stop(self, gently: bool) -> None:
        """Ends the ranks and all that they started. `gently` lets their fixtures tear down."""
        if self._takes_requests:
            self._ask("stop", gently)
        else:
            self.close()

    def close(self) -> None:
        """Ends the server, and with it any ranks."""
        assert self._process.stdin and self._process.stdout
        self._takes_requests = False
        with suppressed(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout=_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _simulation(self, choice: str, ranks: int | None) -> "Simulation":
        from ..simulate.session import Simulation

        try:
            return Simulation(self.folder / "gpu", choice, ranks)
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        self._takes_requests = False  # Ctrl-C may come before the answer is read.
        answer = b""
        with suppressed(OSError, ValueError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            answer = self._process.stdout.readline()
        if not answer.endswith(b"\n"):
            log = self.folder / "log"
            written = log.read_text(errors="replace") if log.exists() else ""
            raise ServerDied(written[-_SHOWN_LOG_CHARACTERS:])
        self._takes_requests = True
        return json.loads(answer)


def _close_in_forked_children(pipe: Any) -> None:
    reference = weakref.ref(pipe)  # A fork hook can never be removed.

    def close() -> None:
        if (alive := reference()) is not None:
            alive.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close)
