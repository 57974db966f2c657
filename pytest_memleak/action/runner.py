"""Writes to the runner's log and files, and keeps what one step leaves for the next."""

import os
from pathlib import Path
from typing import Literal

from ..report import markdown
from ..support import text

Level = Literal["notice", "warning", "error"]
_MAX_QUOTED = 400


class Folder:
    """The files of one use of the action. The folder is new, so no earlier report is in it."""

    def __init__(self, path: str) -> None:
        self.baseline = Path(path, "baseline.json")
        self.report = Path(path, "report")
        self._notes = Path(path, "notes.md")

    def note(self, sentence: str, level: Level | None = None) -> None:
        """Logs a sentence, and keeps it for the summary. Others' text in it must be `quoted`."""
        log(sentence, level)
        _append(self._notes, sentence + "\n")

    def notes(self) -> list[str]:
        return self._notes.read_text("utf-8").splitlines() if self._notes.exists() else []


def quoted(words: object) -> str:
    """Returns a code span of one line, inside which nothing is markup, a link or a mention."""
    return markdown.code(text.printable(str(words))[:_MAX_QUOTED])


def log(sentence: str, level: Level | None = None) -> None:
    # The runner obeys its older form of command, ##[name], anywhere in a line.
    line = text.encodable(text.printable(sentence), "ascii").replace("##[", "## [")
    print(f"::{level}::{line.replace('%', '%25')}" if level else f"memleak: {line}", flush=True)


def set_output(name: str, value: object) -> None:
    _append(Path(os.environ["GITHUB_OUTPUT"]), f"{name}={value}\n")


def write_summary(markdown: str) -> None:
    try:
        _append(Path(os.environ["GITHUB_STEP_SUMMARY"]), markdown)
    except OSError as error:
        log(f"The step summary cannot be written: {error.strerror}.", "warning")


def _append(path: Path, content: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(content)
