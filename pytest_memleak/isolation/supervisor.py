"""Waits for a test's ranks, and says what happened if one of them dies or hangs."""

import math
import re
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..probes import limits
from ..settings import Settings
from ..support import debug, text
from ..support.unpatched import io, os, time
from .folder import (
    OUTPUT_MARK,
    STACK_SIGNAL,
    STREAMS,
    Event,
    ProgressFile,
    RankFolder,
    RankProgress,
    tail,
)
from .launcher import Launcher

# A rank that has finished its test gets this long to exit.
_EXIT_SECONDS = 30.0
# Before its first step a rank imports, collects and sets up, so it gets this many timeouts.
_TIMEOUTS_FOR_THE_FIRST_STEP = 3
# Many tests are over within half a second. So the ranks are polled often at first, and at the end.
_SHORT_TEST_SECONDS = 0.5
_FAST_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.005, 0.025
# The ranks of a hung test get this long to write their stacks.
_STACKS_SECONDS, _STACKS_POLL_SECONDS = 2.0, 0.05

# How much of a dead rank's output is searched, and how much of it is shown.
_SEARCHED_BYTES, _SHOWN_STACK_CHARACTERS, _SHOWN_START_BYTES = 100_000, 10_000, 3000
# What pytest-timeout's thread method, and faulthandler_exit_on_timeout, write before they exit.
_PYTEST_TIMEOUT_BANNER = re.compile(r"\+{3,} Timeout \+{3,}$", re.MULTILINE)
_FAULTHANDLER_BANNER = re.compile(r"^Timeout \(\d+:\d+:[\d.]+\)!$", re.MULTILINE)
_HIDDEN_FRAMES = ("/_pytest/", "/pluggy/", "/pytest_memleak/", "runpy", "<string>", "contextlib.py")
# A rank whose innermost frame is in one of these is most likely in a collective.
_COLLECTIVE_FRAMES = ("/distributed", "/autograd/")


@dataclass(frozen=True)
class WaitResult:
    """How the ranks of one attempt ended."""

    rank: int = 0  # the rank whose reports stand for the test, or that is to blame
    failure: str | None = None  # set if there are no reports to trust
    steps: int = 0  # taken before that failure
    all_finished: bool = False


