"""The forecast against a plain run, and the cost of watching a large job and a long one."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from pytest_memleak.command.clock import Recorder
from pytest_memleak.command.journal import Journal
from pytest_memleak.probes.job import Reading
from pytest_memleak.signals import LIVE_PARTS
from pytest_memleak.support import codec

from .common import SUITES, show

KINDS = (
    *("tensors", "fragmentation", "native", "buffer"),
    *("ever-larger", "validation", "workers", "ranks", "forked-ranks"),
)
LIMIT_MB, TRIAL_STEPS = 2500, 800
CROWD = [sys.executable, str(SUITES / "crowd.py"), "2000", "0.05"]
RANKS = WORKERS = 8
WEEK_SECONDS, READING_SECONDS, EPOCH_SECONDS = 7 * 86_400, 5, 600


def main():
    for kind in KINDS:
        forecast(kind)
    crowd()
    week()


def watched(command, *options):
    with tempfile.TemporaryDirectory() as folder:
        ours = [sys.executable, "-m", "pytest_memleak", "run", "--json=out.json", *options]
        done = subprocess.run([*ours, *command], cwd=folder, capture_output=True, text=True)
        return json.loads(Path(folder, "out.json").read_text())["tests"][0], done.stdout


def forecast(kind):
    script = [sys.executable, str(SUITES / "growth.py"), kind]
    limit = LIMIT_MB // 3 if kind == "fragmentation" else LIMIT_MB  # whose steps are slow
    reached = int(subprocess.check_output([*script, "until", str(limit)]))
    result, _ = watched([*script, str(TRIAL_STEPS)], f"--set=host_limit_mb={limit}")
    error = result["forecast"]["steps_left"] / (reached - result["steps"]) - 1
    show(f"{kind}: error in the steps left until step {reached:,.0f}", error, 0.2, -0.2)


def crowd():
    bare = json.loads(subprocess.check_output(CROWD))
    result, said = watched(CROWD)
    ours = json.loads(said)
    show("processes in the timeline", len(result["timeline"]), least=RANKS * (1 + WORKERS))
    in_a_rank = (ours["hooks"] - bare["hooks"]) / ours["loop"]
    in_the_watcher = ours["watcher"] / ours["loop"]
    show("a rank's CPU time in our hooks, as a share of its loop", in_a_rank)
    show("the watcher's share of one core", in_the_watcher)
    show("the job against a bare one, by both", 1 + in_a_rank + in_the_watcher / RANKS, 1.01)
    show("  the two loops, which is noisy", ours["loop"] / bare["loop"])


def week():
    """Feeds the real recorder and a real journal. The workers start anew in each epoch."""
    before = psutil.Process().memory_info().rss
    recorder = Recorder(1)
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(folder, "rank")
        for second in range(0, WEEK_SECONDS, READING_SECONDS):
            first_worker = 100 + second // EPOCH_SECONDS * RANKS * WORKERS
            ranks = [(1 + rank, 0) for rank in range(RANKS)]
            workers = [(first_worker + n, 1 + n % RANKS) for n in range(RANKS * WORKERS)]
            size = 10**9 + second * (1 + second % 7)
            readings = [Reading(*pids, "train.py", size, 0, size, 0) for pids in ranks + workers]
            recorder.add(second, readings)
            journal.add(second, dict.fromkeys(LIVE_PARTS, size))
        files = sum(file.stat().st_size for file in Path(folder).iterdir())
    gained = psutil.Process().memory_info().rss - before
    show("a simulated week: the watcher's gain of resident memory, MB", gained / 1e6, 10)
    show("  a rank's journal, MB", files / 1e6, 1)
    timeline = json.dumps(codec.encode(recorder.timeline.shown()))
    show("  the timeline in the report, MB", len(timeline) / 1e6, 1)
