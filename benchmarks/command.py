"""What watching a command costs, beside the bare script, memray, Scalene and TraceML."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from .common import SUITES, show

ROUNDS, STEPS = 1, 2000
LONG_STEPS = 20_000  # Samples grow rarer as a job goes on.
# Scalene runs torch's profiler, and takes minutes for 150 steps. It is ended after its loop.
SCALENE_STEPS = 8
SCRIPT = str(SUITES / "script.py")
PYTHON = sys.executable
OURS = [PYTHON, "-m", "pytest_memleak", "run", "--json=out.json"]
TOOLS = {
    "bare": [PYTHON, SCRIPT],
    "pytest-memleak": [*OURS, PYTHON, SCRIPT],
    "memray": [PYTHON, "-m", "memray", "run", "--output=profile.bin", SCRIPT],
    "scalene": [PYTHON, "-m", "scalene", "run", SCRIPT],
    "traceml": [str(Path(PYTHON).with_name("traceml")), "watch", SCRIPT],
}
COUNTS = """
import os, psutil, sys, torch
def step(): pass
before = psutil.Process().memory_info().rss
for _ in range(int(sys.argv[1])): step()
files = sum(entry.stat().st_size for entry in os.scandir(os.environ["PYTEST_MEMLEAK_JOB"]))
print((psutil.Process().memory_info().rss - before) / 1e6, files / 1e6)
"""


def train(command, size, steps):
    """The seconds of the whole command, the stamps of its steps, and its weights."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"SCRIPT": f"{size} {steps}", "FIGURES": f"{folder}/figures"}
        began = time.perf_counter()
        figures, log = Path(folder, "figures"), Path(folder, "log")
        with open(log, "w") as out:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": out}
            job = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
        while "scalene" in command and job.poll() is None:
            time.sleep(0.2)
            if figures.exists():
                os.killpg(job.pid, signal.SIGKILL)
                break
        job.wait()
        seconds = time.perf_counter() - began
        if not figures.exists():
            sys.exit(log.read_text())
        found = json.loads(figures.read_text())
        return seconds, np.array(found["stamps"]), found["weights"], log.read_text()


def loop(stamps):
    return (stamps[-1, 2] - stamps[1, 0]) / (len(stamps) - 1)


def time_in_hooks(stamps):
    """Each step's time in `optimizer.step()`, less the update itself, as a share of a step.

    All our work happens there. Unlike a comparison of two runs, a share of one run does not follow
    the machine's speed.
    """
    _, called, returned, update_began, update_ended = stamps[1:].T
    return ((returned - called) - (update_ended - update_began)) / loop(stamps)


def above_the_usual(shares):
    """What the steps that take a sample or judge add, on average over all steps."""
    return np.maximum(shares - np.median(shares), 0).mean()


def main():
    size = 8
    for _ in range(2):
        size = round(size * 0.01 / loop(train(TOOLS["bare"], size, 100)[1]))
    tools = {name: command for name, command in TOOLS.items() if installed(name, command)}
    own = take_turns(tools, size)
    own = {name: own[name] for name in ("bare", "pytest-memleak")}
    bare, ours = (np.hstack([time_in_hooks(run[1]) for run in turns]) for turns in own.values())
    sampling = above_the_usual(ours) - above_the_usual(bare)
    show("a watched step against the bare one, by our samples", 1 + sampling, 1.01)
    show(
        "  by all the time in our hook, which also counts each step", 1 + ours.mean() - bare.mean()
    )
    ours = time_in_hooks(train(TOOLS["pytest-memleak"], size, LONG_STEPS)[1])
    show(f"  the same in a job of {LONG_STEPS:,} steps", 1 + ours.mean() - bare.mean())
    *_, weights, said = train([*TOOLS["pytest-memleak"], "leak"], size, STEPS)
    show("diagnoses that named the line", "kept.append" in said, least=1)
    different = {weights, *(run[2] for turns in own.values() for run in turns)}
    show("different final weights: bare, watched and diagnosed", len(different), 1)
    footprint()
    show("start-up added to a Python that is not watched, ms", start_up(), 1)


def take_turns(names, size):
    """As a shared machine's speed drifts."""
    runs = {name: [] for name in names}
    for _ in range(ROUNDS):
        for name in names:
            steps = SCALENE_STEPS if name == "scalene" else STEPS
            runs[name].append(train(TOOLS[name], size, steps))
    loops = {name: median(loop(run[1]) for run in turns) for name, turns in runs.items()}
    whole = {name: median(run[0] for run in turns) for name, turns in runs.items()}
    show(f"{STEPS:,} bare steps, ms each", 1000 * loops["bare"])
    for name in list(names)[1:]:
        show(f"  {name}: the loop against the bare one", loops[name] / loops["bare"])
        if name != "scalene":
            show("    the whole command against the bare one", whole[name] / whole["bare"])
    return runs


def installed(name, command):
    found = Path(command[0]).exists() and (
        command[1] != "-m" or importlib.util.find_spec(command[2])
    )
    print(f"{name} is not installed\n" * (not found), end="")
    return found


def footprint():
    for steps in (10**5, 10**6):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "counts.py").write_text(COUNTS)
            command = [*OURS, "--step=counts:step", PYTHON, "counts.py", str(steps)]
            said = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
        memory, files = map(float, said.split())
        show(f"our memory after {steps:,} steps, MB", memory, 10)
        show("  our files, MB", files, 10)


def start_up():
    """Python's own work on our .pth file. Whole starts differ by far more than that."""
    program = (
        "import site, sysconfig, timeit; home = sysconfig.get_path('purelib'); "
        "read = lambda: site.addpackage(home, 'pytest_memleak.pth', set()); "
        "print(timeit.timeit(read, number=1))"
    )
    return 1000 * float(subprocess.check_output([PYTHON, "-c", program]))
