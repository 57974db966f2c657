"""What is waited for besides the measured steps: looking ahead, the peak, and a diagnosis."""

from statistics import median

from .common import run, show


def main():
    done = run("waits")
    slow = done.tests["slow"]
    named = slow["confirmed"] and slow["findings"][0]["source"].endswith("# culprit")
    show("a leak at 2 s a step: confirmed, with its line", named, least=1)
    show("  steps", slow["steps"], most=60)
    show("  seconds", slow["seconds"], most=180)
    show("seconds past diagnose_seconds, with 5 million objects", max(done.figures["over"]), most=1)
    show("seconds to look ahead in a clean step", median(done.figures["ahead"]), most=0.05)
    show(
        "all after the last step of 10 ms, the peak too, as a share",
        median(done.figures["peak"]),
        most=0.05,
    )
