"""Run real pytest in a process of its own, and read back what it decided."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest_memleak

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


def marked_line(file, tag):
    """The number of the line that ends in `# culprit: <tag>`."""
    lines = Path(file).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# culprit: {tag}")]
    return number
