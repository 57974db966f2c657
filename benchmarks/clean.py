"""False alarms on transformer and convolutional train steps, with fixed and varying shapes."""

from statistics import median

from .common import run, show, show_wrong


def main():
    tests = run("repeats", "-k", "test_clean").tests
    show_wrong("false alarms", tests, lambda _, test: test["verdict"] == "pass")
    show("median steps", median(test["steps"] for test in tests.values()))
    show("most steps", max(test["steps"] for test in tests.values()))
