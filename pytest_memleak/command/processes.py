"""Starts a command, passes signals on to it, and ends all that it has started."""

import contextlib
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import psutil

from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import os, read_bytes, subprocess, time
from .faults import FOLDER_VARIABLE

if TYPE_CHECKING:
    from ..simulate.writes import ThrowawayWrites

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL
_POLL_SECONDS = 0.02
_DELIVERY_SECONDS = 0.25  # for a signal that was sent to a whole group to reach all of it


class JobProcesses:
    """A running command, with all the processes that it has started.

    They stay in our process group, so that a terminal and job control treat them as usual.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: str,
        cwd: Any,
        env: Mapping[str, str] | None,
        writes: "ThrowawayWrites | None" = None,
        output: int | None = None,
    ) -> None:
        self._folder = folder
        self.was_signalled = False  # The watcher has had a signal.
        env = _with_our_startup({**(os.environ if env is None else env), FOLDER_VARIABLE: folder})
        try:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdout=output,
                stderr=output,
                close_fds=False,
                preexec_fn=writes.enter if writes else None,
            )
        except subprocess.SubprocessError:
            assert writes
            raise writes.refusal() from None
        except OSError as error:
            raise MemleakError(
                f"cannot start {error.filename or command[0]}: {error.strerror}"
            ) from None

    def members(self) -> list[psutil.Process]:
        """Returns the command and its descendants, parents first, and then any orphans of it."""
        found: list[psutil.Process] = []
        with suppressed(psutil.Error):
            if self.process.poll() is None:
                top = psutil.Process(self.process.pid)
                found = [top, *top.children(recursive=True)]
        for process in psutil.process_iter():
            if process not in found and self.has_our_variable(process.pid):
                found.append(process)
        return found

    def has_our_variable(self, pid: int) -> bool:
        with suppressed(psutil.Error, OSError):
            return bool(psutil.Process(pid).environ().get(FOLDER_VARIABLE) == self._folder)
        return False

    def stop(self) -> None:
        members, deadline = self.members(), time.monotonic() + _GRACE_SECONDS
        for member in members:
            with suppressed(psutil.Error):
                member.terminate()
        while any(is_alive(member.pid) for member in members) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for member in (*members, *self.members()):
            with suppressed(psutil.Error):
                member.kill()
        self.process.wait()

    def send(self, number: int) -> None:
        """Passes on a signal. Ctrl-C goes to every member, as it would from a terminal.

        Another signal goes to the command, and on to the children of any script that dies of it. A
        process that handles the signal passes it on as it sees fit.
        """
        parents = {}
        for member in self.members():
            with suppressed(psutil.Error, OSError):
                if os.getpgid(member.pid) == os.getpgrp() or member.pid == self.process.pid:
                    parents[member.pid] = member.ppid()
        handling: set[int] = set()
        for pid, parent in parents.items():
            with suppressed(OSError):
                catches = number != signal.SIGINT and has_signal_in(pid, b"SigCgt", number)
                handles = parent in handling or catches
                if parent not in handling:
                    os.kill(pid, number)
                if handles and not (pid == self.process.pid and self._dies_of(number)):
                    handling.add(pid)

    def _dies_of(self, number: int) -> bool:
        """A shell with an EXIT trap catches a signal only to tidy up first."""
        with suppressed(subprocess.TimeoutExpired):
            self.process.wait(_DELIVERY_SECONDS)
        return self.process.returncode == -number


def _with_our_startup(env: dict[str, str]) -> dict[str, str]:
    """Adds a `sitecustomize` where the package lies on PYTHONPATH, as after `pip --target`."""
    folders = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    if not any(os.path.isfile(os.path.join(folder, "pytest_memleak.pth")) for folder in folders):
        return env
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    return env | {"PYTHONPATH": startup + os.pathsep + env["PYTHONPATH"]}


def has_signal_in(pid: int, field: bytes, number: int) -> bool:
    """Returns True if a process catches a signal (b"SigCgt") or ignores it (b"SigIgn")."""
    with suppressed(OSError, IndexError):
        mask = read_bytes(f"/proc/{pid}/status").partition(field + b":")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def is_alive(pid: int) -> bool:
    with suppressed(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


class SignalRelay:
    """Passes on a signal that was sent to us alone, and not one that the job has had as well.

    Nothing in a signal says which it is. So an idle child, the canary, waits in our group. If it
    dies too, the whole group was sent the signal.
    """

    def __init__(self) -> None:
        self.last: int | None = None  # that was passed on, or that the whole group has had
        self._pending: list[int] = []
        self._canary: Any = None

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        known = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
        with contextlib.ExitStack() as stack:
            for number in (n for n in known if signal.getsignal(n) is not signal.SIG_IGN):
                before = signal.signal(number, lambda number, _: self._pending.append(number))
                stack.callback(signal.signal, number, before)
            stack.callback(self._end_the_canary)
            self._start_a_canary()
            yield

    def pass_on(self, job: JobProcesses) -> None:
        while self._pending and self._canary:
            number, job.was_signalled = self._pending.pop(0), True
            self.last = number
            try:
                self._canary.wait(_DELIVERY_SECONDS)
            except subprocess.TimeoutExpired:
                job.send(number)
            else:
                self._pending.clear()  # such as a second Ctrl-C in that moment
                self._end_the_canary()
                self._start_a_canary()

    def _start_a_canary(self) -> None:
        if os.name == "posix":  # A console of Windows always signals the whole group.
            idle = ["/bin/sh", "-c", "ulimit -c 0; read line"]
            self._canary = subprocess.Popen(idle, stdin=subprocess.PIPE)

    def _end_the_canary(self) -> None:
        if self._canary:
            self._canary.communicate()
