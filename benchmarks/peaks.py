"""The step's own peak against a baseline: the same code, and 20 MB more of temporaries."""

import tempfile
from pathlib import Path

from .common import run, show, show_wrong


def main():
    with tempfile.TemporaryDirectory() as folder:
        baseline = Path(folder, "main.json")
        same, more = {}, {}
        for turn in range(10):
            baseline.write_text(run("temporaries").report)
            for tests, env in ((same, {}), (more, {"MORE": "1"})):
                done = run("temporaries", f"--memleak-baseline={baseline}", env=env)
                tests |= {f"{name} in turn {turn}": test for name, test in done.tests.items()}
    show_wrong("failures against itself", same, lambda _, test: test["verdict"] == "pass")
    show_wrong("rises of 20 MB missed, or without their line", more, _is_named)
    peaks = [test["ranks"][0]["step_peak"]["high_mb"] for test in same.values()]
    show("MB between the least and the greatest step's peak", max(peaks) - min(peaks))
    peaks = [test["peak_host_mb"] for test in same.values()]
    show("the same for the whole process's peak", max(peaks) - min(peaks))


def _is_named(_, test):
    return test["verdict"] == "regression" and test["findings"][0]["source"].endswith("# culprit")
