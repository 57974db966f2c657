"""What counts as worse than the baseline, and the gate through a real run."""

import json
from dataclasses import replace

import pytest
from harness import run_pytest
from samples import result

from pytest_memleak.report.baseline import review


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [
        ({"rate": 0.0}, {"rate": 1.5}, "regression"),
        ({"rate": 0.0}, {"rate": 0.9}, "pass"),
        ({"rate": -3.0}, {"rate": 0.0}, "pass"),
        ({"rate": 0.0, "margin": 2}, {"rate": 1.5}, "pass"),
        ({"rate": 0.0}, {"rate": 1.5, "margin": 2}, "pass"),
        ({"rate": 40.0}, {"rate": 43.0, "verdict": "pass"}, "pass"),
        ({"rate": 0.0}, {"rate": 9.0}, "leak"),
        ({"peak": 300.0}, {"peak": 340.0}, "regression"),
        ({"peak": 300.0}, {"peak": 325.0}, "pass"),
        ({"peak": 50.0}, {"peak": 59.0}, "pass"),
        ({"peak": 300.0}, {"peak": 400.0, "isolated": False}, "pass"),
        ({"peak": 300.0}, {"peak": 400.0, "start": 300.0}, "pass"),  # other tests' imports
    ],
)
def test_worse(before, now, verdict):
    assert review(result(**before), result(**now)).verdict == verdict


def test_a_difference_is_named():
    before = result(environment={"torch": "2.4.0"})
    now = replace(result(), settings=before.settings | {"steps": 50})
    (check,) = review(before, now).checks
    assert "torch was 2.4.0, is 2.13.0; steps was None, is 50" in check.message
    assert not review(before, now, ["baseline-differs"]).checks


PROJECT = """
import os, pytest

@pytest.mark.memleak(steps=100, device="cpu")
@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.memleak(ranks=2))])
def test_step(memleak, ranks):
    kept, size = [], int(os.environ["SIZE"]) * (memleak.rank == memleak.world_size - 1)
    memleak(lambda: kept.append(bytes(size)))

@pytest.mark.memleak(steps=100)
def test_leak(memleak):
    kept = []
    for _ in memleak.steps():
        kept.append(bytes(10 * int(os.environ["SIZE"])))
"""


def test_a_pull_request_on_github_under_xdist(tmp_path):
    (tmp_path / "test_it.py").write_text(PROJECT)
    assert run_pytest(tmp_path, env={"SIZE": "0"}).code == 0
    summary = tmp_path / "summary"
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary), "SECRET": "hunter2"}
    # The baseline is the output too.
    arguments = "--memleak-baseline=out.json", "-p", "xdist.plugin", "-n1"
    suite = run_pytest(tmp_path, *arguments, env=env | {"SIZE": "3000"})
    suite["step[None]"].assert_failed("regression", r"rank 0 .* before, 3\.\d+ now")
    suite["step[2]"].assert_failed("regression", r"rank 1 .* before, 3\.\d+ now")
    assert "\n::error file=test_it.py,line=14," in suite.stdout
    assert "3 of 3 tests failed" in summary.read_text("utf-8")
    stored = (tmp_path / "out.json").read_text()
    assert "hunter2" not in stored
    assert {"torch", "allocator", "commit"} <= json.loads(stored)["environment"].keys()
    assert suite["step[2]"].entry["environment"]["threads"] == 1
