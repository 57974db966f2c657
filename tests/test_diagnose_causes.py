"""The line, and only advice that fits, where the holder is hard to see or steps are slow."""

from unittest.mock import ANY

import pytest
from harness import SUITES, marked_line


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("causes")


@pytest.mark.parametrize(
    ("name", "kind", "holder"),
    [
        ("native_weight", "container", "cursors"),
        ("a_table_in_c", "retained", None),
        ("a_missing_decref", "retained", None),
        ("a_saved_error", "traceback", "error"),
        ("a_context_variable", "chain", "current.get()"),
        ("a_cycle", "container", "batches"),
        ("another_thread", "container", "audit"),
        ("a_producer", "container", "results._items"),
        ("tasks", "tasks", ANY),  # It is a private part of asyncio, which differs by release.
        ("a_loop_that_ends", "container", "outputs"),
        ("slow_steps", "container", "history"),
    ],
)
def test_the_first_finding_is_the_cause(suite, name, kind, holder):
    case, line = suite[name], marked_line(SUITES / "causes.py", name)
    case.assert_failed("leak")
    finding = case.entry["findings"][0]
    assert (finding["kind"], finding["line"], finding["holder"]) == (kind, line, holder), case.text
    assert not {"native", "allocation", "module"} & {f["kind"] for f in case.entry["findings"]}


def test_native_memory_is_weighed_by_emptying_its_holder(suite):
    assert suite["native_weight"].entry["findings"][0]["share"] >= 0.9


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("native_weight", "such as a Cursor object"),
        ("a_table_in_c", "a method of a new Session is kept"),
        ("a_missing_decref", "a new dict is kept"),
        ("a_cycle", "The itertools.cycle object keeps these by itself"),
        ("a_producer", "It grew only while other threads ran"),
        ("slow_steps", "max_seconds ran out.*For a sooner verdict, lower `min_steps` and"),
    ],
)
def test_the_wording_says_more_than_the_kind(suite, name, said):
    suite[name].assert_failed("leak", said)


def test_a_server_is_no_worker(suite):
    suite["a_server"].assert_failed("leak", "pytest-memleak run --step")


def test_slow_steps_fail_when_their_time_is_over(suite):
    entry = suite["slow_steps"].entry
    assert not entry["confirmed"] and 256 < entry["steps"] < 500
    assert entry["host_mb_per_1k"] == pytest.approx(10, rel=0.05)
