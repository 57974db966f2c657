"""Follows each test through many reports, and finds where it got worse."""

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
from ..verdict import baseline, peaks
from . import files

_UNDATED = datetime.datetime.min.replace(tzinfo=datetime.timezone.utc)


class Entry(NamedTuple):
    """One report, without its samples."""

    created: datetime.datetime | None
    commit: str | None
    tests: tuple[Result, ...]


class Point(NamedTuple):
    """One result of a test."""

    at: int  # among the commits
    test: Result


class Mark(NamedTuple):
    """A commit at which a test got worse, or was measured differently."""

    at: int
    kind: str  # "step", "creep" or "change"
    figure: str  # "rate" or "peak"; a change concerns both
    description: str


@dataclass
class History:
    """The results of each test, in the order of the commits."""

    commits: list[Entry] = field(default_factory=list)  # the first report of each
    points: dict[str, list[Point]] = field(default_factory=lambda: collections.defaultdict(list))

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "History":
        """The shards of a commit, and its runs in a row, share a place."""
        history = cls()
        for entry in entries:
            last_commit = history.commits[-1].commit if history.commits else None
            if not entry.commit or entry.commit != last_commit:
                history.commits.append(entry)
            for test in entry.tests:
                history.points[test.nodeid].append(Point(len(history.commits) - 1, test))
        return history

    def label(self, at: int) -> str:
        commit = self.commits[at].commit
        return text.short_commit(commit) if commit else f"report {at + 1:,}"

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
        """Yields a "step" where one commit rose by more than the margin.

        It yields a "creep" where several commits did so together, since the last step or fall.
        """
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
    """Returns the reports, oldest first, and what is wrong with each that could not be read."""
    entries, problems = [], []
    shared = functools.cache(json.loads)  # Most tests have the same settings and environment.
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


def _time(written: str) -> datetime.datetime | None:
    try:
        time = datetime.datetime.fromisoformat(written.replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or _UNDATED.tzinfo).astimezone(_UNDATED.tzinfo)
    except (ValueError, OverflowError):
        return None


def _slim(test: Result, shared: Any, messages: bool) -> Result:
    """Drops what a history does not show, so that thousands of reports fit in memory."""
    return replace(
        peaks.completed(test),
        message=test.message if messages else "",
        findings=(),
        checks=(),
        settings=shared(json.dumps(test.settings)),
        environment=shared(json.dumps(test.environment)),
        ranks=tuple(map(_slim_rank, test.ranks)),
    )


def _slim_rank(rank: RankResult) -> RankResult:
    peak = rank.step_peak and replace(rank.step_peak, parts=(), curve=None)
    return replace(rank.without_samples(), message="", notes=(), step_peak=peak)
