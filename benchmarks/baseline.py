"""Compare a commit with itself, in shuffled order."""

import tempfile
from pathlib import Path

from .common import run, show_wrong


def main():
    tests = {}
    with tempfile.TemporaryDirectory() as folder:
        baseline = Path(folder, "main.json")
        baseline.write_text(run("commit").report)
        for seed in range(50):
            done = run("commit", f"--shuffle={seed}", f"--memleak-baseline={baseline}")
            tests |= {f"{name} in order {seed}": test for name, test in done.tests.items()}
    show_wrong("failures in 50 runs", tests, lambda _, test: test["verdict"] == "pass")
