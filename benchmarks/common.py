"""Run a file from suites/ under real pytest, and print figures against their targets."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SUITES = Path(__file__).parent / "suites"
OURS = "pytest_memleak.plugin"
missed = []


@dataclass
class Run:
    seconds: float
    report: str  # the JSON
    figures: dict  # what the tests recorded, a list for each name
    output: str

    @property
    def tests(self):
        return {t["nodeid"].partition("::test_")[2]: t for t in json.loads(self.report)["tests"]}


def run(suite, *arguments, plugin=OURS, env=None, report=True):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(SUITES, Path(name, "suites")))
        (folder / "pytest.ini").write_text("[pytest]\n")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"{suite}.py", *arguments]
        command += ["--memleak-json=out.json"] * (report and plugin == OURS)
        alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": plugin}
        began = time.perf_counter()
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | alone | (env or {}),
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - began
        if done.returncode not in (0, 1):
            sys.exit(done.stdout + done.stderr)
        figures = {}
        for line in _read(folder / "figures").splitlines():
            key, value = json.loads(line)
            figures.setdefault(key, []).append(value)
        return Run(seconds, _read(folder / "out.json"), figures, done.stdout)


def _read(path):
    return path.read_text() if path.exists() else ""


def show(label, value, most=None, least=None):
    target = f"at most {most}" if most is not None else f"at least {least}" * (least is not None)
    miss = (most is not None and value > most) or (least is not None and value < least)
    missed.extend([label] * bool(miss))
    print(f"{label:66}{value:9.4g}  {target}{'  MISSED' * bool(miss)}", flush=True)


def show_wrong(label, tests, is_right):
    wrong = {name: test for name, test in tests.items() if not is_right(name, test)}
    for name, test in wrong.items():
        print(f"{name}: {test['verdict']}\n{test['message']}")
    show(f"{label}, of {len(tests)}", len(wrong), most=0)
