"""Follow each test through many reports, and find where it got worse."""

import collections
import datetime
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..result import RankResult, Result
from ..support import text
from ..support.errors import MemleakError
from ..verdict import baseline
from . import files

_UNDATED = datetime.datetime.min.replace(tzinfo=datetime.timezone.utc)


class Entry(NamedTuple):
    """One report, without its samples."""

    created: datetime.datetime | None
    commit: str | None
    tests: tuple[Result, ...]


class Point(NamedTuple):
    at: int  # among the commits
    test: Result


class Mark(NamedTuple):
    at: int
    kind: str  # "step", "creep" or "change"
    figure: str  # "rate" or "peak"; a change concerns both
    said: str


@dataclass
class History:
    commits: list[Entry] = field(default_factory=list)  # the first report of each
    points: dict[str, list[Point]] = field(default_factory=lambda: collections.defaultdict(list))

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "History":
        """The shards of a commit, and its runs in a row, share a place."""
        history = cls()
        for entry in entries:
            if not (
                history.commits and entry.commit and entry.commit == history.commits[-1].commit
            ):
                history.commits.append(entry)
            for test in entry.tests:
                history.points[test.nodeid].append(Point(len(history.commits) - 1, test))
        return history

    def label(self, at: int) -> str:
        commit = self.commits[at].commit
        return text.printable(commit[:12]) if commit else f"report {at + 1:,}"

    def marks(self, nodeid: str) -> list[Mark]:
        points = [p for p in self.points[nodeid] if p.test.ranks and p.test.verdict != "error"]
        marks: list[Mark] = []
        runs = [points[:1]]  # of points that were measured alike
        for before, now in itertools.pairwise(points):
            if changed := "; ".join(baseline.differences(before.test, now.test)):
                marks.append(Mark(now.at, "change", "", f"Measured differently: {changed}."))
                runs.append([])
            runs[-1].append(now)
        for run in filter(None, runs):
            marks += (mark for figure in ("rate", "peak") for mark in self._rises(run, figure))
        return sorted(marks, key=lambda mark: mark.at)

    def _rises(self, run: Sequence[Point], figure: str) -> Iterator[Mark]:
        """Each step is over the margin by itself. Creep is, from the last step or fall on."""
        level = run[0]
        for before, now in zip(run, [*run[1:], None], strict=True):
            step = now and _worse(before, now, figure)
            if (step or not now) and (crept := _worse(level, before, figure)):
                since = (
                    f"It crept up since {self.label(level.at)}, under the margin at each commit."
                )
                yield Mark(before.at, "creep", figure, f"{since} {crept}")
            if now and step:
                yield Mark(now.at, "step", figure, step)
            if now and (step or _worse(now, level, figure)):
                level = now


def _worse(before: Point, now: Point, figure: str) -> str:
    found = (one for one in baseline.regressions(before.test, now.test) if one.figure == figure)
    return next((one.sentence(compared="") for one in found), "")


def read(
    paths: Iterable[str | os.PathLike[str]], messages: bool = False
) -> tuple[list[Entry], list[str]]:
    """Oldest first, and what is wrong with each file that could not be read."""
    entries, problems = [], []
    shared = functools.cache(json.loads)  # most tests have the same settings and environment
    for path in (file for given in paths for file in _files(Path(given))):
        try:
            report = files.read(path)
        except MemleakError as error:
            problems.append(str(error))
            continue
        tests = tuple(_slim(test, shared, messages) for test in report.tests)
        entries.append(Entry(_time(report.created), report.commit, tests))
    return sorted(entries, key=lambda entry: entry.created or _UNDATED), problems


def _files(path: Path) -> list[Path]:
    if (path / "report.json").is_file():
        return [path / "report.json"]
    return (sorted(path.glob("*.json")) if path.is_dir() else []) or [path]


def _time(said: str) -> datetime.datetime | None:
    try:
        time = datetime.datetime.fromisoformat(said.replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or _UNDATED.tzinfo).astimezone(_UNDATED.tzinfo)
    except (ValueError, OverflowError):
        return None


def _slim(test: Result, shared: Any, messages: bool) -> Result:
    return replace(
        test,
        message=test.message * messages,
        findings=(),
        checks=(),
        settings=shared(json.dumps(test.settings)),
        environment=shared(json.dumps(test.environment)),
        ranks=tuple(map(_slim_rank, test.ranks)),
    )


def _slim_rank(rank: RankResult) -> RankResult:
    judged = (s for s in rank.signals if s.name in (rank.host_signal, rank.cuda_signal))
    signals = tuple(replace(signal, steps=(), values=()) for signal in judged)
    peak = rank.step_peak and replace(rank.step_peak, parts=())
    return replace(rank, message="", notes=(), signals=signals, step_peak=peak)
