"""Where torch is missing or too old, all that needs none works, and the rest says what it needs."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import ONLY_OURS, SUITES, Watched, marked_line, run_pytest, slow

# The harness would put the folder of our package on the path, and torch may lie beside it.
ENV = ONLY_OURS | {"PYTHONPATH": ""}
# This torch has only what a forked rank resets, in every version. Any other use of it fails.
OLD_TORCH = """
import random
__version__, default_generator, set_num_threads = "1.13.1", random.Random(), int
"""
WHAT_IS_NEEDED = {
    "missing": "needs torch, which is not installed; install it, or pytest-memleak[torch]",
    "old": "needs torch 2.4 or newer, but torch 1.13.1 is installed",
}


@pytest.fixture(scope="module", params=["missing", slow("old")])
def torch_is(request, tmp_path_factory):
    """Makes `sys.executable` a Python that has links to all of our packages but torch."""
    home = tmp_path_factory.mktemp("venv")
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "torch" not in package.name:
            (packages / package.name).symlink_to(package)
    if request.param == "old":
        (packages / "torch").mkdir()
        (packages / "torch/__init__.py").write_text(OLD_TORCH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(home / "bin/python"))
        yield request.param


def run(tmp_path_factory, *arguments):
    folder = tmp_path_factory.mktemp("suite")
    shutil.copy(SUITES / "without_torch.py", folder / "test_it.py")
    (folder / "pytest.ini").write_text("[pytest]\n")
    return run_pytest(folder, *arguments, env=ENV)


@pytest.fixture(scope="module")
def suite(torch_is, tmp_path_factory):
    return run(tmp_path_factory, "--memleak-report", "-k", "not unmarked")


def assert_leak_found(entry, file, tag):
    assert entry["verdict"] == "leak", entry["message"]
    assert entry["host_mb_per_1k"] == pytest.approx(20, rel=0.05)
    finding = entry["findings"][0]
    assert (finding["line"], finding["holder"]) == (marked_line(SUITES / file, tag), "kept")


@pytest.mark.parametrize("way", ["function", "here", "steps", "watch", "marker"])
def test_the_fixture_and_the_marker(suite, way):
    suite[f"{way}[0]"].assert_passed()
    assert_leak_found(suite[f"{way}[20000]"].entry, "without_torch.py", "handle")
    assert suite[f"{way}[20000]"].entry["isolated"] == (way != "here")


def test_measure(suite):
    assert suite["measure"].outcome == "passed", suite["measure"].text


def test_memleak_all(torch_is, tmp_path_factory):
    suite = run(tmp_path_factory, "--memleak-all", "-k", "unmarked")
    suite["unmarked[0]"].assert_passed()
    assert_leak_found(suite["unmarked[20000]"].entry, "without_torch.py", "handle")


def test_a_watched_command(torch_is, tmp_path):
    shutil.copy(SUITES / "serve.py", tmp_path)
    command = (sys.executable, "serve.py", "1000", "20000")
    job = Watched(tmp_path, "--step=serve:handle", "--", *command, env=ENV).wait()
    assert job.code == 1, job.stderr
    assert_leak_found(job.entry, "serve.py", "serve")


def test_reports(suite):
    assert (suite.folder / "memleak-report/index.html").stat().st_size
    script = "import pytest_memleak; print(len(pytest_memleak.load_report('memleak-report')))"
    env = os.environ | ENV
    rows = subprocess.check_output([sys.executable, "-c", script], cwd=suite.folder, env=env)
    assert int(rows) == len(json.loads((suite.folder / "out.json").read_text())["tests"])


@pytest.mark.parametrize("feature", ["ranks", "cuda", "device", "forward", "train"])
def test_a_feature_that_needs_torch_says_so(suite, torch_is, feature):
    case = suite[f"needs_{feature}"]
    case.assert_failed("error")
    assert case.text.endswith(WHAT_IS_NEEDED[torch_is])
    assert "\n" not in case.text