class Supervisor:
    """Watches the ranks of one attempt. Make it before they start, then `wait` and `close`."""

    def __init__(self, folders: Sequence[RankFolder], settings: Settings) -> None:
        self._folders, self._settings = folders, settings
        self._progress_files = [ProgressFile(folder) for folder in folders]
        self._relays = [
            _OutputRelay(folder, stream, f"[rank {rank}] " if len(folders) > 1 else "")
            for rank, folder in enumerate(folders)
            for stream in STREAMS
        ]
        self._oom_kills_before = limits.kills(limits.kills_file())

    def close(self) -> None:
        for file in self._progress_files:
            file.close()
        for relay in self._relays:
            relay.close()

    def wait(
        self, launcher: Launcher, pids: Sequence[int], show: Callable[[int, float, bool], None]
    ) -> WaitResult:
        """Waits until all ranks have finished, or one of them gives up, dies or hangs.

        `show` is called now and then with the progress of the rank that grows fastest.
        """
        began = last_step_at = time.monotonic()
        last_steps = [0] * len(pids)
        while True:
            # The codes are read first. A rank that has exited has then posted all that it will.
            codes = launcher.poll()
            unfinished = [r for r, f in enumerate(self._folders) if not f.events(Event.FINISHED)]
            now, progress = time.monotonic(), [file.read() for file in self._progress_files]
            self._relay_output(final=None not in codes)
            if not unfinished:
                return self._wait_for_exits(launcher)
            if early_end := self._early_end(codes, unfinished, progress):
                return early_end
            if (steps := [rank.steps for rank in progress]) != last_steps:
                last_step_at, last_steps = now, steps
            if now - last_step_at > self._seconds_allowed(progress):
                return self._explain_hang(pids, progress, now - last_step_at)
            worst = max(progress, key=lambda rank: -1 if math.isnan(rank.rate) else rank.rate)
            show(worst.steps, worst.rate, worst.diagnosing)
            is_young = now - began < _SHORT_TEST_SECONDS
            time.sleep(_FAST_POLL_SECONDS if is_young else _SLOW_POLL_SECONDS)

    def _wait_for_exits(self, launcher: Launcher) -> WaitResult:
        deadline = time.monotonic() + _EXIT_SECONDS
        while None in launcher.poll() and time.monotonic() < deadline:
            self._relay_output(final=False)
            time.sleep(_FAST_POLL_SECONDS)
        self._relay_output(final=True)
        return WaitResult(all_finished=True)

    def _early_end(
        self, codes: Sequence[int | None], unfinished: list[int], progress: list[RankProgress]
    ) -> WaitResult | None:
        """Returns a result if a rank has given up on the others, or has died."""
        for rank in unfinished:
            if self._folders[rank].events(Event.FINISHED_ALONE):
                debug.log(f"rank {rank} finished without the others; its reports stand")
                return WaitResult(rank)
        dead = {rank: code for rank in unfinished if (code := codes[rank]) is not None}
        if not dead:
            return None
        # A rank that loses a peer may abort, so an abort is the last to be blamed.
        rank = min(dead, key=lambda rank: dead[rank] == -signal.SIGABRT)
        debug.log(f"ranks died with the codes {dead}; rank {rank} is blamed")
        self._relay_output(final=True)
        failure = self._explain_death(rank, dead[rank], progress[rank])
        return WaitResult(rank, failure, progress[rank].steps)

    def _seconds_allowed(self, progress: Sequence[RankProgress]) -> float:
        """Returns how long the ranks may go without finishing a step."""
        seconds = self._settings.timeout
        if not all(rank.steps for rank in progress):
            seconds *= _TIMEOUTS_FOR_THE_FIRST_STEP
        if any(rank.diagnosing for rank in progress):
            seconds += self._settings.diagnose_seconds
        return seconds

    def _relay_output(self, final: bool) -> None:
        for relay in self._relays:
            relay.pass_on(final)

    def _subject(self, ranks: Sequence[int]) -> str:
        if self._settings.ranks:
            return text.rank_list(ranks).capitalize()
        return "The test's process (rank 0)"

    def _explain_death(self, rank: int, code: int, progress: RankProgress) -> str:
        folder, subject = self._folders[rank], self._subject([rank])
        if reasons := folder.events(Event.NOT_COLLECTED):
            return f"{subject} {reasons[0]}"
        if stacks := _stacks_of_a_timeout(folder):
            return f"{subject} hung {_when(progress)}, until the test's Timeout ended it.\n{stacks}"
        lines = [f"{subject} {text.ending(code)} {_when(progress)}."]
        if sys.platform != "win32" and code == -signal.SIGKILL:
            lines.append(f"  {self._explain_sigkill()}")
        lines.append(_stacks(folder))
        if not folder.events(Event.STARTED):
            lines += [tail(folder.uncaptured(stream), _SHOWN_START_BYTES) for stream in STREAMS]
        return "\n".join(filter(None, lines))

    def _explain_sigkill(self) -> str:
        before, now = self._oom_kills_before, limits.kills(limits.kills_file())
        if before is not None and now is not None and now > before:
            return "The kernel's out-of-memory killer ended a process during this test."
        if self._settings.ranks:
            return "What sent the signal is not known."
        return (
            "What sent the signal is not known. If the test starts ranks of its own, as Lightning "
            "does with devices=2, set ranks=2."
        )

    def _explain_hang(
        self, pids: Sequence[int], progress: Sequence[RankProgress], seconds: float
    ) -> WaitResult:
        stacks = self._request_stacks(pids)
        hung = _hung_ranks(progress, stacks)
        debug.log(f"no step in {seconds:.0f} s; the ranks {hung} are blamed, of {progress}")
        limit = f"timeout={self._settings.timeout:g}"
        if not all(rank.steps for rank in progress):
            limit += f"; the first step gets {_TIMEOUTS_FOR_THE_FIRST_STEP} times as long"
        lines = [
            f"{self._subject(hung)} hung {_when(progress[hung[0]])}: no step finished in "
            f"{seconds:.0f} s ({limit})."
        ]
        if STACK_SIGNAL is None:
            lines.append("  This system has no signal to ask a process for its stack.")
        else:
            for rank in sorted(range(len(pids)), key=lambda rank: rank not in hung):
                lines += ["", f"Stack of rank {rank}, {_when(progress[rank])}:", stacks[rank]]
        return WaitResult(hung[0], "\n".join(lines), max(rank.steps for rank in progress))

    def _request_stacks(self, pids: Sequence[int]) -> list[str]:
        if STACK_SIGNAL is not None:
            for pid in pids:
                with debug.suppressed(OSError):
                    os.kill(pid, STACK_SIGNAL)
            deadline = time.monotonic() + _STACKS_SECONDS
            while time.monotonic() < deadline and not all(map(_stacks, self._folders)):
                time.sleep(_STACKS_POLL_SECONDS)
            time.sleep(_STACKS_POLL_SECONDS)  # The last rank may still be writing.
        return [_stacks(folder) for folder in self._folders]


