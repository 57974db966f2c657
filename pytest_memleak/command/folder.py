"""The temporary folder through which a watcher and its job talk."""

from collections.abc import Mapping

from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import io, os, time
from . import faults
from .journal import RankState, journals

_TOUCH_SECONDS = 60.0


class JobFolder:
    """Keeps the folder whole for weeks, though cleaners of /tmp remove files that lie untouched."""

    def __init__(self, path: str, files: Mapping[str, str]) -> None:
        """`files` are those that the watcher writes, with their contents."""
        self.path, self._files = path, files
        self._ended: dict[str, RankState] = {}  # with their samples, by the journal's name
        self._running: dict[str, tuple[object, RankState]] = {}  # with the version that was read
        self._touch_at = time.monotonic() + _TOUCH_SECONDS
        self._write_missing()

    def keep(self) -> None:
        with suppressed(OSError):
            self._write_missing()
            if time.monotonic() >= self._touch_at:
                self._touch_at = time.monotonic() + _TOUCH_SECONDS
                for name in (".", *os.listdir(self.path)):
                    with suppressed(FileNotFoundError):
                        os.utime(f"{self.path}/{name}")

    def states(self) -> list[RankState]:
        """Returns each rank's state, without reading the samples of those that still run."""
        running = []
        for journal in (one for one in journals(self.path) if one.name not in self._ended):
            with suppressed(OSError, ValueError):  # `read` says what is wrong with it.
                version = journal.version()
                if self._running.get(journal.name, (None,))[0] != version:
                    self._running[journal.name] = version, journal.state()
                if (state := self._running[journal.name][1]).exited:
                    self._ended[journal.name] = journal.read()
                    del self._running[journal.name]
                else:
                    running.append(state)
        return [*self._ended.values(), *running]

    def read(self, is_final: bool) -> tuple[list[RankState], str | None]:
        """Returns each rank's state with its samples, and what went wrong in measuring, if any."""
        states, fault = list(self._ended.values()), faults.posted(self.path)
        for journal in (one for one in journals(self.path) if one.name not in self._ended):
            try:
                states.append(journal.read(is_final))
            except MemleakError as error:
                fault = fault or (str(error) if is_final else None)
        return states, fault

    def _write_missing(self) -> None:
        for name, content in self._files.items():
            if not os.path.exists(path := f"{self.path}/{name}"):
                with io.open(f"{path}.new", "wb") as file:
                    file.write(os.fsencode(content))
                os.replace(f"{path}.new", path)
