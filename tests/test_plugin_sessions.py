"""Whole runs of pytest: reruns, seeds, timeouts, signals, output, progress and the debug log."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from harness import ONLY_OURS, run_pytest, slow

RERUNS = """
import os, random, time, pytest

cache = {}
pytestmark = pytest.mark.memleak(steps=60, diagnose_seconds=0)

def log(name):
    with open("log", "a") as file:
        print(name, os.getpid(), file=file)

@pytest.fixture(scope="module")
def resource():
    yield
    log("closed")

HERE = pytest.param("here", marks=pytest.mark.memleak(isolate=False))

@pytest.mark.parametrize("where", ["fresh", HERE])
def test_cache(memleak, where):
    log(where)
    for index in memleak.steps():
        cache[index] = bytearray(20_000)

def test_flaky(memleak, resource):
    first = "flaky" not in open("log").read()
    log("flaky")
    assert not first
    memleak(int)

@pytest.mark.parametrize("drawn", [random.randrange(10**9)])
def test_draw(memleak, drawn):
    print("drew", random.random())
    memleak(int)

@pytest.mark.flaky(reruns=0)
@pytest.mark.timeout(1, method="thread", func_only=True)
def test_hang(memleak):
    memleak(lambda: time.sleep(100))
"""
PLUGINS = ("-ppytest_rerunfailures", "-ppytest_randomly", "-ppytest_timeout")


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "test_it.py").write_text(RERUNS)
    (folder / "log").touch()
    return run_pytest(folder, *PLUGINS, "--reruns=2", env={"PYTEST_MEMLEAK_DEBUG": "debug.log"})


def processes(suite, name):
    return re.findall(rf"^{name} (\d+)", (suite.folder / "log").read_text(), re.MULTILINE)


def test_each_attempt_has_a_fresh_process(suite):
    suite["cache[fresh]"].assert_failed("leak")
    assert len(processes(suite, "fresh")) == len(set(processes(suite, "fresh"))) == 3
    assert suite["flaky"].entry["outcome"] == "passed"
    assert processes(suite, "closed") == processes(suite, "flaky")
    assert "5 rerun" in suite.stdout


def test_an_attempt_in_the_same_process_clears_no_leak(suite):
    suite["cache[here]"].assert_failed("leak", "Not measured again")
    assert len(processes(suite, "here")) == 1


@pytest.mark.slow
def test_the_printed_seed_reproduces_a_run(suite):
    seed = re.search(r"--randomly-seed=\d+", suite.stdout)[0]
    again = run_pytest(suite.folder, *PLUGINS, seed, "-k", "draw")
    (name,) = again.cases
    again.cases[name].assert_passed()
    first, second = (re.search(r"drew \S+", run.cases[name].output)[0] for run in (suite, again))
    assert first == second


def test_a_timeout_that_ends_the_process_is_a_hang(suite):
    suite["hang"].assert_failed("error", "hung before finishing a step.*Timeout", r"sleep\(100\)")
    assert "exited with code" not in suite["hang"].text


TERMINATED = """
import multiprocessing, pathlib, time, pytest

def test_first(memleak):
    memleak(int)

def test_children_end_as_ever():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
    child.start()
    time.sleep(0.2)
    child.terminate()
    child.join()
    assert child.exitcode == -15

def test_slow(memleak):
    pathlib.Path("started").touch()
    time.sleep(1000)
"""


def test_sigterm_keeps_the_finished_tests(tmp_path):
    (tmp_path / "test_it.py").write_text(TERMINATED)
    command = [sys.executable, "-m", "pytest", "--memleak-json=out.json"]
    env = os.environ | ONLY_OURS
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as process:
        while not (tmp_path / "started").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.terminate()
        assert b"2 passed" in process.stdout.read()
    assert process.returncode == -signal.SIGTERM
    (finished,) = json.loads((tmp_path / "out.json").read_text())["tests"]
    assert (finished["nodeid"], finished["verdict"]) == ("test_it.py::test_first", "pass")


PRINTS = """
import pytest

@pytest.mark.memleak(steps=100, ranks=%s, device="cpu")
def test_it(memleak):
    memleak(lambda: print("x" * 999_999))
"""
MEASURES_PYTEST = """
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024

BEFORE = peak()

def pytest_runtest_logreport(report):
    if report.when == "teardown":
        print("figures", len(report.capstdout), peak() - BEFORE)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ranks", [None, slow(2)])
def test_much_output_arrives_whole_and_is_not_copied_about(tmp_path, ranks):
    (tmp_path / "test_it.py").write_text(PRINTS % ranks)
    (tmp_path / "conftest.py").write_text(MEASURES_PYTEST)
    command = [sys.executable, "-m", "pytest"]
    said = subprocess.check_output(command, cwd=tmp_path, env=os.environ | ONLY_OURS, text=True)
    size, gained = map(int, re.search(r"figures (\d+) (\d+)", said).groups())
    assert size == 10**8 * (ranks or 1)
    assert gained < 2.5 * size  # plain pytest holds it twice, as bytes and as text


@pytest.mark.slow
def test_a_project_in_a_subfolder_on_github(tmp_path):
    """Its summary cannot be written, and `--no-summary` is no reason to lose the annotation."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/pytest.ini").write_text("[pytest]\n")
    (tmp_path / "sub/test_a.py").write_text(
        "def test_clean(memleak): memleak(int)\ndef test_unused(memleak): pass"
    )
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "absent/summary")}
    clean = run_pytest(tmp_path / "sub", "-k", "clean", env=env)
    assert clean.code == 0
    assert "Warning: cannot write the step summary" in clean.stdout
    failed = run_pytest(tmp_path / "sub", "-k", "unused", "--no-summary", env=env)
    command = [sys.executable, "-m", "pytest_memleak", "report", "sub/out.json"]
    merged = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True)
    assert merged.returncode == 1
    assert failed.stdout.count("::error file=sub/test_a.py,") == 1
    assert b"::error file=sub/test_a.py," in merged.stdout


@pytest.mark.parametrize("variables", [{}, slow({"CI": "true"})])
def test_progress_shows_on_a_terminal_but_not_in_ci(tmp_path, variables):
    (tmp_path / "test_it.py").write_text(
        "import time\ndef test_it(memleak): memleak(lambda: time.sleep(0.012))"
    )
    ours, theirs = os.openpty()
    env = os.environ | ONLY_OURS | {"TERM": "xterm"} | variables
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, env=env, stdout=theirs
    )
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while part := terminal.read(4096):
            output += part
    assert process.wait() == 0
    assert (b"[step " in output) == (not variables)


def test_a_debug_log_that_cannot_be_written_is_a_usage_error(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_MEMLEAK_DEBUG", "absent/log")
    result = pytester.runpytest_subprocess("-pno:randomly")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*cannot write PYTEST_MEMLEAK_DEBUG=*absent/log*"])


def test_the_launcher_and_its_ranks_write_to_one_debug_log(suite):
    lines = (suite.folder / "debug.log").read_text().splitlines()
    writers = {line.split()[1] for line in lines}
    assert writers >= {*processes(suite, "here"), *processes(suite, "fresh")}
