"""Wait for a test's ranks, and say what happened if one of them dies or hangs."""

import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..isolation.launcher import Launcher
from ..isolation.status import Progress, Status
from ..probes import limits
from ..settings import Settings
from ..support import text
from ..support.debug import suppressed
from ..support.unpatched import io, os, time
from .job import OUTPUT_MARK, STACK_SIGNAL, events
from .progress import ProgressLine

_EXIT_SECONDS = 30.0  # from the end of the test to the end of its process
_OUR_FRAMES = ("/_pytest/", "/pluggy/", "/pytest_memleak/", "runpy", "<string>", "contextlib.py")
# What pytest-timeout's thread method, and faulthandler_exit_on_timeout, write before they exit.
_TIMEOUT_BANNERS = {"stdout": r"\+{3,} Timeout \+{3,}$", "stderr": r"^Timeout \(\d+:\d+:[\d.]+\)!$"}


@dataclass(frozen=True)
class Ending:
    reporter: int = 0  # the rank whose reports stand for the test
    failure: str | None = None  # set if there are none to trust
    steps: int = 0
    orderly: bool = False  # every rank finished


class Supervisor:
    def __init__(self, folders: Sequence[Path], settings: Settings, line: ProgressLine) -> None:
        self._folders, self._settings, self._line = folders, settings, line
        self._statuses = [Status(folder / "status") for folder in folders]
        self._outputs = [
            (rank, io.open(folder / name, "rb"), getattr(sys, name))
            for rank, folder in enumerate(folders)
            for name in ("stdout", "stderr")
        ]
        self._in_the_test: set[object] = set()  # the outputs that are between their marks
        self._oom_kills = limits.oom_kills()

    def close(self) -> None:
        self._line.clear()
        for status in self._statuses:
            status.close()
        for _, file, _ in self._outputs:
            file.close()

    def wait(self, launcher: Launcher, pids: Sequence[int]) -> Ending:
        self._line.start()
        began = moved = time.monotonic()
        seen = self._progress()
        finished_at = None
        while True:
            codes = launcher.poll()
            now, progress = time.monotonic(), self._progress()
            done = [bool(events(folder, "done")) for folder in self._folders]
            self._pass_on_output(final=None not in codes)
            for rank, folder in enumerate(self._folders):
                if events(folder, "alone"):
                    return Ending(rank)
            dead = [rank for rank, code in enumerate(codes) if code is not None and not done[rank]]
            if dead:
                # A rank that loses a peer may abort, so an abort is the last to be blamed.
                rank = min(dead, key=lambda rank: codes[rank] == -signal.SIGABRT)
                self._pass_on_output(final=True)
                return self._death(rank, codes[rank] or 0, progress[rank])
            finished_at = (finished_at or now) if all(done) else None
            if finished_at and (None not in codes or now > finished_at + _EXIT_SECONDS):
                return Ending(orderly=True)
            if [p.steps for p in progress] != [p.steps for p in seen]:
                moved, seen = now, progress
            if not finished_at and now - moved > self._allowance(progress):
                return self._hang(pids, progress, now - moved)
            worst = max(progress, key=lambda p: p.rate if p.rate == p.rate else -1)
            self._line.show(worst.steps, worst.rate, worst.diagnosing)
            time.sleep(0.005 if finished_at or now - began < 0.5 else 0.025)

    def _progress(self) -> list[Progress]:
        return [status.read() for status in self._statuses]

    def _allowance(self, progress: Sequence[Progress]) -> float:
        seconds = self._settings.timeout * (1 if all(p.steps for p in progress) else 3)
        return seconds + self._settings.diagnose_seconds * any(p.diagnosing for p in progress)

    def _who(self, rank: int) -> str:
        return f"Rank {rank}" if self._settings.ranks else "The test's process (rank 0)"

    def _death(self, rank: int, code: int, progress: Progress) -> Ending:
        folder = self._folders[rank]
        if problems := events(folder, "problem"):
            return Ending(rank, f"{self._who(rank)} {problems[0]}")
        for name, banner in _TIMEOUT_BANNERS.items():
            if found := re.search(banner, said := tail(folder / name, 100_000), re.MULTILINE):
                stacks = said[found.start() :] if name == "stderr" else said[-10_000:]
                head = (
                    f"{self._who(rank)} hung {_when(progress)}, until the test's Timeout ended it."
                )
                return Ending(rank, f"{head}\n{stacks}", progress.steps)
        lines = [f"{self._who(rank)} {text.ending(code)} {_when(progress)}."]
        if code == -getattr(signal, "SIGKILL", 9):
            lines.append(f"  {self._who_killed()}")
        lines.append(_stack(folder))
        if not events(folder, "begin"):  # it never reached the test
            lines += [tail(folder / name, 3000) for name in ("stdout", "stderr")]
        return Ending(rank, "\n".join(filter(None, lines)), progress.steps)

    def _who_killed(self) -> str:
        before, now = self._oom_kills, limits.oom_kills()
        if before is not None and now is not None and now > before:
            return "The kernel's out-of-memory killer ended a process during this test."
        return "What sent the signal is not known." + (
            " If the test starts ranks of its own, as Lightning does with devices=2, set ranks=2."
        ) * (not self._settings.ranks)

    def _hang(self, pids: Sequence[int], progress: Sequence[Progress], seconds: float) -> Ending:
        for pid in pids if STACK_SIGNAL else ():
            with suppressed(OSError):
                os.kill(pid, STACK_SIGNAL or 0)
        deadline = time.monotonic() + 2 * bool(STACK_SIGNAL)
        while time.monotonic() < deadline and not all(map(_stack, self._folders)):
            time.sleep(0.05)
        time.sleep(0.05)  # the last of them is still being written
        stacks = [_stack(folder) for folder in self._folders]
        # A rank inside a collective is most likely waiting for one that is not.
        busy = [rank for rank, p in enumerate(progress) if not p.waiting]
        tops = {rank: "".join(stacks[rank].splitlines()[:2]) for rank in busy}
        outside = [r for r in busy if not any(p in tops[r] for p in ("/distributed", "/autograd/"))]
        suspects = outside or busy or [0]
        who = text.rank_list(suspects).capitalize() if self._settings.ranks else self._who(0)
        lines = [
            f"{who} hung {_when(progress[suspects[0]])}: no step finished in {seconds:.0f} s "
            f"(timeout={self._settings.timeout:g})."
        ]
        if not STACK_SIGNAL:
            lines.append("  This system has no signal to ask a process for its stack.")
        for rank in (
            sorted(range(len(pids)), key=lambda r: r not in suspects) if STACK_SIGNAL else ()
        ):
            lines += ["", f"Stack of rank {rank}, {_when(progress[rank])}:", stacks[rank]]
        return Ending(suspects[0], "\n".join(lines), max(p.steps for p in progress))

    def _pass_on_output(self, final: bool) -> None:
        """Show what the ranks print past pytest's capture, as with -s, while they run."""
        for rank, file, stream in self._outputs:
            lines, label = file.readlines(), b"[rank %d] " % rank * (len(self._folders) > 1)
            if lines and not final and not lines[-1].endswith(b"\n"):
                file.seek(-len(lines.pop()), io.SEEK_CUR)
            for line in lines:
                if file in self._in_the_test and (said := line.removesuffix(OUTPUT_MARK)):
                    stream.flush()
                    stream.buffer.write(label + said)
                self._in_the_test ^= {file} if line.endswith(OUTPUT_MARK) else set()
            stream.flush()


def tail(path: Path, size: int = sys.maxsize) -> str:
    with suppressed(FileNotFoundError), io.open(path, "rb") as file:
        file.seek(max(file.seek(0, io.SEEK_END) - size, 0))
        return file.read().decode(errors="replace")
    return ""


def _when(progress: Progress) -> str:
    return f"after step {progress.steps:,}" if progress.steps else "before it finished a step"


def _stack(folder: Path) -> str:
    """What faulthandler wrote, without pytest's frames, ours, or threads that have only those."""
    threads = []
    for block in tail(folder / "stacks").partition("\nExtension modules:")[0].split("\n\n"):
        lines = [
            line
            for line in block.strip().splitlines()
            if not any(part in line.replace("\\", "/") for part in _OUR_FRAMES)
        ]
        if "distributed/peers.py" not in block or "_watch" not in block:
            threads.append("\n".join(lines))
    return "\n".join(reversed([thread for thread in threads if thread]))
