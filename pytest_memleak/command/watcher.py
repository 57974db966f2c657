"""Runs a command to its end, or to its verdict, and follows what its ranks write."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..result import Result
from ..settings import Settings
from ..steps import instrument
from ..support import debug, keywords, text
from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import read_bytes, temporary_folder, time
from ..verdict.conclude import conclude
from . import faults, quiet_stop
from .assemble import STILL_RUNNING, Outcome, assemble
from .deaths import Deaths
from .folder import JobFolder
from .journal import Instructions, RankState, Status
from .leftovers import Leftovers
from .outside import Outside
from .processes import JobProcesses, is_alive
from .surroundings import Surroundings

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 5.0  # for ranks that outlive a script which a signal has ended
# The keywords that choose how ranks are started, which a command does by itself.
_REFUSED = ("ranks", "isolate", "device", "backend", "timeout")


@dataclass(frozen=True)
class Command:
    """A command to be watched, and how."""

    words: Sequence[str]
    name: str
    settings: Settings
    root: Path  # Findings name files relative to this.
    stop: bool = False
    step: str | None = None
    cwd: Any = None
    env: Mapping[str, str] | None = None
    baseline: Result | None = None
    keeps_writes: bool = False  # on a simulated GPU, or in a trial
    is_a_trial: bool = False  # of `fit`


def refuse_launch_keywords(keywords: Mapping[str, object]) -> None:
    for name in keywords.keys() & _REFUSED:
        raise MemleakError(f"{name} cannot be set: the command starts its own processes")


class Watcher:
    """Watches one command from outside. Inside `prepared`, call `run`, and then `result`.

    While `run` is under way, `states` and `result` tell how far the job has come.
    """

    def __init__(self, command: Command, folder: JobFolder, surroundings: Surroundings) -> None:
        self.exit_code = 0  # the command's own, or 0 if we ended it
        self.states: list[RankState] = []  # Those of running ranks are without their samples.
        self._command, self._folder, self._surroundings = command, folder, surroundings
        self._began = time.monotonic()
        self._outside: Outside | None = None  # once the job has been started
        self._decided_at: float | None = None
        self._deaths, self._leftovers = Deaths(), Leftovers(command.settings.max_seconds)
        self._failures: dict[tuple[int, float], str] = {}  # by a rank's pid and start
        self._outcome = Outcome(running=True, no_steps=STILL_RUNNING)

    @classmethod
    @contextlib.contextmanager
    def prepared(cls, command: Command) -> Iterator["Watcher"]:
        debug.check_writable()
        instructions = Instructions(
            command.settings.to_json(),
            str(command.root),
            command.stop,
            command.baseline,
            keywords.are_spelled_for_the_command_line(),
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
                path = os.path.abspath(stack.enter_context(made))
                folder = JobFolder(path, files, functools.partial(_has_passed, command.settings))
            except OSError as error:
                raise MemleakError(f"cannot write a temporary folder: {error.strerror}") from None
            surroundings = Surroundings(command.env)
            if command.settings.simulate or command.is_a_trial:
                made_for = command.settings.simulate, command.env, path, command.keeps_writes
                surroundings = stack.enter_context(Surroundings.without_consequences(*made_for))
            watcher = cls(command, folder, surroundings)
            stack.callback(watcher._close)
            yield watcher

    @property
    def steps(self) -> int:
        """The steps of all ranks, as far as they have reported them."""
        return sum(state.recording.steps for state in self.states)

    def run(
        self,
        meanwhile: Callable[[JobProcesses], None],
        before_stopping: Callable[[], None] = lambda: None,
        until: Callable[[Sequence[RankState]], bool] = lambda states: False,
        output: int | None = None,
    ) -> None:
        """Starts the job, and calls `meanwhile` again and again until the job is over.

        The job is ended once `until` returns True. A descriptor for its `output` replaces ours.
        """
        command, (env, simulation, writes) = self._command, self._surroundings
        job = JobProcesses(command.words, self._folder.path, command.cwd, env, writes, output)
        is_enough = False
        try:
            gpus = simulation.ledger if simulation else None
            self._outside = Outside(job, self._folder.path, command.root, gpus)
            while self._goes_on(job) and not (command.stop and self._may_stop()):
                if is_enough := not job.was_signalled and until(self.states):
                    break
                time.sleep(_POLL_SECONDS)
                self._poll()
                meanwhile(job)
        except BaseException:
            job.stop()
            raise
        self._poll()
        may_stop = command.stop or is_enough
        is_stopped = may_stop and (self._goes_on(job) or self._was_stopped_elsewhere())
        if is_stopped:
            debug.log("every rank has its verdict, so the job is ended")
            before_stopping()
            with suppressed(OSError):
                Path(self._folder.path, quiet_stop.MARK).touch()
            job.stop()
        deadline = time.monotonic() + _LINGER_SECONDS
        while any(is_alive(state.pid) for state in self.states) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            meanwhile(job)
        self.exit_code = 0 if is_stopped else job.process.returncode
        self._note_the_outcome(is_stopped, job.process.pid)

    def _close(self) -> None:
        self._deaths.close()
        if self._outside:
            self._outside.close()

    def _note_the_outcome(self, is_stopped: bool, pid: int) -> None:
        assert self._outside
        self._poll(is_the_last=True)
        self._failures = {} if is_stopped else self._silent_deaths(self._outside.memory_ran_out)
        deaths = {dead: how for (dead, _), how in self._failures.items()}
        if self.exit_code < 0 and (pid in deaths or not deaths):
            deaths[pid] = text.ending(self.exit_code)
        self._outcome = Outcome(
            stopped=is_stopped,
            failure=f"The command {text.ending(self.exit_code)}." if self.exit_code else None,
            death=None if is_stopped else self._outside.first_death(deaths),
            left_running=() if is_stopped else (*dict.fromkeys(self._leftovers.names),),
            no_steps=self._no_steps(),
        )
        debug.log(f"the job is over, with {self._outcome} and the deaths {self._failures}")

    def _silent_deaths(self, memory_ran_out: bool) -> dict[tuple[int, float], str]:
        """Returns how each rank died whose journal is unfinished."""
        # A process that has a later journal has replaced itself, through `exec`.
        latest = {state.pid: state for state in sorted(self.states, key=lambda state: state.began)}
        gone = (s for s in latest.values() if not (s.exited or is_alive(s.pid)))
        deaths = {(s.pid, s.began): self._deaths.describe(s, memory_ran_out) for s in gone}
        return {key: how for key, how in deaths.items() if how}

    def result(self) -> Result:
        """Returns the result so far, which is final once `run` has returned."""
        command, (states, fault) = self._command, self._folder.read(not self._outcome.running)
        states = [
            replace(s, failure=self._failures.get((s.pid, s.began), s.failure)) for s in states
        ]
        assert self._outside
        outcome = replace(
            self._outcome,
            dropped=self._folder.dropped,
            holders=self._outside.holders_of_drivers(),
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
        if outcome.running:
            base = replace(base, unfinished=self._outside.unfinished(states))
        timeline = self._outside.timeline
        result = assemble(base, states, command.settings, outcome, timeline, command.baseline)
        return self._reviewed(result)

    def review_as_a_pass(self, result: Result) -> Result:
        """Returns what the simulation would say if nothing else were wrong with the result."""
        return self._reviewed(replace(result, verdict="pass", message="", simulated=None))

    @property
    def has_failed(self) -> bool:
        """Whether the command or one of its ranks has, once `run` has returned."""
        have_raised = any(state.failure for state in self.states) and not self._outcome.stopped
        return bool(self.exit_code or self._failures or have_raised)

    def _reviewed(self, result: Result) -> Result:
        command, simulation = self._command, self._surroundings.simulation
        return simulation.review(result, command.settings, command.root) if simulation else result

    @property
    def resident(self) -> int:
        """The bytes of all the job's processes, at the last reading."""
        return self._outside.resident if self._outside else 0

    def _goes_on(self, job: JobProcesses) -> bool:
        """A script may end well and leave its trainer running in the background."""
        if (code := job.process.poll()) != 0:
            return code is None
        if any(is_alive(state.pid) and not state.exited for state in self.states):
            self._leftovers.start_over()
            return True
        return self._leftovers.are_worth_waiting_for(job)

    def _poll(self, is_the_last: bool = False) -> None:
        self._folder.keep()
        self.states = self._folder.states()
        for state in self.states:
            self._deaths.follow(state)
        if self._outside:
            # The job must outlast any fault in reading it.
            with suppressed(Exception):
                self._outside.poll(self.states, is_the_last)

    def _may_stop(self) -> bool:
        """Returns True once each rank that still runs has its verdict."""
        running = [state for state in self.states if not state.exited and is_alive(state.pid)]
        # One that has not stepped enough for a first look is a bystander, unless it has peers.
        judged = [state for state in running if state.recording.steps or state.world_size > 1]
        if not judged or not all(state.status is Status.DECIDED for state in judged):
            self._decided_at = None
            return False
        self._decided_at = self._decided_at or time.monotonic()
        if not _has_other_nodes(running):
            return True
        # Ranks on other nodes die with these, so they get all the time that a verdict can take.
        wait = self._command.settings.max_seconds + self._command.settings.diagnose_seconds
        return time.monotonic() >= self._decided_at + wait

    def _was_stopped_elsewhere(self) -> bool:
        """Returns True if the job may have ended because another node's watcher stopped it."""
        are_decided = all(state.status is Status.DECIDED for state in self.states)
        return are_decided and _has_other_nodes(self.states)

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


def _has_passed(settings: Settings, state: RankState) -> bool:
    return not state.failure and conclude(state.recording, settings).result.verdict == "pass"


def _has_other_nodes(states: Sequence[RankState]) -> bool:
    return any(state.world_size > len(states) for state in states)


def _checked_step(command: Command) -> str:
    """Returns `--step` for the ranks. A file that it names is checked now, if it is here."""
    if command.step is None:
        return ""
    where, what = instrument.Target.parse(command.step)
    file = os.path.realpath(os.path.join(command.cwd or "", where))
    if where.endswith(".py") and os.path.isfile(file):
        with suppressed(SyntaxError):  # The job may run on a newer Python.
            instrument.compile_with_a_mark(read_bytes(file), where, what)
        where = file
    return f"{where}:{what}"
