"""--memleak-all on a suite without markers."""

import pytest
from harness import SUITES, marked_line, run_pytest

ASYNC = ("-ppytest_asyncio.plugin", "-panyio.pytest_plugin")
ALL = ("--memleak-all", "--memleak-set=max_steps=300", "--memleak-set=max_seconds=10", *ASYNC)


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("unmarked", *ALL, "-k", "not python")


def test_bodies_are_measured(suite):
    suite["clean"].assert_passed()
    for name in ("leaks", "async_leaks", "unittest_leaks"):
        suite[name].assert_failed("leak")
        assert suite[name].entry["host_mb_per_1k"] == pytest.approx(20.4, rel=0.05)
        assert suite[name].entry["step_is"] == "a run of the test's body"
    assert suite["leaks"].entry["findings"][0]["line"] == marked_line(
        SUITES / "unmarked.py", "unmarked"
    )
    assert suite["clean"].properties["memleak_verdict"] == "pass"


@pytest.mark.parametrize(
    "name",
    [
        *("patches", "finalizes", "makes_a_folder", "counts_calls_afterwards"),
        *("fills_its_fixtures", "is_captured", "fills_its_instance", "unittest_sets_up"),
    ],
)
def test_each_run_has_fresh_fixtures(suite, name):
    suite[name].assert_passed()


def test_a_fixture_that_outlasts_the_test_can_leak(suite):
    suite["fills_a_lasting_fixture"].assert_failed("leak")
    assert suite["fills_a_lasting_fixture"].entry["findings"][0]["holder"] == "lasting"


@pytest.mark.slow
def test_our_tracing_is_not_the_tests_time(run_suite):
    suite = run_suite("unmarked", "--memleak-all", "--memleak-set=max_steps=300", "-k", "python")
    suite["leaks_in_plain_python"].assert_failed("leak")
    assert suite["leaks_in_plain_python"].entry["findings"][0]["holder"] == "kept"


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("makes_a_folder_for_good", "cannot be repeated: FileExistsError"),
        ("needs_the_test_before", "cannot be repeated: AssertionError"),
        ("slow", "Not measured, as it is too slow: 256 runs would take about"),
    ],
)
def test_a_test_that_cannot_be_measured_keeps_its_outcome(suite, name, why):
    assert (suite[name].outcome, suite[name].verdict) == ("passed", "skipped")
    assert why in suite[name].entry["message"]


def test_other_outcomes_and_the_count(suite):
    assert (suite["fails"].outcome, suite["skipped"].outcome) == ("failed", "skipped")
    assert "--memleak-all: 13 measured, 3 skipped." in suite.stdout


def test_a_run_that_measures_nothing_fails(run_suite):
    suite = run_suite("unmarked", *ALL, "-k", "for_good", "--memleak-set=isolate=false")
    assert (suite.code, suite["makes_a_folder_for_good"].outcome) == (1, "passed")
    assert "ERROR: nothing was measured" in suite.stdout


LIBRARY = """
import os, threading
with open(f"{__name__}.imports", "a") as file:
    print(os.getpid(), file=file)
if __name__ == "busy":
    worker = threading.Thread(target=threading.Event().wait, daemon=True)
    worker.start()
"""
TESTS = """
import busy, pytest, slow

@pytest.mark.parametrize("number", range(6))
def test_it(number):
    assert busy.worker.is_alive()

def test_skips():
    pytest.skip()
"""


def test_a_library_is_imported_once_unless_that_starts_a_thread(tmp_path):
    for name, text in {"slow": LIBRARY, "busy": LIBRARY, "test_it": TESTS}.items():
        (tmp_path / f"{name}.py").write_text(text)
    suite = run_pytest(tmp_path, "--memleak-all")
    assert "6 measured, 0 skipped. That is 86% of 7 tests." in suite.stdout
    slow, busy = (len((tmp_path / f"{n}.imports").read_text().split()) for n in ("slow", "busy"))
    assert (slow, busy) == (3, 8)  # by pytest and a trial, and then by the server or by each rank