class _OutputRelay:
    """Shows what a test prints past pytest's capture, as with -s, while its rank runs."""

    def __init__(self, folder: RankFolder, stream: str, label: str) -> None:
        self._source = io.open(folder.uncaptured(stream), "rb")
        self._target = getattr(sys, stream)
        self._label = label.encode()
        self._between_marks = False

    def pass_on(self, final: bool) -> None:
        """Copies the new lines. An unfinished line waits for its end, unless this is `final`."""
        lines = self._source.readlines()
        if lines and not final and not lines[-1].endswith(b"\n"):
            self._source.seek(-len(lines.pop()), io.SEEK_CUR)
        for line in lines:
            output = line.removesuffix(OUTPUT_MARK)
            if self._between_marks and output:
                self._target.flush()
                self._target.buffer.write(self._label + output)
            if line.endswith(OUTPUT_MARK):
                self._between_marks = not self._between_marks
        self._target.flush()

    def close(self) -> None:
        self._source.close()


def _hung_ranks(progress: Sequence[RankProgress], stacks: Sequence[str]) -> list[int]:
    """Returns the ranks that hold up the others, which wait for them in a vote or a collective."""

    def in_a_collective(rank: int) -> bool:
        heading_and_innermost_frame = "".join(stacks[rank].splitlines()[:2])
        return any(part in heading_and_innermost_frame for part in _COLLECTIVE_FRAMES)

    busy = [rank for rank, state in enumerate(progress) if not state.waiting]
    return [rank for rank in busy if not in_a_collective(rank)] or busy or [0]


def _when(progress: RankProgress) -> str:
    return f"after step {progress.steps:,}" if progress.steps else "before finishing a step"


def _stacks_of_a_timeout(folder: RankFolder) -> str | None:
    """Returns what another plugin's timeout wrote as it ended the rank, if one did."""
    stdout, stderr = (tail(folder.uncaptured(stream), _SEARCHED_BYTES) for stream in STREAMS)
    if _PYTEST_TIMEOUT_BANNER.search(stdout):
        return stdout[-_SHOWN_STACK_CHARACTERS:]
    banner = _FAULTHANDLER_BANNER.search(stderr)
    return stderr[banner.start() :] if banner else None


def _stacks(folder: RankFolder) -> str:
    """Returns what faulthandler wrote, main thread first, without pytest's frames or ours."""
    threads = []
    for block in tail(folder.stacks_file).partition("\nExtension modules:")[0].split("\n\n"):
        is_our_thread = "distributed/peers.py" in block and "_watch" in block
        frames = [
            line
            for line in block.strip().splitlines()
            if not any(part in line.replace("\\", "/") for part in _HIDDEN_FRAMES)
        ]
        if frames and not is_our_thread:
            threads.append("\n".join(frames))
    return "\n".join(reversed(threads))
