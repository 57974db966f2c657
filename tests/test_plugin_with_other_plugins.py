"""The same verdicts beside other plugins and options."""

import json
import os

import pytest
from harness import ONLY_OURS, SUITES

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
        "other_plugins",
        *("--flavour", "salty", "--cov=.", "--cov-report=json", "--basetemp=base", "-pno:randomly"),
        files={"conftest.py": CONFTEST, "pytest.ini": "[pytest]\naddopts = -n 1 --timeout=200"},
        plugins=True,
    )
    assert_usual_verdicts(suite)
    covered = json.loads((suite.folder / "coverage.json").read_text())["files"][
        "test_other_plugins.py"
    ]
    source = (SUITES / "other_plugins.py").read_text().splitlines()
    assert any(source[number - 1].endswith("# covered") for number in covered["executed_lines"])


@pytest.mark.slow
def test_reruns_strict_warnings_and_no_capture(run_suite):
    suite = run_suite(
        "other_plugins",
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
        "other_plugins",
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
