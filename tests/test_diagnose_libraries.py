"""A leak in a library is named by its package, its version and its call."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from harness import ONLY_OURS, SUITES, Watched, marked_line

HEADERS = Path(sysconfig.get_path("include"))
pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and (HEADERS / "Python.h").exists()),
    reason="needs a C compiler and Python's headers",
)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Returns the environment of a Python that has the package, as pip would install it."""
    folder = tmp_path_factory.mktemp("installed")
    package = shutil.copytree(SUITES / "leaky_package", folder / "leaky")
    shutil.copy(SUITES / "support.py", folder / "installed_support.py")
    build = ["cc", "-shared", "-fPIC", f"-I{HEADERS}", "native.c", "-o", "native.so"]
    subprocess.run(build, cwd=package, check=True)
    (info := folder / "leaky_things-1.2.3.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: leaky-things\nVersion: 1.2.3\n")
    files = ("leaky/__init__.py", "leaky/native.so", "installed_support.py")
    (info / "RECORD").write_text("".join(f"{name},,\n" for name in files))
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ONLY_OURS['PYTHONPATH']}"}


@pytest.fixture(scope="module")
def suite(run_suite, installed):
    return run_suite("libraries", env=installed)


def first_finding(suite, name):
    suite[name].assert_failed("leak")
    finding = suite[name].entry["findings"][0]
    assert finding["line"] == marked_line(SUITES / "libraries.py", name.partition("[")[0])
    return finding


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("argument", "leaky.keep_argument"),
        ("temporary", "leaky.keep_argument"),
        ("item", "leaky.keep_item"),
        ("tensor", "leaky.keep_argument"),
        ("result", "leaky.keep_result"),
        ("callback", "leaky.keep_callbacks_result"),
        ("native", "leaky.allocate"),
        ("method", "Message.measure"),
        ("message[1]", "Message.value"),
        ("message[2]", "Message.value"),
        ("cache", "leaky.score"),
        ("container", "Writer.add"),
        ("descriptors", "leaky.open_and_forget"),
        ("threads", "leaky.Writer"),
    ],
)
def test_the_call_and_its_package_are_named(suite, name, call):
    finding = first_finding(suite, name)
    named = finding["package"], finding["version"], finding["call"]
    assert named == ("leaky-things", "1.2.3", call), suite[name].text
    assert "never freed" not in suite[name].text


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("argument", rf"made at test_libraries.py:{marked_line(SUITES / 'libraries.py', 'made')} "),
        ("argument", r"newer release of leaky-things.*Version: leaky-things 1.2.3.*20.1 KB a call"),
        ("method", r"from allocate\(\).*Try a newer release"),
        ("cache", r"maxsize=65536.*`leaky.Tokenizer.__call__.cache_clear\(\)`"),
        ("container", "Reset or empty the object"),
        ("threads", r"Call `Writer.close\(\)`"),
    ],
)
def test_the_advice_can_be_followed(suite, name, said):
    suite[name].assert_failed("leak", said)


@pytest.mark.parametrize("factor", [1, 2])
def test_memory_that_is_freed_with_its_owner_is_no_bug(suite, factor):
    case = suite[f"message[{factor}]"]
    case.assert_failed("leak", "belongs to `request`.*Make a new Message")
    assert case.entry["findings"][0]["bug_report"] == []
    assert case.entry["host_mb_per_1k"] == pytest.approx(20, rel=0.1)


def test_an_arena_that_doubles_is_judged_by_what_it_holds(suite):
    suite["an_arena_within_the_budget"].assert_passed()


def test_the_rate_of_threads_includes_their_stacks(suite):
    resident = float(re.search(r"resident ([\d.]+)", suite["threads"].output)[1])
    assert suite["threads"].entry["host_mb_per_1k"] == pytest.approx(resident, rel=0.15)


@pytest.mark.parametrize("name", ["own_list", "own_extension"])
def test_a_library_that_only_made_the_object_is_not_blamed(suite, name):
    suite[name].assert_failed("leak")
    assert {finding["package"] for finding in suite[name].entry["findings"]} == {None}


@pytest.mark.parametrize(
    ("name", "said"),
    [("tee", "Delete the branch"), ("gradient", "autograd.grad"), ("figures", r"plt\.close")],
)
def test_a_plain_python_leak_has_its_line(suite, name, said):
    if name == "figures":
        pytest.importorskip("matplotlib")
    finding = first_finding(suite, name)
    assert re.search(said, finding["fix"]) and finding["package"] is None


def test_small_steady_growth_is_followed_until_it_could_fragment(suite):
    assert first_finding(suite, "holes_that_come_late")["kind"] == "fragmentation"
    (little := suite["a_little_for_ever"]).assert_passed()
    assert 3000 <= little.entry["steps"] < 3500
    assert re.search(r"grows 0\.3\d? MB per 1,000", " ".join(little.entry["ranks"][0]["notes"]))
    assert suite["nothing"].entry["steps"] == 256


def test_a_watched_job_gets_the_same(tmp_path, installed):
    lines = "for step in range(3000):", " kept = bytes(20_000)", " leaky.keep_argument(kept)"
    (tmp_path / "job.py").write_text("\n".join(["import leaky", *lines]))
    done = Watched(tmp_path, "--step=job.py:3", "python", "job.py", env=installed).wait()
    done.assert_ended(1, "leak", "job.py:4 ", "`leaky.keep_argument` of leaky-things 1.2.3")
