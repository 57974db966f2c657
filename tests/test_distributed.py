"""Local ranks: real processes, a real group, and every way in which one of them can fail."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from harness import ONLY_OURS, SUITES, marked_line, run_pytest, slow


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("ranks")


@pytest.mark.parametrize(
    "name",
    [
        *("train[1]", "train[2]", "train[4]", "unused_parameters_and_no_sync", "fsdp"),
        *("wrapped_by_the_user", "a_fixture_has_the_group", "sampler_and_workers", "last"),
    ],
)
def test_passes_without_a_warning(suite, name):
    if suite[name].outcome == "skipped":
        pytest.skip("this torch has no FSDP2")
    suite[name].assert_passed()
    assert not suite[name].checks


def test_a_leak_names_its_rank_and_line(suite):
    case = suite["leak_on_one_rank"]
    case.assert_failed("leak")
    assert [rank["verdict"] for rank in case.entry["ranks"]] == ["pass", "leak"]
    assert [round(rank["host_mb_per_1k"] / 20) for rank in case.entry["ranks"]] == [0, 1]
    finding = case.entry["findings"][0]
    assert (finding["rank"], finding["holder"]) == (1, "kept")
    assert finding["line"] == marked_line(SUITES / "ranks.py", "rank")


def test_the_message_leads_with_the_rank_that_leaks(suite):
    message = suite["leak_on_one_rank"].text
    assert message.startswith("Host memory on rank 1 grows 20")
    assert "Within the budget: rank 0" in message


def test_output_is_labelled_and_warnings_come_once(suite):
    for rank in (0, 1):
        assert f"Captured stdout call (rank {rank})" in suite.stdout
        assert f"hello from {rank}" in suite["leak_on_one_rank"].output
    assert suite.stdout.count("UserWarning: said by both") == 1


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("group_unused", "group-unused"),
        ("same_batches[False]", "same-batches"),
        ("same_batches[True]", "same-batches"),
        ("imbalance", "rank-imbalance"),
        ("uneven[False]", "group-unused"),
    ],
)
def test_health_checks(suite, name, check):
    suite[name].assert_passed()
    assert list(suite[name].checks) == [check]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        (
            "fault[raise]",
            "ValueError: bad batch.*step 13 of the memory test on rank 1.*short rank 0",
        ),
        ("fault[kill]", r"Rank 1 was killed by SIGKILL \(signal 9\) after step 12"),
        ("fault[segfault]", "Rank 1 was killed by SIGSEGV.* after step 12.*in string_at"),
        ("fault[exit]", "Rank 1 exited with code 0 after step 12"),
        ("hang", "^Rank 1 hung after step 12.*rank 1.*sleep_forever.*Stack of rank 0.*backward"),
        ("fixture_fault", "assert 1 == 0.*from rank 1"),
        ("one_rank_never_measures", "never used"),
        ("assertion_on_one_rank", "assert 1 == 0.*from rank 1"),
        ("uneven[True]", "Rank 0 stopped while rank 1 went on"),
    ],
)
def test_a_fault_fails_that_test_and_names_the_cause(suite, name, pattern):
    suite[name].assert_failed("error", pattern)


def test_the_root_cause_hides_the_broken_connections(suite):
    assert "gloo" not in suite["fault[raise]"].text
    assert "bad batch" in suite["fault[raise]"].entry["message"]


def test_a_dead_rank_keeps_its_output(suite):
    assert "last words" in suite.stdout.partition("after step 12")[2]


@pytest.mark.parametrize("name", ["fault[skip]", "skip_before_measuring"])
def test_a_skip_on_one_rank_skips_the_test(suite, name):
    assert (suite[name].outcome, suite[name].verdict) == ("skipped", "skipped")


INTERRUPTED = """
import pathlib, time, pytest

def test_first(memleak):
    memleak(lambda: None)

@pytest.mark.memleak(ranks=2, device="cpu", timeout=60)
def test_slow(memleak):
    import torch
    batches = iter(torch.utils.data.DataLoader(range(10), num_workers=1))
    next(batches)
    pathlib.Path(f"started{memleak.rank}").touch()
    time.sleep(1000)
"""


@pytest.fixture
def short_folder():
    """A loader's workers keep their sockets in TMPDIR, for which `tmp_path` can be too long."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGKILL])
def test_nothing_outlives_pytest(tmp_path, short_folder, number):
    (tmp_path / "test_it.py").write_text(INTERRUPTED)
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "--memleak-json=out.json"],
        cwd=tmp_path,
        env=os.environ | ONLY_OURS | {"TMPDIR": str(short_folder)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while len(list(tmp_path.glob("started*"))) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 5  # the server, two ranks and their workers

    def left():
        running = [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        return running + [p for p in short_folder.iterdir() if "torchinductor" not in p.name]

    process.send_signal(number)
    deadline = time.monotonic() + 5
    process.wait()
    while left() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left()
    if number == signal.SIGINT:
        (finished,) = json.loads((tmp_path / "out.json").read_text())["tests"]
        assert finished["nodeid"].endswith("test_first")


OWN_FOLDER = """
import multiprocessing.util, pathlib

def test_folder(memleak):
    assert pathlib.Path(multiprocessing.util.get_temp_dir()).name.startswith("pymp-")
    memleak(lambda: None)
"""


def test_multiprocessing_chooses_the_folder_of_its_sockets_under_a_long_tmpdir(tmp_path):
    (tmp_path / "test_it.py").write_text(OWN_FOLDER)
    long_folder = tmp_path / ("x" * 100)
    long_folder.mkdir()
    run_pytest(tmp_path, env={"TMPDIR": str(long_folder)})["folder"].assert_passed()
