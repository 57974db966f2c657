"""Pretrained models with default settings, clean and with a planted leak of 10 MB per 1,000."""

from .common import run, show_wrong


def main():
    tests = run("pretrained").tests
    for name, test in tests.items():
        verdict = test["verdict"] + ("" if test["confirmed"] else "?")
        blamed = any(finding["source"].endswith("# culprit") for finding in test["findings"])
        print(
            f"{name:30}{verdict:8}{test['host_mb_per_1k']!s:>9} MB per 1,000, "
            f"{test['steps']:5} steps, {test['seconds']:4.0f} s{', line named' * blamed}"
        )
    show_wrong(
        "wrong verdicts",
        tests,
        lambda name, test: test["verdict"] == ("leak" if "[leak]" in name else "pass"),
    )
