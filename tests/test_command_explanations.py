"""A watched command explains an out-of-memory error, a peak and a regression, as a test does."""

import shutil

import pytest
from harness import SUITES, Watched, marked_line, slow

SCRIPT = SUITES / "hungry.py"


@pytest.fixture
def run(tmp_path):
    shutil.copy(SCRIPT, tmp_path)

    def run(mode, *options):
        return Watched(tmp_path, *options, "python", SCRIPT.name, mode).wait()

    return run


def first_finding(done):
    finding = done.entry["findings"][0]
    return finding["kind"], finding["line"], finding["holder"]


@pytest.mark.parametrize(("mode", "step"), [("too_large", 1), ("too_large_later", 41)])
def test_a_request_that_does_not_fit_is_no_leak(run, mode, step):
    done = run(mode)
    done.assert_ended(1, "error", f"ran out of host memory in step {step}, because it doesn't fit")
    assert done.entry["findings"] == []


def test_growth_that_runs_out_of_memory_is_a_leak_with_its_line(run):
    done = run("runs_out")
    done.assert_ended(1, "leak", "ran out of host memory in step .*, because of growth")
    assert first_finding(done) == ("container", marked_line(SCRIPT, "kept"), "kept")


def test_a_limit_that_the_script_never_reached_is_named(run):
    done = run("capped")
    done.assert_ended(1, "leak", f"hungry.py:{marked_line(SCRIPT, 'limit')} .* may end this growth")


@pytest.mark.parametrize("options", [slow([]), ["--stop"]])
def test_a_peak_has_its_parts_and_its_line(run, options):
    done = run("temporary", "--set=max_peak_host_mb=500", *options)
    done.assert_ended(1, "over_peak")
    assert first_finding(done)[:2] == ("peak", marked_line(SCRIPT, "temporary"))
    parts = done.entry["ranks"][0]["breakdown_mb"]
    assert (parts["parameters"], parts["gradients"]) == pytest.approx((4, 4), abs=0.1)


@pytest.mark.slow
def test_cycles_with_the_collector_off_are_not_blamed_on_an_extension(run):
    done = run("cycles")
    assert first_finding(done) == ("python-allocation", marked_line(SCRIPT, "cycle"), None)
    assert "gc.collect()" in done.entry["findings"][0]["fix"]


@pytest.mark.slow
def test_a_rate_that_is_worse_than_the_baseline_has_its_line(run, tmp_path):
    run("clean").assert_ended(0, "pass")
    (tmp_path / "out.json").rename(tmp_path / "main.json")
    done = run("keeps", "--baseline=main.json", "--set=max_mb_per_1k=100")
    done.assert_ended(1, "regression")
    assert first_finding(done) == ("container", marked_line(SCRIPT, "kept"), "kept")
