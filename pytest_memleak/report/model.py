"""The results of one run, or of several merged."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from ..result import VERDICTS, Result
from ..verdict.baseline import is_compared

SCHEMA = 1


@dataclass(frozen=True)
class Report:
    """What a JSON report holds, apart from the number of its schema."""

    tests: tuple[Result, ...]
    created: str = ""
    environment: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, tests: Iterable[Result], commit: str | None) -> Report:
        tests = tuple(replace(test, commit=test.commit or commit) for test in tests)
        # What all the tests have in common. Each also has its own.
        known = [test.environment for test in tests if test.environment] or [{}]
        shared = {k: v for k, v in known[0].items() if all(other.get(k) == v for other in known)}
        try:
            version = metadata.version("pytest-memleak")
        except metadata.PackageNotFoundError:
            version = None
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        return cls(tests, now, shared | {"pytest-memleak": version, "commit": commit})

    @property
    def commit(self) -> str | None:
        commit = self.environment.get("commit")
        return None if commit is None else str(commit)

    def by_name(self) -> dict[str, Result]:
        """Returns the results by node id, each with its commit, which a report may state once."""
        return {t.nodeid: replace(t, commit=t.commit or self.commit) for t in self.tests}

    def only(self, is_wanted: Callable[[str], bool]) -> Report:
        """Returns the report with those tests whose node ids are wanted."""
        return replace(self, tests=tuple(test for test in self.tests if is_wanted(test.nodeid)))

    def worst_first(self) -> list[Result]:
        def key(test: Result) -> tuple[bool, int, float, str]:
            rate = max(test.host_mb_per_1k or 0, test.cuda_mb_per_1k or 0)
            return not fails(test), VERDICTS.index(test.verdict), -round(rate, 1), test.nodeid

        return sorted(self.tests, key=key)

    def tally(self) -> str:
        counts = dict.fromkeys(VERDICTS, 0)
        for test in self.tests:
            counts[test.verdict] += 1
        tally = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items() if count)
        if expected := sum(test.outcome == "xfailed" for test in self.tests):
            tally += f" ({expected:,} expected to fail)"
        return tally or "no memory tests ran"


def fails(test: Result) -> bool:
    """Returns True if pytest counted it as a failure, which an expected one is not."""
    return test.outcome == "failed" if test.outcome else test.verdict not in ("pass", "skipped")


def budget(test: Result, side: str) -> float | None:
    for name in (f"max_{side}_mb_per_1k", "max_mb_per_1k"):
        value = test.settings.get(name)
        if type(value) in (int, float) or value == "inf":
            return float(str(value))  # which makes infinity of a number too large
    return None


def changes(report: Report, earlier: Report | None) -> dict[str, list[str]]:
    """Returns the tests that could not be compared with the baseline, under a label for why."""
    now, then = ({test.nodeid for test in r.tests} for r in (report, earlier or report))
    uncompared = {test.nodeid for test in report.tests if earlier and not is_compared(test)}
    return {
        "New": sorted(now - then),
        "Removed or not run": sorted(then - now),
        "Not compared (compare=False)": sorted(uncompared & then),
    }
