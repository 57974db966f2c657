"""Every report shows the one peak that is gated, and a run lists only what it should have run."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from harness import ONLY_OURS
from samples import report, result

import pytest_memleak
from pytest_memleak.report import files, html, markdown, table
from pytest_memleak.result import PeakPart, StepPeak
from pytest_memleak.settings import merge, parse
from pytest_memleak.verdict.baseline import review


def measured(step=None, cuda=None, line=None, rate=0.0, peak=455.0, **keywords):
    whole = result(rate=rate, peak=peak, settings=merge(parse(keywords)).to_json())
    parts = (PeakPart(line, "a.py", 3, "x = f(x)"),) if line else ()
    own = step and StepPeak("cuda" if cuda else "host", step, step, parts, 200, 20, 10)
    rank = replace(whole.ranks[0], step_peak=own, peak_cuda_mb=cuda)
    return replace(whole, ranks=(rank,), peak_cuda_mb=cuda)


@pytest.mark.parametrize(
    ("before", "now", "shown"),
    [
        (measured(100), measured(116, peak=468), ("regression", "step", 116, 16)),
        (measured(100), measured(100, peak=468), ("pass", "step", 100, 0)),
        (measured(100), measured(100, peak=800), ("regression", "process", 800, 345)),
        (measured(), measured(100, peak=468), ("pass", "process", 468, 13)),
        (measured(100), measured(100, max_peak_host_mb=999), ("pass", "process", 455, 0)),
        (measured(cuda=1000), measured(cuda=1030), ("pass", "cuda", 1030, 30)),
    ],
)
def test_the_peak_that_is_gated_is_shown(before, now, shown, tmp_path):
    test = review(before, now)
    assert (test.verdict, test.peak_of, test.peak_mb, test.peak_change_mb) == shown
    assert review(before, test) == review(None, test) == test
    cell = re.compile(rf"{shown[2]:,} (GPU|step|host)\W+(td|class|n|\W)*\+{shown[3]} \(")
    reports = report(test), report(before)
    assert cell.search(table.render(*reports, 120, "utf-8")[1])
    assert cell.search(markdown.render(*reports)) and cell.search(html.render(*reports))
    files.write_json(reports[0], tmp_path / "a.json")
    (row,) = pytest_memleak.load_history(tmp_path).itertuples()
    assert (row.peak_of, row.peak_mb, row.peak_change_mb) == shown[1:]


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        ({"cuda": 1030, "peak_tolerance": "1%"}, "regression"),
        ({"cuda": 1009, "peak_tolerance": 0, "peak_floor_mb": 8}, "regression"),
        ({"cuda": 1009, "peak_tolerance": 0}, "pass"),
        ({"cuda": 9000, "peak_tolerance": "inf"}, "pass"),
        ({"cuda": 1000, "rate": 0.8, "rate_floor_mb_per_1k": 0.5}, "regression"),
        ({"cuda": 1000, "rate": 4.0, "rate_tolerance": "inf"}, "pass"),
    ],
)
def test_the_tolerances(now, verdict):
    test = review(measured(cuda=1000), measured(**now))
    assert test.verdict == verdict
    assert ("To accept this change" in test.message.rpartition("\n")[2]) == (verdict != "pass")


def test_a_small_rise_has_its_line():
    test = review(measured(800, 1000, 700), measured(830, 1030, 730, peak_tolerance=0.01))
    assert "has added 730 MB (700 MB in the baseline)" in test.message


SUITE = """
import pytest

@pytest.mark.memleak(steps=8, max_mb_per_1k="inf", isolate=False)
def test_marked():
    pass

def test_with_the_fixture(memleak):
    pytest.skip()

def test_plain():
    assert False
"""


@pytest.mark.parametrize(
    ("arguments", "removed"),
    [
        ([], ["test_a.py::test_gone", "test_b.py::test_gone"]),
        (["test_a.py"], ["test_a.py::test_gone"]),
        (["test_a.py::test_marked"], []),
        (["-k", "marked"], []),
    ],
)
def test_only_what_was_due_is_listed_as_removed(tmp_path, arguments, removed):
    (tmp_path / "test_a.py").write_text(SUITE)
    names = "test_a.py::test_with_the_fixture", "test_a.py::test_gone", "test_b.py::test_gone"
    files.write_json(report(*map(result, names)), tmp_path / "main.json")
    options = "--memleak-only", "--memleak-baseline=main.json", "--memleak-json=out.json"
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=ONLY_OURS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert re.findall("Removed or not run: (.*)", done.stdout) == removed
    assert len(json.loads((tmp_path / "out.json").read_text())["tests"]) == 1 + bool(removed)
