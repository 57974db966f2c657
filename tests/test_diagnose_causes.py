"""The line, and only advice that fits, where the holder is hard to see or steps are slow."""

import pytest
from harness import SUITES, marked_line


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("causes")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            "native_weight",
            r"`cursors` holds .* such as a Cursor object, and gains .* KB a step \((9\d|100)%",
        ),
        # Since Python 3.14 the table is a list.
        ("a_table_in_c", "a method of a new Session is kept"),
        ("a_missing_decref", "a new dict is kept"),
        ("a_saved_error", "whose traceback keeps gaining frames"),
        ("a_context_variable", r"`current.get\(\)` leads to a chain"),
        ("a_cycle", "The itertools.cycle object keeps these by itself"),
        ("another_thread", "`audit` holds"),
        ("a_producer", "It grew only while other threads ran"),
        ("tasks", "Await each task"),
        ("a_loop_that_ends", "`outputs` holds"),
        ("slow_steps", "max_seconds ran out.*For a sooner verdict, lower `min_steps` and"),
    ],
)
def test_the_line_and_the_cause(suite, name, said):
    suite[name].assert_failed("leak", said)
    assert suite[name].entry["findings"][0]["line"] == marked_line(SUITES / "causes.py", name)
    assert "in the extension" not in suite[name].text


def test_a_server_is_no_worker(suite):
    suite["a_server"].assert_failed("leak", "pytest-memleak run --step")


def test_slow_steps_fail_when_their_time_is_over(suite):
    entry = suite["slow_steps"].entry
    assert not entry["confirmed"] and 256 < entry["steps"] < 500
    assert entry["host_mb_per_1k"] == pytest.approx(10, rel=0.05)
