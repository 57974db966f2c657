"""Green means measured and within the budget, whatever the test does around the measurement."""

import re

import pytest

PATCHES = ["open", "time", "json", "os", "pyfakefs", "freezegun"]
needs_subtests = pytest.mark.skipif(pytest.version_tuple[0] < 9, reason="no subtests")


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("outcomes", "-p", "pyfakefs.pytest_plugin", "-k", "not deselected")


@pytest.mark.parametrize(
    "name", ["caught[fresh]", "caught[here]", "in_a_thread", "caught_on_ranks"]
)
def test_a_swallowed_leak_fails(suite, name):
    suite[name].assert_failed("leak")
    assert suite[name].entry["host_mb_per_1k"] == pytest.approx(20.4, rel=0.1)
    assert suite[name].text.splitlines()[0] == suite[name].entry["message"].splitlines()[0]


def test_other_swallowed_failures(suite):
    suite["caught_error"].assert_failed("error", "ZeroDivisionError in step 5")
    suite["second_in_an_executor"].assert_failed("error", "measures once")
    expected = suite["caught_and_expected"]
    assert (expected.outcome, expected.verdict) == ("xfailed", "leak")


@needs_subtests
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("subtest_fails[fresh]", "error"),
        ("subtest_fails[here]", "error"),
        ("subtest_leaks", "leak"),
        ("unittest_subtest", "leak"),
    ],
)
def test_a_failed_subtest_fails_its_test_in_the_report_too(suite, name, verdict):
    assert (suite[name].entry["outcome"], suite[name].verdict) == ("failed", verdict)
    assert re.search(rf"^FAILED \S+::test_{re.escape(name)}", suite.stdout, re.MULTILINE)


@needs_subtests
def test_the_log_of_a_subtest_is_no_leak(suite):
    suite["subtest_logs"].assert_passed()


@pytest.mark.parametrize("patch", PATCHES)
def test_patches_change_no_verdict(suite, patch):
    suite[f"patched_clean[{patch}]"].assert_passed()
    leak = suite[f"patched_leak[{patch}]"]
    leak.assert_failed("leak")
    assert leak.entry["host_mb_per_1k"] == pytest.approx(400, rel=0.025)
    assert leak.entry["findings"][0]["holder"] == "kept"
    assert leak.entry["steps"] < 256  # It stopped at max_seconds, by a clock that no patch reaches.


def test_patches_lose_no_outcome(suite):
    suite["patched_assertion"].assert_failed("error", "assert 0 == 2")
    for patch in ("open", "json"):
        case = suite[f"patched_ranks[{patch}]"]
        case.assert_failed("leak")
        assert [rank["verdict"] for rank in case.entry["ranks"]] == ["pass", "leak"]


def test_a_rank_that_reports_no_call_is_an_error(suite):
    suite["reports_nothing"].assert_failed("error", "ended without an outcome")


@pytest.mark.parametrize(
    "kind", ["generator", "coroutine", "chunks", "tuple", "dict", "map", "context"]
)
def test_work_that_never_ran_is_refused(suite, kind):
    suite[f"lazy[{kind}]"].assert_failed("error", "the step returned an? .* that was never run")


@pytest.mark.parametrize("kind", ["list", "enumerate", "comprehension"])
def test_steps_that_are_only_collected_are_refused(suite, kind):
    suite[f"drained[{kind}]"].assert_failed("error", "collected before any work was done")


@pytest.mark.parametrize("way", ["map", "next", "comprehension", "run"])
def test_other_ways_to_take_the_steps(suite, way):
    suite[f"not_lazy[{way}]"].assert_passed()


def test_a_marker_that_nothing_uses_warns(suite):
    warned = re.findall(r"MemleakWarning: \[marker-unused\] (\S+)", suite.stdout)
    assert warned == ["test_outcomes.py::TestNothingMeasures"]
    assert suite["plain"].outcome == "passed"


def test_an_optimizer_that_needs_a_closure(suite):
    suite["lbfgs"].assert_passed()


def test_the_oom_killer_is_not_blamed_without_evidence(suite):
    suite["killed"].assert_failed("error", "SIGKILL", "not known", "set ranks=2")
    assert "out-of-memory" not in suite["killed"].text


def test_no_line_of_ours_starts_a_ci_command(suite):
    suite["a_newline_in_a_name"].assert_failed("leak", r"kept\\n::warning::boom")
    suite["a_newline_in_an_error"].assert_failed("error", r"bad\\n::warning::boom")
    assert not re.search(r"^\s*::", suite.stdout, re.MULTILINE)
