"""Exact leaks just under and just over a budget, many times each."""

from .common import run, show_wrong


def main():
    tests = run("repeats", "-k", "margin").tests
    for size, budget, verdict in (
        (4000, 5, "pass"),
        (6000, 5, "leak"),
        (0, 0.1, "pass"),
        (200, 0.1, "leak"),
    ):
        show_wrong(
            f"wrong verdicts on {size / 1000:g} MB at a budget of {budget}",
            {name: test for name, test in tests.items() if f"[{size}-" in name},
            lambda _, test, verdict=verdict: test["verdict"] == verdict,
        )
