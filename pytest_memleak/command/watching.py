"""Run a command to its end, or to its verdict, and follow what its ranks write."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..probes import limits
from ..result import Result
from ..settings import Settings
from ..steps import instrument
from ..support import debug, text
from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import read_bytes, temporary_folder, time
from . import faults
from .assemble import STILL_RUNNING, Outcome, assemble
from .deaths import Deaths
from .folder import Folder
from .job import Job, alive
from .journal import Instructions, RankState, Status
from .leftovers import Leftovers

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 5.0  # for ranks that outlive a script which a signal has ended
# The keywords that choose how ranks are started, which a command does by itself.
_REFUSED = ("ranks", "isolate", "device", "backend", "timeout")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    name: str
    settings: Settings
    root: Path  # findings name files relative to this
    stop: bool = False
    step: str | None = None
    cwd: Any = None
    env: Mapping[str, str] | None = None
    baseline: Result | None = None


def refuse_launch_keywords(keywords: Mapping[str, object]) -> None:
    for name in keywords.keys() & _REFUSED:
        raise MemleakError(f"{name} cannot be set: the command starts its own processes")


class Watch:
    def __init__(self, command: Command, folder: Folder) -> None:
        self.code = 0  # the command's own, or 0 if we ended it
        self.states: list[RankState] = []  # those of running ranks are without their samples
        self._command, self._folder = command, folder
        self._began, self._oom_kills = time.monotonic(), limits.oom_kills()
        self._decided_at: float | None = None
        self._deaths, self._leftovers = Deaths(), Leftovers(command.settings.max_seconds)
        self._failures: dict[tuple[int, float], str] = {}  # by a rank's pid and start
        self._outcome = Outcome(running=True, no_steps=STILL_RUNNING)

    @classmethod
    @contextlib.contextmanager
    def prepared(cls, command: Command) -> Iterator["Watch"]:
        debug.check_writable()
        instructions = Instructions(
            command.settings.to_json(), str(command.root), command.stop, command.baseline
        )
        files = {
            Instructions.FILE: instructions.text(),
            "step": _checked_step(command),
            "started": "",
            faults.SLOT: "",
        }
        with contextlib.ExitStack() as stack:
            try:
                made = tempfile.TemporaryDirectory(
                    prefix="memleak-", dir=temporary_folder(), ignore_cleanup_errors=True
                )
                folder = Folder(os.path.abspath(stack.enter_context(made)), files)
            except OSError as error:
                raise MemleakError(f"cannot write a temporary folder: {error.strerror}") from None
            watch = cls(command, folder)
            stack.callback(watch._deaths.close)
            yield watch

    @property
    def steps(self) -> int:
        """The steps of all ranks, as far as they have reported them."""
        return sum(state.recording.steps for state in self.states)

    def run(self, meanwhile: Callable[[Job], None], stopping: Callable[[], object] = bool) -> None:
        command = self._command
        job = Job(command.words, self._folder.path, command.cwd, command.env)
        try:
            while self._goes_on(job) and not (command.stop and self._may_stop()):
                time.sleep(_POLL_SECONDS)
                self._poll()
                meanwhile(job)
        except BaseException:
            job.stop()
            raise
        self._poll()
        stopped = command.stop and (self._goes_on(job) or self._left_to_other_nodes())
        if stopped:
            stopping()
            job.stop()
        deadline = time.monotonic() + _LINGER_SECONDS
        while any(alive(state.pid) for state in self.states) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            meanwhile(job)
        self.code = 0 if stopped else job.process.returncode
        self._poll()
        memory_ran_out = (limits.oom_kills() or 0) > (self._oom_kills or 0)
        self._failures = {} if stopped else self._silent_deaths(memory_ran_out)
        self._outcome = Outcome(
            stopped=stopped,
            failure=f"The command {text.ending(self.code)}." if self.code else None,
            memory_ran_out=memory_ran_out,
            left_running=() if stopped else (*dict.fromkeys(self._leftovers.names),),
            no_steps=self._no_steps(),
        )

    def _silent_deaths(self, memory_ran_out: bool) -> dict[tuple[int, float], str]:
        """A process that has a later journal has replaced itself, through `exec`."""
        latest = {state.pid: state for state in sorted(self.states, key=lambda state: state.began)}
        gone = (s for s in latest.values() if not (s.exited or alive(s.pid)))
        said = {(s.pid, s.began): self._deaths.describe(s, memory_ran_out) for s in gone}
        return {key: how for key, how in said.items() if how}

    def result(self) -> Result:
        """So far, or for good once `run` has returned."""
        command, (states, fault) = self._command, self._folder.read(not self._outcome.running)
        states = [
            replace(s, failure=self._failures.get((s.pid, s.began), s.failure)) for s in states
        ]
        outcome = replace(
            self._outcome,
            fault=fault and f"The job could not be measured, and ran on: {fault}.",
            launched_here=not {"RANK", "LOCAL_RANK"} & os.environ.keys(),
        )
        seconds = round(time.monotonic() - self._began, 3)
        base = Result(
            command.name,
            "error",
            isolated=True,
            seconds=seconds,
            settings=command.settings.to_json(),
        )
        return assemble(base, states, command.settings, outcome, command.baseline)

    def _goes_on(self, job: Job) -> bool:
        """A script may end well and leave its trainer running in the background."""
        if (code := job.process.poll()) != 0:
            return code is None
        if any(alive(state.pid) and not state.exited for state in self.states):
            self._leftovers.reset()
            return True
        return self._leftovers.worth_waiting_for(job)

    def _poll(self) -> None:
        self._folder.keep()
        self.states = self._folder.states()
        for state in self.states:
            self._deaths.follow(state)

    def _may_stop(self) -> bool:
        """Once each rank that still runs has its verdict."""
        running = [state for state in self.states if not state.exited and alive(state.pid)]
        # One that has not stepped enough for a first look is a bystander, unless it has peers.
        judged = [state for state in running if state.recording.steps or state.world_size > 1]
        if not judged or not all(state.status is Status.DECIDED for state in judged):
            self._decided_at = None
            return False
        self._decided_at = self._decided_at or time.monotonic()
        settings = self._command.settings
        # Ranks on other nodes die with these, so they get all the time that a verdict can take.
        wait = (settings.max_seconds + settings.diagnose_seconds) * self._has_other_nodes(running)
        return time.monotonic() >= self._decided_at + wait

    def _left_to_other_nodes(self) -> bool:
        return self._has_other_nodes(self.states) and all(
            state.status is Status.DECIDED for state in self.states
        )

    def _has_other_nodes(self, states: Sequence[RankState]) -> bool:
        return any(state.world_size > len(states) for state in states)

    def _no_steps(self) -> str:
        names: list[str] = []
        with suppressed(OSError):
            names = read_bytes(f"{self._folder.path}/started").decode(errors="replace").splitlines()
        if not names:
            return (
                "Nothing was measured: the command started no Python that has pytest-memleak "
                f"installed. Install it in the environment that the job uses; this is "
                f"{sys.prefix}. A job that clears its environment, or runs `python -S`, hides from "
                "it too, with or without --step."
            )
        ran = f"Nothing was measured: Python ran {', '.join([*dict.fromkeys(names)][:8])}, but"
        if self._command.step:
            return f"{ran} never reached --step {self._command.step} outside compiled code."
        return (
            f"{ran} no optimizer took a step and no module was called. Say what a step is with "
            "--step MODULE:FUNCTION or --step FILE.py:LINE."
        )


def _checked_step(command: Command) -> str:
    """A file that is here is checked now. Any other may be one that the job finds elsewhere."""
    if command.step is None:
        return ""
    home, spot = instrument.Target.parse(command.step)
    file = os.path.realpath(os.path.join(command.cwd or "", home))
    if home.endswith(".py") and os.path.isfile(file):
        with suppressed(SyntaxError):  # perhaps of a newer Python, as the job's may be
            instrument.compile_with_a_mark(read_bytes(file), home, spot)
        home = file
    return f"{home}:{spot}"
