"""pytest's end of the warm server."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..support.debug import suppressed
from ..support.unpatched import io, json, os, subprocess, temporary_folder
from ..tracing.ownership import FRAMEWORKS

SERVER_ONLY = "PYTEST_MEMLEAK_SERVER_ONLY"  # names a variable that ranks must not inherit
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CHANGES_WITH_EACH_TEST = "PYTEST_CURRENT_TEST"


class ServerDied(Exception):
    pass


def heavy_imports() -> list[str]:
    """The modules of heavy packages that this process has imported."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in FRAMEWORKS]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != _CHANGES_WITH_EACH_TEST}


class Launcher:
    def __init__(self, *modules: str) -> None:
        """The server imports `modules`. Each rank calls `main(folder)` of the first."""
        self.folder = Path(tempfile.mkdtemp(prefix="leak-", dir=temporary_folder()))
        self._environment = _environment()
        defaults = {
            # The flight recorder would keep up to 3 KB for each of the first 2,000 collectives.
            "TORCH_FR_BUFFER_SIZE": "0",
        }
        # An import that asks whether there is a GPU must not spoil the fork. A rank asks CUDA.
        if _NVML_CHECK not in self._environment:
            defaults |= {_NVML_CHECK: "1", SERVER_ONLY: _NVML_CHECK}
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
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
                env=defaults | self._environment,
                start_new_session=True,  # Ctrl-C goes to pytest, which ends the ranks in order
            )
        self._sent: set[str] = set()
        self._in_step = True
        if hasattr(os, "register_at_fork"):
            # A forked child of pytest would hold the server's input open after pytest is killed.
            pipe = weakref.ref(self._process.stdin)
            os.register_at_fork(after_in_child=lambda: (held := pipe()) and held.close())

    @property
    def usable(self) -> bool:
        """Libraries read the environment as they are imported, so a change takes a new server."""
        return (
            self._in_step and self._process.poll() is None and self._environment == _environment()
        )

    def start(self, folders: Sequence[Path], modules: Sequence[str]) -> list[int]:
        new = [name for name in modules if name not in self._sent]
        self._sent.update(new)
        return list(self._ask("start", [str(folder) for folder in folders], new))

    def poll(self) -> list[int | None]:
        return list(self._ask("poll"))

    def stop(self, gently: bool) -> None:
        if self._in_step:
            self._ask("stop", gently)
        else:
            self.close()

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._in_step = False
        with suppressed(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        self._in_step = False  # until the answer is read: Ctrl-C may come in between
        answer = b""
        with suppressed(OSError, ValueError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            answer = self._process.stdout.readline()
        if not answer.endswith(b"\n"):
            log = self.folder / "log"
            raise ServerDied(log.read_text(errors="replace")[-2000:] if log.exists() else "")
        self._in_step = True
        return json.loads(answer)
