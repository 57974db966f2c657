"""What is read from outside: the forecast, the post-mortem and `attach`, on jobs without torch."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import SUITES, Watched, marked_line, slow

SCRIPT = SUITES / "growing.py"
STEP = "--step=growing:step"


@pytest.fixture
def start(tmp_path):
    shutil.copy(SCRIPT, tmp_path)

    def start(job, *options, **keywords):
        return Watched(tmp_path, STEP, *options, "python", SCRIPT.name, job, **keywords)

    return start


def command(folder, *arguments):
    words = [sys.executable, "-m", "pytest_memleak", *map(str, arguments)]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


def entry_of(file):
    (entry,) = json.loads(file.read_text())["tests"]
    return entry


@pytest.mark.parametrize(
    ("job", "options", "said"),
    [
        ("a_cache_fills", [], "until step 2,0.*levelled off"),
        ("the_last_five_are_kept", [], "levelled off"),
        ("the_last_five_are_kept", ["--stop"], "levelled off"),
        ("garbage_gets_old", [], "Garbage in reference cycles"),
    ],
)
def test_a_healthy_job_passes(start, job, options, said):
    done = start(job, *options).wait()
    done.assert_ended(0, "pass", "^pytest-memleak: watching the memory of growing.py", said)
    assert done.entry["host_mb_per_1k"] < 5


def test_a_variable_that_grows_at_each_step_is_no_resizing(start):
    start("a_variable_grows_at_each_step", "--set=max_bounded_mb=300").wait().assert_ended(
        1, "leak"
    )


@pytest.mark.slow
def test_garbage_that_will_outgrow_the_bound_fails_and_is_named(start):
    done = start("large_garbage_gets_old", "--set=max_bounded_mb=300").wait()
    done.assert_ended(1, "leak", "MB was garbage in reference cycles")
    assert "recent" not in [finding["holder"] for finding in done.entry["findings"]]  # It is full.


def test_gains_further_apart_than_a_diagnosis_lasts_have_their_line(start):
    done = start("gains_seldom", "--set=diagnose_seconds=0.5").wait()
    done.assert_ended(1, "leak", "`kept` holds 100 items")
    assert done.entry["findings"][0]["line"] == marked_line(SCRIPT, "seldom")


def test_the_forecast_counts_every_process(start):
    done = start("four_processes_leak", "--set=host_limit_mb=2000").wait()
    done.assert_ended(1, "leak", "other processes on this machine", "`kept` holds 60[01] items")
    used = sum(max(track["resident_mb"]) for track in done.entry["timeline"])
    forecast = done.entry["forecast"]
    assert (forecast["side"], forecast["limit_mb"]) == ("host", 2000)
    assert forecast["steps_left"] == pytest.approx((2000 - used) / 0.4, rel=0.15)
    assert forecast["seconds_left"] > 0.002 * forecast["steps_left"]


@pytest.mark.parametrize(
    ("keywords", "verdict", "said"),
    [
        ("total_steps=10000", "pass", "10,000 steps, so it finishes"),
        ("total_steps=1000000", "leak", "1,000,000 steps, so it will not finish"),
        ("host_limit_mb=5", "over_peak", "peak at .* together"),
    ],
)
def test_growth_within_the_budget_is_set_against_the_job(start, keywords, verdict, said):
    done = start("grows_slowly", "--set=host_limit_mb=1000", f"--set={keywords}").wait()
    done.assert_ended(verdict != "pass", verdict)
    assert re.search(said, " ".join(done.stderr.split()))


def test_the_length_that_the_code_shows_is_used_under_stop(start):
    done = start(
        "leaks_for_long", "--stop", "--set=max_steps=300", "--set=host_limit_mb=999"
    ).wait()
    done.assert_ended(1, "leak", "The job has 1,000,000 steps, so it will not finish")


def test_nothing_grows_so_there_is_no_forecast(start):
    assert start("keeps_nothing").wait().entry["forecast"] is None


@pytest.fixture
def cgroup():
    """A cgroup of 150 MB inside our own."""
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    folder = Path(f"/sys/fs/cgroup/memory{own and own[1]}/memleak-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this takes root and the memory controller of cgroup v1")
    (folder / "memory.limit_in_bytes").write_text("150000000")
    yield folder
    folder.rmdir()


@pytest.mark.parametrize(
    ("job", "verdict", "cause"),
    [("leaks_for_long", "leak", "growth"), ("needs_too_much_at_once", "error", "does-not-fit")],
)
def test_a_kill_for_memory(start, tmp_path, cgroup, job, verdict, cause):
    script = f"echo $$ > {cgroup}/cgroup.procs; python growing.py {job} | cat"
    done = Watched(tmp_path, STEP, "sh", "-c", script).wait()
    done.assert_ended(1, verdict, "The limit was 150 MB")
    assert re.match(r"growing.py \(pid \d+\) was killed for memory, during", done.entry["message"])
    assert done.entry["out_of_memory"]["cause"] == cause
    if cause == "does-not-fit":
        assert done.entry["out_of_memory"]["line"] == marked_line(SCRIPT, "at once")


def test_a_report_makes_the_post_mortem_when_the_watcher_was_killed_too(start, tmp_path):
    watched = start("leaks_for_long", start_new_session=True)
    watched.wait_until(lambda: (tmp_path / "out.json").exists() and watched.entry["findings"])
    assert "still running" in command(tmp_path, "report", "out.json").stdout
    folder = psutil.Process(watched.process.pid).children()[-1].environ()["PYTEST_MEMLEAK_JOB"]
    os.killpg(watched.process.pid, signal.SIGKILL)
    watched.wait()
    shutil.rmtree(folder)
    assert "leaks" not in watched.stderr
    assert (watched.entry["verdict"], watched.entry["confirmed"]) == ("leak", False)
    assert command(tmp_path, "report", "out.json").returncode == 1
    entry = entry_of(tmp_path / "memleak-report/report.json")
    assert entry["message"].startswith("The watcher was killed before the job's end")
    assert re.search(r"growing.py \(pid \d+\), was in the training", entry["message"])
    assert entry["findings"][0]["line"] == marked_line(SCRIPT, "long")


@pytest.mark.parametrize(
    ("job", "verdict"), [("a_helper_leaks", "leak"), slow("loads_first", "pass")]
)
def test_a_process_without_steps(start, tmp_path, job, verdict):
    script = "python growing.py a_helper_leaks & python growing.py runs_for_a_while; wait"
    if job == "loads_first":
        script = "python growing.py a_helper_leaks; python growing.py keeps_nothing"
    done = Watched(tmp_path, STEP, "sh", "-c", script).wait()
    done.assert_ended(verdict != "pass", verdict)
    assert ("takes no steps" in done.stderr) == (verdict == "leak")


@pytest.mark.slow
def test_a_sweep_of_many_processes_keeps_only_the_latest(start):
    done = start("forks_many_trials").wait()
    done.assert_ended(0, "pass", "6 earlier ranks passed")
    assert len(done.entry["ranks"]) == 64


@pytest.fixture
def running(tmp_path):
    started = []

    def running(job, *arguments):
        # With -S nothing of ours can be imported.
        started.append(subprocess.Popen([sys.executable, "-S", SCRIPT, job, *arguments]))
        time.sleep(0.5)
        return started[-1]

    yield running
    for process in started:
        process.kill()
        process.wait()


def test_attach_gives_the_growth_and_the_time_left(running, tmp_path):
    job = running("grows_by_the_clock", "--token=s3cret")
    limit = "--set=host_limit_mb=1000"
    done = command(tmp_path, "attach", job.pid, "--seconds=2", "--json=out.json", limit)
    entry = entry_of(tmp_path / "out.json")
    assert (done.returncode, entry["verdict"], job.poll()) == (1, "leak", None)
    rate = re.search(
        rf"growing.py \(pid {job.pid}\): host .*?, ([\d,]+) MB per hour \(", done.stderr
    )
    assert int(rate[1].replace(",", "")) == pytest.approx(36_000, rel=0.1)
    assert entry["forecast"]["seconds_left"] == pytest.approx(95, rel=0.15)
    assert re.search(r"pytest-memleak run -- python\S* \S*growing.py ARGUMENTS", done.stderr)
    assert "s3cret" not in done.stderr + json.dumps(entry)
    done = command(tmp_path, "attach", job.pid, "--seconds=2", "--json=out.json", "--hours=0.001")
    assert done.returncode == 0, done.stderr


def test_attach_to_a_job_that_ends(running, tmp_path):
    done = command(tmp_path, "attach", running("runs_for_a_while").pid, "--json=out.json")
    assert (done.returncode, "The job ended while it was read" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([2**22 + 1], "there is no process"),
        ([10**30], "there is no process"),
        ([0], "there is no process"),
        ([1, "--seconds=0"], "must be a number above 0"),
        ([1, "--hours=nan"], "must be a number above 0"),
        ([1, "--set=steps=10"], "takes only host_limit_mb"),
    ],
)
def test_attach_refuses(tmp_path, arguments, said):
    done = command(tmp_path, "attach", *arguments)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert not list(tmp_path.iterdir())
