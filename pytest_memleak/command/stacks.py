"""Asks py-spy which line a rank runs while its memory climbs, so that a kill can name that line.

py-spy reads the process's memory from outside, and does not pause it.
"""

import re
import shutil
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ..phase_log import SourceLine
from ..probes.job import Reading
from ..support.debug import suppressed
from ..support.unpatched import json, os, subprocess, time
from ..timeline import Track
from ..tracing import ownership, source

_RISE_BYTES, _RISE_SHARE = 32_000_000, 0.05  # since the last look
_FIRST_SECONDS, _TIME_SHARE = 2.0, 0.002  # that the looks may take
_TIMEOUT_SECONDS = 2.0
_FRESH_SECONDS = 3.0  # before a process's last reading
_STANDARD_LIBRARY = re.compile(r"/lib/python3\.\d+t?/")  # of any Python, not only of ours


class _Look(NamedTuple):
    time: float
    resident: int
    place: ownership.Place | None


class Stacks:
    """Keeps the last line of the user's that each rank was seen running."""

    def __init__(self, root: Path) -> None:
        folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        self._program, self._root = shutil.which("py-spy", path=folders), root
        self._looks: dict[int, _Look] = {}
        self._began, self._spent = time.monotonic(), 0.0

    def follow(self, readings: Sequence[Reading], ranks: Collection[int]) -> None:
        self._looks = {pid: look for pid, look in self._looks.items() if pid in ranks}
        for reading in (reading for reading in readings if reading.pid in ranks):
            last = self._looks.setdefault(reading.pid, _Look(0, reading.resident, None))
            began = time.monotonic()
            has_time = self._spent < _FIRST_SECONDS + _TIME_SHARE * (began - self._began)
            rise = reading.resident - last.resident
            if self._program and has_time and rise > max(_RISE_BYTES, _RISE_SHARE * last.resident):
                place = self._place(self._program, reading.pid)
                self._looks[reading.pid] = _Look(time.time(), reading.resident, place)
                if last.place and not place:  # It may have been killed just now.
                    self._looks[reading.pid] = last._replace(resident=reading.resident)
                self._spent += time.monotonic() - began

    def line_of(self, track: Track) -> SourceLine | None:
        """Returns the line, if it was seen shortly before the process's last reading."""
        look = self._looks.get(track.pid)
        if look and look.place and look.time >= track.times[-1] - _FRESH_SECONDS:
            return source.shown_line(look.place, self._root)
        return None

    def _place(self, program: str, pid: int) -> ownership.Place | None:
        with suppressed(OSError, ValueError, LookupError, subprocess.SubprocessError):
            command = [program, "dump", "--nonblocking", "--json", f"--pid={pid}"]
            done = subprocess.run(
                command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True
            )
            threads = sorted(
                json.loads(done.stdout), key=lambda t: t["thread_name"] != "MainThread"
            )
            for frame in (frame for thread in threads for frame in thread["frames"]):
                file = frame["filename"]
                if ownership.is_user_file(file) and not _STANDARD_LIBRARY.search(file):
                    return file, frame["line"]
        return None
