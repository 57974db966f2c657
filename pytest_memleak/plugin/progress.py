"""Show a long measurement's progress on a terminal, and nowhere else."""

import contextlib
import math

import pytest

from ..support import text
from ..support.debug import suppressed
from ..support.unpatched import os, time

_QUIET_SECONDS = 2.0
_EVERY_SECONDS = 0.5


class ProgressLine:
    def __init__(self, config: pytest.Config) -> None:
        self._terminal: int | None = None
        self._due = math.inf
        self._shown = False
        capture = config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            plain = os.environ.get("CI") or os.environ.get("TERM", "dumb") == "dumb"
            if os.isatty(1) and not plain and os.environ.get("RANK", "0") == "0":
                self._terminal = os.dup(1)  # the real one, whatever is captured later

    def start(self) -> None:
        if self._terminal is not None:
            self._due = time.monotonic() + _QUIET_SECONDS

    def show(self, steps: int, rate: float, diagnosing: bool) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _EVERY_SECONDS
        line = f"step {steps:,}" if steps else "starting"
        if not math.isnan(rate):
            line += f", {text.number(rate)} MB per 1,000 steps"
        self._shown = True
        # Save the cursor, write without wrapping, and go back: pytest's line stays as it was.
        self._write(
            f"\x1b7\x1b[?7l [{'finding the cause' if diagnosing else line}]\x1b[K\x1b[?7h\x1b8"
        )

    def clear(self) -> None:
        if self._shown:
            self._write("\x1b[K")
        self._due, self._shown = math.inf, False

    def close(self) -> None:
        if self._terminal is not None:
            os.close(self._terminal)

    def _write(self, codes: str) -> None:
        assert self._terminal is not None
        with suppressed(OSError):
            os.write(self._terminal, codes.encode())
