"""200 distributed tests, each with a fault on a random rank at a random place."""

import contextlib
import os
import re
import tempfile

import psutil

from .common import run, show, show_wrong

SAID = {
    "raise": "ZeroDivisionError",
    "kill": "Rank {rank} was killed by SIGKILL",
    "segfault": "Rank {rank} was killed by SIGSEGV",
    "exit": "Rank {rank} exited with code 3",
    "hang": r"(Rank {rank}|Ranks [\d, and]*{rank}[\d, and]*) hung",
}


def is_right(name, test):
    fault, _, rank, *_ = name.removeprefix("fault[").split("-")
    if fault in SAID:
        return test["outcome"] == "failed" and re.search(
            SAID[fault].format(rank=rank), test["message"]
        )
    return test["verdict"] == {"none": "pass", "skip": "skipped"}[fault]


def main():
    with tempfile.TemporaryDirectory() as folder:
        done = run("faulty", env={"TMPDIR": folder})
        left = [name for name in os.listdir(folder) if not name.startswith("torchinductor")]
    orphans = 0
    for pid, seen in done.figures["process"]:
        with contextlib.suppress(psutil.NoSuchProcess):
            orphans += psutil.Process(pid).create_time() <= seen
    show_wrong("wrong outcomes", done.tests, is_right)
    show("tests that reported", len(done.tests), least=200)
    show("processes left", orphans, most=0)
    show("temporary files left", len(left), most=0)
