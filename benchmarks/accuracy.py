"""Verdicts and culprits on workloads with known answers, with default settings."""

from statistics import median

from .common import run, show, show_wrong


def main():
    tests = run("workloads").tests
    leaks = {name: test for name, test in tests.items() if "[leak" in name}
    show_wrong(
        "wrong verdicts",
        tests,
        lambda name, test: test["verdict"] == ("leak" if name in leaks else "pass"),
    )
    show_wrong(
        "leaks whose line is not the first finding",
        leaks,
        lambda _, test: any(f["source"].endswith("# culprit") for f in test["findings"][:1]),
    )
    show("median steps when clean", median(t["steps"] for n, t in tests.items() if n not in leaks))
