"""Looking ahead, proving a bound, `allow` and `fail_on`."""

import ast
import json

import pytest
from harness import SUITES, Watched, marked_line, slow
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_memleak.lookahead import linear
from pytest_memleak.lookahead.conditions import Condition, Kind

SPELLINGS = ["modulo", "countdown", "deadline", "triggers", "epochs", "late", "generator"]
SPELLINGS += ["comprehension", "in_a_range", "tokens", "any_of", "stages", "ramp"]


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite(
        "later",
        slow=["on_one_rank", "allow_ever_larger_items", "reached", "for_a_while", "last_ten"],
    )


def notes(case):
    return " ".join(case.entry["ranks"][0]["notes"])


@pytest.mark.parametrize(
    "name", [*map("leaks[{}]".format, SPELLINGS), "own_loop", slow("on_one_rank")]
)
def test_a_rare_or_late_leak(suite, name):
    suite[name].assert_failed("leak")
    assert suite[name].entry["host_mb_per_1k"] == pytest.approx(20, rel=0.05)
    assert suite[name].entry["findings"][0]["line"] == marked_line(SUITES / "later.py", "event")


@pytest.mark.parametrize(("name", "when"), [("modulo", "every 400 steps"), ("late", "at step 401")])
def test_a_pass_says_what_it_covered(suite, name, when):
    suite[f"clean[{name}]"].assert_passed()
    assert when in notes(suite[f"clean[{name}]"])


def test_it_can_be_turned_off(suite):
    suite["not_looking"].assert_passed()
    assert notes(suite["not_looking"]) == "This pass saw 256 steps."


def test_an_event_out_of_reach_is_named_and_can_gate(suite):
    case, line = suite["out_of_reach[warns]"], marked_line(SUITES / "later.py", "reach")
    case.assert_passed()
    assert case.entry["steps"] == 256
    assert f"test_later.py:{line} " in case.checks["event-not-covered"]
    assert "`max_steps=150000`" in case.checks["event-not-covered"]
    suite["out_of_reach[fails]"].assert_failed("unhealthy", "event-not-covered")
    suite["under_an_unused_marker"].assert_failed("unhealthy", "marker-unused")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("leaves_the_state_alone", "every 300 steps"),
        ("a_look_ends_once_nothing_can_come_of_it", "found nothing later"),
        ("without_source", "step in <string> has no source"),
        ("deque", "MB, at about step 50,000"),
        ("a_rare_event_keeps_its_last_three", "then levelled off"),
        ("a_late_cache", "then levelled off"),
        ("a_list_filled_by_index[15000]", "at about step 15,000"),
        slow("a_full_buffer_fragments_for_a_while", "This pass saw"),
        slow("the_last_ten_of_a_rare_event", "This pass saw"),
        ("lru_cache", "at about step 30,000"),
        ("a_limit_in_the_source[True]", "at about step 20,000"),
        ("a_limit_beside_an_idle_thread", "at about step 20,000"),
        ("a_limit_on_cycles[copied]", "at about step 20,000"),
        slow("a_limit_on_cycles[reached]", "at about step 20,000"),
        ("cycles_from_before_the_run", "This pass saw"),
        ("the_clock_stops_it_short_of_a_limit", "at about step 20,000"),
        ("allow[0]", "allow='vendor*' accepts it"),
        slow("allow_ever_larger_items[0]", "allow='vendor*' accepts it"),
        ("a_queue", "at about step 20,000"),
        ("hypothesis", "This pass saw"),
    ],
)
def test_a_pass(suite, name, said):
    suite[name].assert_passed()
    assert said in notes(suite[name])


