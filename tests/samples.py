"""Results to feed the reports with."""

import datetime
from dataclasses import replace
from pathlib import Path

from pytest_memleak.report import files
from pytest_memleak.report.model import Report
from pytest_memleak.result import Check, Finding, RankResult, Result, Signal
from pytest_memleak.settings import Settings

SCHEMA_1 = Path(__file__).parent / "data/schema-1.json"
HOSTILE = '=1+1|`<img src=x onerror=alert(1)></script>%0A,"\n::error::boom'


def result(name="test_a.py::test_a", rate=0.0, margin=0.1, peak=300.0, start=200.0, **fields):
    verdict = "leak" if rate > 5 else "pass"
    steps = tuple(range(0, 257, 8))
    values = tuple(int(2e8 + rate * 1000 * step) for step in steps)
    live = Signal("live", "bytes", rate, rate - margin, rate + margin, values[-1], steps, values)
    figures = {"confirmed": True, "steps": 256, "host_mb_per_1k": rate, "peak_host_mb": peak}
    rank = RankResult(
        0, verdict, warmup=102, host_signal="live", start_host_mb=start, signals=(live,), **figures
    )
    whole = Result(name, verdict, isolated=True, ranks=(rank,), **figures)
    defaults = {"settings": Settings().to_json(), "environment": {"torch": "2.13.0"}}
    return replace(whole, **defaults | fields)


def hostile():
    return result(
        HOSTILE,
        rate=20.0,
        message=f"grows\n```\n{HOSTILE}",
        findings=(Finding("container", "a,b.py", 3, HOSTILE, HOSTILE, HOSTILE, HOSTILE),),
        checks=(Check("same-batches", HOSTILE),),
    )


def report(*tests):
    return Report.of(tests, "abc123")


def series(folder, runs):
    """A JSON report for each list of results, a minute and a commit apart."""
    paths, start = [], datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
    for number, tests in enumerate(runs):
        created = (start + datetime.timedelta(minutes=number)).isoformat()
        paths.append(folder / f"{number}.json")
        files.write_json(replace(Report.of(tests, f"{number:07}"), created=created), paths[-1])
    return paths
