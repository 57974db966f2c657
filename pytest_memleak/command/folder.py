"""The temporary folder through which a watcher and its job talk."""

from collections.abc import Callable, Mapping

from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import io, os, time
from . import faults
from .journal import Journal, RankState, journals

_TOUCH_SECONDS = 60.0
_MOST_PASSED = 64  # ranks that have ended, and whose figures are kept


class JobFolder:
    """Keeps the folder whole for weeks, though cleaners of /tmp remove files that lie untouched."""

    def __init__(
        self, path: str, files: Mapping[str, str], has_passed: Callable[[RankState], bool]
    ) -> None:
        """`files` are those that the watcher writes, with their contents."""
        self.path, self._files, self._has_passed = path, files, has_passed
        self.dropped = 0  # ranks that passed long ago
        self._passed: dict[str, list[str]] = {}  # the journals' names, by launch, oldest first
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
                    self._end(journal)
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

    def _end(self, journal: Journal) -> None:
        """Keeps an ended rank's state in place of its files. A sweep may start no end of ranks."""
        state = self._ended[journal.name] = journal.read()
        del self._running[journal.name]
        journal.discard()
        if (state.world_size == 1 or state.launch) and self._has_passed(state):
            self._passed.setdefault(state.launch or journal.name, []).append(journal.name)
        while len(self._passed) > 1 and sum(map(len, self._passed.values())) > _MOST_PASSED:
            self._drop(self._passed.pop(next(iter(self._passed))))

    def _drop(self, names: list[str]) -> None:
        """Drops a process that ran alone, or the ranks of one launch if all of them have passed."""
        if len(names) >= self._ended[names[0]].world_size:
            for state in map(self._ended.pop, names):
                self.dropped += 1
                with suppressed(OSError):
                    os.unlink(f"{self.path}/rank-{state.pid}")

    def _write_missing(self) -> None:
        for name, content in self._files.items():
            if not os.path.exists(path := f"{self.path}/{name}"):
                with io.open(f"{path}.new", "wb") as file:
                    file.write(os.fsencode(content))
                os.replace(f"{path}.new", path)
