"""The line, and only advice that fits, where the holder is hard to see or steps are slow."""

import pytest
from harness import SUITES, marked_line

from pytest_memleak.diagnose import tracing
from pytest_memleak.diagnose.holder import Holder
from pytest_memleak.diagnose.proof import only_grows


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
        ("a_table_in_c", "a method of a new Session is kept|A list inside a library"),
        ("a_missing_decref", "a new dict is kept"),
        ("a_saved_error", "whose traceback keeps gaining frames"),
        ("a_context_variable", r"`current.get\(\)` leads to a chain"),
        ("a_cycle", "The itertools.cycle object keeps these by itself"),
        ("another_thread", "`audit` holds"),
        ("a_producer", "It grew only while other threads ran"),
        ("tasks", "Await each task"),
        ("a_loop_that_ends", "`outputs` holds"),
        ("slow_steps", "Confirmed without a longer run"),
    ],
)
def test_the_line_and_the_cause(suite, name, said):
    suite[name].assert_failed("leak", said)
    assert suite[name].entry["findings"][0]["line"] == marked_line(SUITES / "causes.py", name)
    assert "in the extension" not in suite[name].text


def test_a_server_is_no_worker(suite):
    suite["a_server"].assert_failed("leak", "pytest-memleak run --step")


def test_slow_steps_fail_soon(suite):
    entry = suite["slow_steps"].entry
    assert entry["confirmed"] and entry["steps"] <= 60
    assert entry["host_mb_per_1k"] == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("how", ["evicts", "hits", "memoizes", "passes_it_on"])
def test_a_slow_cache_is_not_failed_early(suite, how):
    suite[f"a_slow_cache[{how}]"].assert_passed()


@pytest.mark.parametrize("how", ["strips", "strips_by_another_name"])
def test_a_list_whose_items_are_emptied_is_not_failed_early(suite, how):
    suite[f"a_slow_recorder[{how}]"].assert_passed()


@pytest.mark.parametrize(
    ("other", "proven"),
    [
        ("def mean(self): return sum(self.log[-9:]) / 9", True),
        ("def reset(self): self.__init__()", False),
        ("def reset(self): self.__dict__.clear()", False),
        ("def forget(self): self.log[-9].clear()", False),
    ],
)
def test_what_a_proof_allows(tmp_path, other, proven, monkeypatch):
    monkeypatch.setattr(tracing, "is_user_module", lambda module: False)  # as these tests are
    path = tmp_path / "job.py"
    lines = ["def __init__(self): self.log = []", "def step(self): self.log.append([])", other]
    path.write_text("\n    ".join(["class Job:", *lines]))
    holder = Holder("job.log", [], None, 1, 0, None, [([], None)], way=[(str(path), 3)])
    assert only_grows(holder) is proven
