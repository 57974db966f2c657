"""The same verdicts beside other plugins and options, and nothing left changed afterwards."""

import contextlib
import gc
import json
import logging
import os
import subprocess
import sys
import warnings

import pytest
import torch
from harness import ONLY_OURS, SUITES, slow

from pytest_memleak import MemleakError, measure

CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--flavour")

def pytest_runtest_logreport(report):
    if report.when == "call" and report.outcome != "rerun":
        with open("logged", "a") as file:
            print(report.nodeid, file=file)
"""


def assert_usual_verdicts(suite):
    for name in ("clean", "ranks"):
        suite[name].assert_passed()
    for name in ("leak", "leak_in_process", "ranks_leak"):
        suite[name].assert_failed("leak")
    assert suite["leak"].entry["findings"][0]["holder"] == "kept"
    suite["too_slow"].assert_failed("error", "Timeout")
    assert "MemleakWarning: [epoch-not-covered]" in suite.stdout


@pytest.mark.slow
def test_xdist_and_coverage(run_suite):
    suite = run_suite(
        "company",
        *("--flavour", "salty", "--cov=.", "--cov-report=json", "--basetemp=base", "-pno:randomly"),
        files={"conftest.py": CONFTEST, "pytest.ini": "[pytest]\naddopts = -n 1 --timeout=200"},
        plugins=True,
    )
    assert_usual_verdicts(suite)
    covered = json.loads((suite.folder / "coverage.json").read_text())["files"]["test_company.py"]
    source = (SUITES / "company.py").read_text().splitlines()
    assert any(source[number - 1].endswith("# covered") for number in covered["executed_lines"])


def test_reruns_strict_warnings_and_no_capture(run_suite):
    suite = run_suite(
        "company",
        *("--flavour=salty", "--reruns=1", "-Werror", "-s", "--log-file=test.log"),
        *("-pno:randomly", "-pno:asyncio"),  # which warns of its own settings
        files={"conftest.py": CONFTEST},
        plugins=True,
    )
    assert_usual_verdicts(suite)
    assert "4 rerun" in suite.stdout
    assert "[rank 1] uncaptured 1" in suite.stdout
    assert suite.stdout.count("test session starts") == 1
    assert len((suite.folder / "logged").read_text().splitlines()) == 6
    assert (suite.folder / "test.log").read_text().count("logged in the test") == 1


@pytest.mark.slow
def test_fresh_processes_where_a_fork_is_not_safe(run_suite):
    # A thread in the server rules out forking, as macOS and Windows do.
    thread = (
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    conftest = (
        CONFTEST + "\nimport os, sys\nopen(f'started-{os.getpid()}', 'w').write(sys.orig_argv[-2])"
    )
    suite = run_suite(
        "company",
        *("-k", "test_ranks and not ranks_leak"),
        files={"conftest.py": conftest, "sitecustomize.py": thread},
        env={"PYTHONPATH": os.pathsep.join([".", ONLY_OURS["PYTHONPATH"]])},
    )
    suite["ranks"].assert_passed()
    assert [path.read_text() for path in suite.folder.glob("started-*")].count("--rank") == 2


def test_a_debugger_keeps_the_test_here_and_a_failure_keeps_nothing(pytester):
    pytester.makepyfile(
        """
        import weakref, pytest, torch

        references = []

        @pytest.mark.memleak(steps=50)
        def test_leak(memleak):
            kept = [torch.ones(1)]
            references.append(weakref.ref(kept[0]))
            memleak(lambda: kept.append(torch.ones(10_000)))

        def test_next():
            assert len(references) == 1
            assert references[0]() is None
        """
    )
    pytester.makeconftest("import sys; sys.modules['debugpy'] = sys")
    pytester.runpytest_subprocess("-pno:randomly").assert_outcomes(failed=1, passed=1)


def state():
    return (
        *(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 2000, gc.get_debug()),
        *(sys.gettrace(), dict(os.environ), list(logging.root.handlers), list(warnings.filters)),
        *(len(os.listdir("/dev/fd")), torch.get_rng_state().tolist()),
    )


@pytest.mark.parametrize("collector", ["on", "off", "frozen"])
@pytest.mark.parametrize("ending", ["pass", "leak", ValueError, KeyboardInterrupt])
def test_measure_leaves_everything_as_it_was(collector, ending):
    kept = []

    def step():
        kept.append(bytes(50_000 * (ending == "leak")))
        if len(kept) == 20 and not isinstance(ending, str):
            raise ending

    try:
        {"on": gc.enable, "off": gc.disable, "frozen": gc.freeze}[collector]()
        before = state()
        if isinstance(ending, str):
            assert measure(step, steps=40).verdict == ending
        else:
            with pytest.raises(ending):
                measure(step)
        assert state() == before
    finally:
        gc.enable()
        gc.unfreeze()


def test_the_harness_is_not_in_the_numbers():
    gc.disable()  # so that our own cyclic garbage would show too
    try:
        result = measure(lambda: None, steps=2000)
    finally:
        gc.enable()
    assert abs(result.host_mb_per_1k) < 0.02
    assert set(result.to_frame()["signal"]) >= {"live", "heap", "resident", "descriptors"}


@pytest.mark.parametrize(
    ("step", "keywords", "message"),
    [(print, {"ranks": 2}, "only the marker"), (None, {}, "must be a function")],
)
def test_measure_refuses(step, keywords, message):
    with pytest.raises(MemleakError, match=message):
        measure(step, **keywords)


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
