"""What a verdict costs, beside the bare loop, psleak and pytest-memray."""

import os
import subprocess
import sys
import tempfile
from statistics import mean, median

from .common import OURS, run, show

ROUNDS = 4
OWN_MEMORY = """
import sys, psutil, torch
before = psutil.Process().memory_info().rss
from pytest_memleak import measure
assert measure(lambda: None, steps=int(sys.argv[1])).passed
print((psutil.Process().memory_info().rss - before) / 1e6)
"""


def main():
    figures = run("ours", "-k", "not ten").figures
    labels = {"10 ms": "10 ms steps", "1 ms": "1 ms steps", "heavy": "4 GB heap, 8 workers"}
    for name, label in labels.items():
        show(f"{label}: the loop against its undisturbed steps", median(figures[name]))
        show("  against a separate bare loop, which is noisier", median(figures[f"{name} paired"]))
        show("  ms a step", median(figures[f"{name} ms"]))
    show("fixed cost of a passing test, s", median(figures["test_empty[fresh"]), 1)
    show("  with isolate=False", median(figures["test_empty[here"]), 0.3)
    show("growth of an empty step, MB per 1,000", max(figures["empty"]), 0.02)
    for steps in (10**4, 10**6):
        own = subprocess.check_output([sys.executable, "-c", OWN_MEMORY, str(steps)])
        show(f"the plugin's own memory after {steps:,} steps, MB", float(own), 10)
    show("start-up of pytest with the plugin unused, ms more", start_up(), 15)
    peers({"STEP_SIZE": str(figures["size"][0])})


def peers(env):
    """The tools take turns, as a shared machine's speed drifts by a third within minutes."""
    runs = {"ours": [], "ours with a report": [], "psleak": [], "pytest-memray": []}
    for _ in range(ROUNDS):
        runs["pytest-memray"].append(run("with_memray", plugin="pytest_memray.plugin", env=env))
        runs["ours"].append(run("ours", "-k", "ten", env=env, report=False))
        runs["ours with a report"].append(run("ours", "-k", "ten", env=env))
        runs["psleak"].append(run("with_psleak", plugin="", env=env | {"PYTHONMALLOC": "malloc"}))

    def mean_of(tool, figure):
        return mean(value for done in runs[tool] for value in done.figures[figure])

    call = mean_of("ours", "call")
    show("the measuring call on a clean step, s", call)
    show("  against psleak's", call / mean_of("psleak", "call"), 0.3)
    with_peak = mean_of("ours with a report", "call")  # A report needs the step's own peak.
    show("  the same with a report", with_peak / mean_of("psleak", "call"))
    show("  against pytest-memray's", call / mean_of("pytest-memray", "test_call["))
    ours, psleak = (mean(done.seconds for done in runs[tool]) for tool in ("ours", "psleak"))
    show("a run of ten such tests, s", ours)
    show("  against psleak's", ours / psleak, 0.5)
    for tool, turns in runs.items():
        print(f"  {tool}: {'; '.join(done.output.splitlines()[-1] for done in turns)}")


def start_up():
    """The difference of the fastest of 60 starts each, with bytecode cached as after an install.

    Single starts differ by several times what the plugin costs, and noise only ever adds.
    """

    def once(plugin):
        command = [sys.executable, "-X", f"pycache_prefix={folder}", "-c", program]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": plugin}
        return float(subprocess.check_output(command, cwd=folder, env=env).split()[-1])

    program = (
        "import sys, time; sys.dont_write_bytecode = False; import pytest; "
        "began = time.perf_counter(); pytest.main(); print(time.perf_counter() - began)"
    )
    with tempfile.TemporaryDirectory() as folder:
        ours, bare = zip(*((once(OURS), once("")) for _ in range(60)), strict=True)
    return 1000 * (min(ours) - min(bare))
