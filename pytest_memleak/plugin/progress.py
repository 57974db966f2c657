"""Shows a long measurement's progress on a terminal, and nowhere else."""

import contextlib
import math

import pytest

from ..support import text
from ..support.debug import suppressed
from ..support.unpatched import os, time

# A test that is over sooner than this shows nothing.
_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_ERASE_TO_THE_RIGHT = "\x1b[K"


class ProgressLine:
    """A note to the right of pytest's own output, which shows from `start` to `clear`."""

    def __init__(self, config: pytest.Config) -> None:
        self._terminal: int | None = None  # a descriptor
        self._due = math.inf
        self._shown = False
        capture = config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            is_plain = os.environ.get("CI") or os.environ.get("TERM", "dumb") == "dumb"
            if os.isatty(1) and not is_plain and os.environ.get("RANK", "0") == "0":
                self._terminal = os.dup(1)  # A copy stays the terminal when 1 is captured.

    def start(self) -> None:
        if self._terminal is not None:
            self._due = time.monotonic() + _QUIET_SECONDS

    def show(self, steps: int, rate: float, diagnosing: bool) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REFRESH_SECONDS
        self._shown = True
        note = f" [{_describe(steps, rate, diagnosing)}]{_ERASE_TO_THE_RIGHT}"
        self._write(f"{_SAVE_CURSOR}{_WRAP_OFF}{note}{_WRAP_ON}{_RESTORE_CURSOR}")

    def clear(self) -> None:
        if self._shown:
            self._write(_ERASE_TO_THE_RIGHT)
        self._due, self._shown = math.inf, False

    def close(self) -> None:
        if self._terminal is not None:
            os.close(self._terminal)

    def _write(self, codes: str) -> None:
        assert self._terminal is not None
        with suppressed(OSError):
            os.write(self._terminal, codes.encode())


def _describe(steps: int, rate: float, diagnosing: bool) -> str:
    if diagnosing:
        return "finding the cause"
    position = f"step {steps:,}" if steps else "starting"
    if math.isnan(rate):
        return position
    return f"{position}, {text.number(rate)} MB per 1,000 steps"
