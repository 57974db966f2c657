"""`pytest-memleak history` on 100 and on 1,000 reports of 50 tests."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .common import run, show

# `ru_maxrss` would include the peak of this process, which a child inherits.
WITH_ITS_PEAK = """
from pytest_memleak.__main__ import main
assert main() == 0
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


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
            command = [sys.executable, "-c", WITH_ITS_PEAK, "history", f"--dir={folder}/page"]
            began = time.perf_counter()
            peak_kb = int(subprocess.check_output([*command, *paths[:count]]).split()[-1])
            seconds[count] = time.perf_counter() - began
    show("seconds for 1,000 reports", seconds[1000], most=30)
    show("MB for them", peak_kb * 1024 / 1e6, most=1000)
    show("time for a tenth of them, against all", seconds[100] / seconds[1000])
