"""Memory that a step leaves outside its process, or that is freed only when an epoch ends."""

import re
import sys

import pytest
from harness import SUITES, marked_line, slow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("outside", slow=["workers[40-50000]", "workers[300-50000]"])


def ran(case):
    if case.outcome == "skipped":
        pytest.skip(case.text)
    return case


def notes(case):
    return " ".join(case.entry["ranks"][0]["notes"])


@pytest.mark.parametrize(
    "name",
    [
        *("segments[kernel]", "segments[container]", "appended[kernel]", "appended[container]"),
        *("compiled_code[kernel]", "memfd", "system_v"),
    ],
)
def test_files_in_ram(suite, name):
    ran(suite[name]).assert_failed("leak", "files that live in RAM")
    rates = {signal["name"]: signal["rate"] for signal in suite[name].entry["ranks"][0]["signals"]}
    assert rates["ram_files"] == pytest.approx(16.384, rel=0.01)


def test_a_mapped_file_counts_once(suite):
    suite["mapped_counts_once"].assert_failed("leak", "shared memory")
    assert suite["mapped_counts_once"].entry["host_mb_per_1k"] == pytest.approx(16.4, rel=0.1)


@pytest.mark.parametrize("system", ["kernel", "container"])
def test_a_neighbour_fails_nothing(suite, system):
    case = ran(suite[f"neighbour[{system}]"])
    case.assert_passed()
    assert case.entry["steps"] == 256


@pytest.mark.parametrize("name", ["segments[kernel]", "segments[container]", "zombies"])
def test_the_line_is_named(suite, name):
    line = marked_line(SUITES / "outside.py", name.partition("[")[0])
    assert ran(suite[name]).entry["findings"][0]["line"] == line


def test_processes_that_pile_up(suite):
    for name in ("zombies", "daemons"):
        suite[name].assert_failed("leak", "child processes")
    suite["children_that_are_waited_for"].assert_passed()


@pytest.mark.parametrize(
    ("name", "rate", "holder"),
    [
        ("workers[20-50000]", 200, "dataset.seen"),
        *(slow(f"workers[{batches}-50000]", 200, "dataset.seen") for batches in (40, 300)),
        ("sawtooth", 40, "scores"),
    ],
)
def test_growth_within_an_epoch_warns(suite, name, rate, holder):
    suite[name].assert_passed()
    said = suite[name].checks["grows-within-epoch"]
    assert float(re.search(r"climbs (\S+) MB", said)[1]) == pytest.approx(rate, rel=0.15)
    assert re.search(r"longest epoch that fits .* about [\d,]+ steps", said)
    assert f":{marked_line(SUITES / 'outside.py', name.partition('[')[0])} " in said
    assert f"`{holder}`" in said
    assert "levelled off" not in notes(suite[name])


def test_workers_that_keep_nothing_do_not_warn(suite):
    suite["workers[40-0]"].assert_passed()
    assert not suite["workers[40-0]"].checks


def test_growth_that_goes_on_has_not_levelled_off(suite):
    suite["slower_after_a_warm_up"].assert_passed()
    said = notes(suite["slower_after_a_warm_up"])
    assert re.search(r"until step 1[67]\d, then by 3\.\d+ MB per 1,000 steps", said)