@pytest.mark.parametrize(
    ("name", "verdict", "said"),
    [
        ("a_limit_in_the_source[False]", "leak", "`items`"),
        ("a_limit_out_of_reach", "inconclusive", "Set `max_steps=400"),
        ("a_ring_out_of_reach", "inconclusive", "Set `max_steps="),
        ("ever_larger_items[500]", "leak", "`buffer`.*its items get larger"),
        ("ever_larger_items[20000]", "inconclusive", "`maxlen=20000` may end that"),
        slow("allow_ever_larger_items[8000]", "leak", r"grows (8|7\.9).*malloc\(own\)"),
        ("a_list_filled_by_index[90000]", "leak", "`ring`.*a length of 90,000"),
        ("a_list_filled_by_index[20000]", "inconclusive", "a length of 20,000"),
        ("a_ring_whose_items_are_archived", "leak", "allow='archive'"),
        ("rare_beside_the_allowed", "leak", "allow='job.kept'"),
        ("two_holders", "leak", r"allow=\['first', 'second'\]"),
        ("an_event_is_no_limit", "leak", "allow='items'"),
        ("too_large", "leak", "about 5.0. GB. Lower that, or raise `max_bounded_mb`"),
        ("evicted_and_still_kept", "leak", "allow='archive'"),
        ("under_a_buffer", "leak", r"grows 8\.\d+ MB.*allow='debug'"),
        ("allow[8000]", "leak", r"grows 8\.\d+ MB.*allow='mine'"),
    ],
)
def test_a_failure(suite, name, verdict, said):
    suite[name].assert_failed(verdict, said)


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("a_list_filled_by_index[90000]", "ring"),
        ("a_list_filled_by_index[500000]", "ring"),
        ("inside_the_items_of_a_long_list", "groups"),
        ("an_array_of_objects", "table"),
        ("each_epoch_is_joined_and_kept", "joined"),
    ],
)
def test_the_line(suite, name, mark):
    assert suite[name].entry["findings"][0]["line"] == marked_line(SUITES / "later.py", mark)


def test_a_pattern_that_matches_nothing(suite):
    assert "No holder matched 'gone'" in suite["allow[0]"].checks["allow-unused"]
    assert "allow-unused" not in suite["two_holders"].checks


def test_a_limit_that_is_not_shown_is_not_subtracted(suite):
    assert suite["a_limit_out_of_reach"].entry["host_mb_per_1k"] == pytest.approx(10, rel=0.05)


JOB = """
import collections
kept, buffer = [], collections.deque(maxlen=90_000)
for step in range(10**9):
    buffer.append(bytes(10_000))
    if step % 400 == 399:
        kept.append(bytes({}))
"""


@pytest.mark.parametrize(("size", "code", "verdict"), [(0, 0, "pass"), (8 * 10**6, 1, "leak")])
def test_a_command(tmp_path, size, code, verdict):
    (tmp_path / "job.py").write_text(JOB.format(size))
    job = Watched(tmp_path, "--stop", "--step=job.py:4", "--", "python", "job.py").wait()
    job.assert_ended(code, verdict, r"`buffer` grows 10(\.\d)? MB", "--set allow=kept" * code)


@pytest.mark.slow
def test_coverage_py_misses_no_line(run_suite):
    arguments = ("-k", "clean and modulo", "--cov=.", "--cov-report=json")
    suite = run_suite("later", *arguments, "--memleak-set=isolate=false", plugins=True)
    assert "every 400 steps" in notes(suite["clean[modulo]"])
    covered = json.loads((suite.folder / "coverage.json").read_text())["files"]["test_later.py"]
    assert marked_line(SUITES / "later.py", "event") in covered["executed_lines"]
    assert not covered["functions"]["Job.modulo"]["missing_lines"]


TESTS = [
    "i % n == k",
    "not (i + k) % n",
    "i > n and i % k == 0",
    "i // n != (i - 1) // n",
    "min(i, n) == n or i == k",
    "k <= 3 * i - n < 2 * n",
    "int(i / n) >= 2",
    "i & 63 == k",
]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(TESTS), *[st.integers(1, 90)] * 3, st.integers(1, 3))
@example("int(i / n) >= 2", 1, 3, 1, 1)  # (1 - 1/3) / (1/3) is a little more than 2
def test_the_predicted_turns_are_those_of_running_it(source, i, n, k, slope):
    condition = Condition(Kind.TEST, ast.parse(source, mode="eval").body, 1)
    values = {
        "i": linear.LinearValue(i, slope),
        "n": linear.LinearValue(n),
        "k": linear.LinearValue(k),
    }
    leaves = {
        leaf: values[leaf.id] if isinstance(leaf, ast.Name) else linear.LinearValue(leaf.value)
        for leaf in condition.leaves
    }
    code = compile(source, "", "eval")
    truths = [bool(eval(code, {"i": i + slope * v, "n": n, "k": k})) for v in range(200)]
    turns = [v for v in range(1, 200) if truths[v] != truths[v - 1]]
    predicted = linear.truth_changes(condition.expression, leaves)
    assert [visit for visit in predicted if visit < 200] == turns[: linear.MAX_CHANGES]
