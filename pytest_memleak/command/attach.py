"""`pytest-memleak attach`: reads a running job from outside for a while, and judges its growth."""

import shlex

import psutil

from ..probes import process
from ..result import Result
from ..support import text
from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import os, time
from ..verdict import attached
from . import cli
from .clock import Recorder
from .names import script_name
from .processes import is_alive

_READINGS = 200  # in all, as far as that leaves the shortest wait between two
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 1.0


def run(
    pid: int,
    seconds: float,
    hours: float,
    limit_mb: float | None,
    name: str | None,
    reports: cli.ReportFiles,
) -> int:
    """Measures for `seconds`, or until Ctrl-C or the job's end. It returns our exit status."""
    words = _command_of(pid)
    name, recorder = name or script_name(words).partition(" ")[0], Recorder(pid)
    cli.say(
        [f"pytest-memleak: reading {text.printable(name)} (pid {pid}) for {seconds:g} seconds."]
    )
    began = time.monotonic()
    wait = min(max(seconds / _READINGS, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)
    with suppressed(KeyboardInterrupt):
        recorder.read()
        while recorder.latest and time.monotonic() < began + seconds:
            time.sleep(wait)
            recorder.read_if_due()
    recorder.reader.close()
    job = attached.Job(
        recorder.timeline,
        recorder.reader.gpu_rooms,
        recorder.reader.unread_gpus,
        has_ended=not recorder.latest,
        killed_for_memory=next(iter(recorder.killed_for_memory), None),
        next_time=f"pytest-memleak run -- {_without_arguments(words)}",
    )
    base = Result(name, "error", isolated=True, seconds=round(time.monotonic() - began, 3))
    result = attached.judge(base, job, hours, limit_mb)
    return cli.report_the_end(reports.report_of(result), reports, with_the_table=False)


def _command_of(pid: int) -> list[str]:
    """Returns a process's command line, once it is clear that its memory can be read."""
    try:
        if pid <= 0 or not psutil.pid_exists(pid):
            raise MemleakError(f"there is no process {pid}; it may have ended")
        with suppressed(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            process.Process(pid).status()
            if words := [word for word in process.command(pid) if word]:
                return words
    except (PermissionError, psutil.AccessDenied):
        raise MemleakError(
            f"the memory of process {pid} may not be read; run this as the job's user, or as root"
        ) from None
    except OverflowError:
        raise MemleakError(f"there is no process {pid}") from None
    if is_alive(pid):
        raise MemleakError(f"process {pid} has no memory of its own that could be read")
    raise MemleakError(f"process {pid} has ended, or is hidden from this user")


def _without_arguments(words: list[str]) -> str:
    """Returns a command up to its script. What follows may hold secrets, and reports get shared."""
    script = script_name(words)
    program = os.path.basename(words[0].partition(" ")[0])
    last = next((n for n, word in enumerate(words) if os.path.basename(word) == script), 0)
    shown = [
        program,
        *(["-m"] if words[last - 1 : last] == ["-m"] else []),
        *words[last:][: bool(last)],
    ]
    is_whole = len(shown) == len(words) and " " not in words[0]
    return shlex.join(shown) + ("" if is_whole else " ARGUMENTS...")
