"""`pytest-memleak history` on 100 and on 1,000 reports of 50 tests."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .common import run, show


def write(folder, count):
    """From a real result. One test in ten creeps, and one in ten steps up."""
    report, rng = json.loads(run("commit", "-k", "small_leak and fresh").report), random.Random(0)
    (model,) = report["tests"]
    for number in range(count):
        tests = []
        for index in range(50):
            rise = {0: 3 * number / count, 1: 3 * (number > count / 2)}.get(index % 10, 0)
            rate = round(rise + rng.gauss(0, 0.05), 4)
            rank = model["ranks"][0]
            live = rank["signals"][0] | {"rate": rate, "low": rate - 0.15, "high": rate + 0.15}
            rank = rank | {"host_mb_per_1k": rate, "signals": [live, *rank["signals"][1:]]}
            name = f"test_models.py::test_{index}"
            tests.append(model | {"nodeid": name, "host_mb_per_1k": rate, "ranks": [rank]})
        created = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(1.7e9 + 3600 * number))
        environment = report["environment"] | {"commit": f"{rng.getrandbits(160):040x}"}
        whole = report | {"tests": tests, "created": created, "environment": environment}
        Path(folder, f"{number:04}.json").write_text(json.dumps(whole, separators=(",", ":")))


def main():
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        write(folder, 1000)
        paths = sorted(Path(folder).iterdir())
        for count in (100, 1000):
            command = [sys.executable, "-m", "pytest_memleak", "history", f"--dir={folder}/page"]
            began = time.perf_counter()
            process = subprocess.Popen([*command, *paths[:count]], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            seconds[count] = time.perf_counter() - began
    show("seconds for 1,000 reports", seconds[1000], most=30)
    show("MB for them", usage.ru_maxrss * 1024 / 1e6, most=1000)
    show("time for a tenth of them, against all", seconds[100] / seconds[1000])
