"""What is waited for besides the measured steps: looking ahead, the peak, and a diagnosis."""

from statistics import median

from .common import run, show


def main():
    done = run("waits", "-k", "not added")
    show("seconds past diagnose_seconds, with 5 million objects", max(done.figures["over"]), most=1)
    show("seconds to look ahead in a clean step", median(done.figures["ahead"]), most=0.05)
    peak({"STEP_SIZE": str(done.figures["size"][0])})


def peak(env):
    """Whole calls differ by more than the peak costs, so each one's end is set against its rest."""
    longer = {}
    for report in (True, False):
        figures = run("waits", "-k", "added", env=env, report=report).figures
        assert set(figures["peak"]) == {report}
        pairs = zip(figures["call"], figures["after"], strict=True)
        longer[report] = median(call / (call - after) for call, after in pairs)
    added = longer[True] / longer[False] - 1
    show("time that the step's own peak adds to a test of 10 ms steps", added, most=0.05)
    show("  its steps, in ms", median(figures["ms"]))
