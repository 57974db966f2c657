"""Runs the memory tests in the user's Python."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

from ..support import text
from .runner import Folder, quoted

_OUR_FLAGS = ("--memleak-dir", "--memleak-baseline")


def run(arguments: str, directory: str, folder: Folder) -> int:
    """Returns pytest's exit status, as a shell would give it."""
    # The last step writes the summary, so the plugin must not.
    hidden = ("GITHUB_STEP_SUMMARY", "MEMLEAK_TOKEN")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    try:
        process = subprocess.Popen(_command(arguments, folder), cwd=directory, env=environment)
    except (ValueError, OSError) as error:
        inputs = "`args` or `working-directory`"
        folder.note(f"The input {inputs} cannot be used: {quoted(error)}.", "error")
        return int(pytest.ExitCode.USAGE_ERROR)
    for number in (signal.SIGINT, signal.SIGTERM):  # The runner cancels only this process.
        signal.signal(number, lambda received, _: process.send_signal(received))
    status = process.wait()
    return status if status >= 0 else text.SHELL_SIGNAL_BASE - status


def _command(arguments: str, folder: Folder) -> list[str]:
    given = shlex.split(arguments)
    for flag in _OUR_FLAGS:
        if any(word.partition("=")[0] == flag for word in given):
            raise ValueError(f"the action sets {flag} itself")
    ours = ["--memleak-only", "--memleak-report", f"--memleak-dir={folder.report}"]
    if folder.baseline.exists():
        ours.append(f"--memleak-baseline={folder.baseline}")
    return [sys.executable, "-m", "pytest", *ours, *given]
