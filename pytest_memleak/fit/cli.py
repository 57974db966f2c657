"""Runs the trials, tells of each on standard error, and prints the answer on standard output."""

import math
from dataclasses import replace

from ..command.cli import FAILED, say
from ..command.processes import SignalRelay
from ..command.watcher import Command
from ..support import text
from ..support.errors import MemleakError
from . import trial
from .search import Search

# A job that does not evaluate at once is first tried for this share of `max_seconds`. Only the
# answer is then tried for all of it.
_SHORT_SHARE = 1 / 10
_NO_EVALUATION = (
    "No evaluation followed the training's first {}, and one may need more memory. If the job has "
    "one later, make it come sooner, or give a trial more time with --set max_seconds=N."
)


def run(command: Command, least: int, most: int) -> int:
    """Returns our exit status."""
    if not any(trial.PLACEHOLDER in word for word in command.words):
        raise MemleakError(
            "the command has no {} for the number; write it as in: "
            "pytest-memleak fit -- python train.py --batch {}"
        )
    if least > most:
        raise MemleakError(f"--min {least} is more than --max {most}")
    settings = command.settings
    # Growth is not what is asked, and a diagnosis of it would only slow the trial.
    settings = replace(
        settings, diagnose_seconds=0, max_host_mb_per_1k=math.inf, max_cuda_mb_per_1k=math.inf
    )
    command = replace(command, settings=settings)
    fate = "kept" if command.keeps_writes else "thrown away"
    where = f" on a simulated {settings.simulate}" if settings.simulate else ""
    say(
        [f"pytest-memleak: trying {text.printable(command.name)}{where}. What it writes is {fate}."]
    )
    trials = _Trials(command, Search(least, most))
    with trials.signals.caught():
        answer = trials.largest()
    if answer is None:
        say([f"Nothing fits, not even {least:,}. `pytest-memleak run` says what would help."])
        return FAILED
    if answer == most:
        say([f"Even {most:,} fits, and --max allows no larger number."])
    if not (last := trials.outcomes[answer]).is_complete:
        say([_NO_EVALUATION.format(text.plural(last.steps, "step"))])
    print(answer)
    return 0


class _Trials:
    """Runs the trials that a search asks for."""

    def __init__(self, command: Command, search: Search) -> None:
        self.outcomes: dict[int, trial.Outcome] = {}
        self.signals = SignalRelay()
        self._command, self._search = command, search

    def largest(self) -> int | None:
        seconds = self._command.settings.max_seconds
        self._narrow_down(_SHORT_SHARE * seconds)
        tried_at_length: set[int | None] = {None}
        while (answer := self._search.largest) not in tried_at_length:
            if answer is None or self.outcomes[answer].is_complete:
                break
            self._try(answer, seconds)
            tried_at_length |= {answer, *self._narrow_down(seconds)}
        return self._search.largest

    def _narrow_down(self, seconds: float) -> list[int]:
        tried = []
        while (number := self._search.next_number()) is not None:
            self._try(number, seconds)
            tried.append(number)
        return tried

    def _try(self, number: int, seconds: float) -> None:
        again = " again, for longer" if number in self.outcomes else ""
        outcome = self.outcomes[number] = trial.run(self._command, number, seconds, self.signals)
        say([f"  {number:,}{again}: {outcome.words}"])
        self._search.limit = min(self._search.limit, outcome.limit)
        self._search.add(number, outcome.peak)
