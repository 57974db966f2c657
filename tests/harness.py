"""Run real pytest in a process of its own, and read back what it decided."""

import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest
from packaging.version import Version

import pytest_memleak
from pytest_memleak.simulate.toolkit import OLDEST_TORCH

SUITES = Path(__file__).parent / "suites"
# Loading every installed plugin in every rank would be most of these tests' time.
ONLY_OURS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_memleak.plugin",
    "PYTHONIOENCODING": "utf-8",
    "PYTHONPATH": str(Path(pytest_memleak.__file__).parents[1]),  # it need not be installed
}


@dataclass
class Case:
    outcome: str  # passed, failed, error, skipped or xfailed
    text: str
    output: str
    properties: dict
    entry: dict

    @property
    def verdict(self):
        return self.entry["verdict"]

    @property
    def checks(self):
        return {check["name"]: check["message"] for check in self.entry["checks"]}

    def assert_passed(self):
        assert (self.outcome, self.verdict) == ("passed", "pass"), self.text

    def assert_failed(self, verdict, *patterns):
        assert self.outcome in ("failed", "error"), self.entry
        assert self.verdict == verdict, self.text
        for pattern in patterns:
            assert re.search(pattern, self.text, re.DOTALL), self.text


@dataclass
class Suite:
    folder: Path
    code: int
    stdout: str
    cases: dict

    def __getitem__(self, name):
        assert f"test_{name}" in self.cases, self.stdout
        return self.cases[f"test_{name}"]


def run_pytest(folder, *arguments, env=None, launcher=(), plugins=False, timeout=560):
    command = [sys.executable, *launcher, "-m", "pytest", "--memleak-json=out.json"]
    command += ["--junitxml=out.xml", "-o", "junit_logging=all", *arguments]
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | ({} if plugins else ONLY_OURS) | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert (folder / "out.json").exists(), done.stdout
    report = json.loads((folder / "out.json").read_text())
    entries = {entry["nodeid"].split("::")[-1]: entry for entry in report["tests"]}
    cases = {}
    for element in ElementTree.parse(folder / "out.xml").iter("testcase"):
        outcome, text = "passed", ""
        for tag, word in (("skipped", "skipped"), ("error", "error"), ("failure", "failed")):
            if (found := element.find(tag)) is not None:
                outcome = "xfailed" if found.get("type") == "pytest.xfail" else word
                text = found.text or found.get("message")
        cases[element.get("name")] = Case(
            outcome,
            text,
            "".join(element.findtext(f"system-{stream}", "") for stream in ("out", "err")),
            {p.get("name"): p.get("value") for p in element.iter("property")},
            entries.get(element.get("name")),
        )
    return Suite(folder, done.returncode, done.stdout, cases)


# The scripts of a job find this Python first, and listen on loopback only.
JOB = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Watched:
    """`pytest-memleak run`, started in a folder."""

    def __init__(self, folder, *arguments, env=None, prefix=(), **options):
        self.folder = folder
        command = [
            *prefix,
            sys.executable,
            "-m",
            "pytest_memleak",
            "run",
            "--json=out.json",
            *arguments,
        ]
        with open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as err:
            env = os.environ | JOB | (env or {})
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=out, stderr=err, **options
            )

    def wait(self):
        self.code = self.process.wait(300)
        return self

    def wait_until(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.stderr
            time.sleep(0.05)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def entry(self):
        (entry,) = json.loads((self.folder / "out.json").read_text())["tests"]
        return entry

    def assert_ended(self, code, verdict, *patterns):
        assert (self.code, self.entry["verdict"]) == (code, verdict), self.stderr
        for pattern in patterns:
            assert re.search(pattern, self.stderr, re.DOTALL), self.stderr


_TORCH = Version(importlib.metadata.version("torch")).release
needs_a_cuda_build = pytest.mark.skipif(
    not importlib.util.find_spec("nvidia") or _TORCH < OLDEST_TORCH,
    reason="needs a CUDA build of a torch that the simulator supports",
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def marked_line(file, tag):
    """The number of the line that ends in `# culprit: <tag>`."""
    lines = Path(file).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# culprit: {tag}")]
    return number
