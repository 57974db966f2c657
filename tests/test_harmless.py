"""A job does the same watched as alone, whichever search its leak starts.

suites/awkward.py notes its numbers, its compiled graphs and the step at which each object dies.
"""

import os
import shutil
import subprocess
import sys
from operator import attrgetter

import pytest
from harness import JOB, SUITES, Watched, slow

from pytest_memleak.command.watcher import Command, Watcher
from pytest_memleak.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the job forks and calls glibc")

# The kind of finding that shows each leak's search to have run.
LEAKS = {
    "none": None,
    "container": "container",
    "library": "container",
    "graph": "graph",
    "bounded": None,
    "by_index": None,
    "garbage": "garbage",
    "retained": "retained",
    "tensor_in_c": "unreachable",
    "bytes_in_c": "python-allocation",
    "opaque": "container",
    "native": "native",
    "module": "module",
    "descriptors": "handles",
    "threads": "handles",
}
# A loop that is only watched is neither forked nor collected.
WHEN_ONLY_WATCHED = {"bounded": "container", "garbage": "python-allocation", "module": "native"}
FEW = ("none", "container", "retained", "native")
STEPS = 1000  # of a loop that is only watched


def watch_a_command(folder, company, leaks):
    job = f"python awkward.py watched command {company} {STEPS} {' '.join(leaks)}"
    command = Command(job.split(), "job", Settings(), folder, cwd=folder, env=os.environ | JOB)
    with Watcher.prepared(command) as watcher, (folder / "output").open("w") as output:
        watcher.run(lambda _: None, output=output.fileno())
    assert (folder / "output").read_text() == "".join(f"{leak} ended with 0\n" for leak in leaks)
    # The report has only the first findings of all processes.
    states = sorted(watcher.states, key=attrgetter("began"))
    kinds = ({finding.kind for finding in state.recording.explanation.findings} for state in states)
    return folder / "watched", dict(zip(leaks, kinds, strict=True))


def watch_in_tests(run_suite, way, company, leaks):
    files = {"awkward.py": (SUITES / "awkward.py").read_text()}
    env = {"WAY": way, "COMPANY": company, "LEAKS": " ".join(leaks)}
    suite = run_suite("harmless", files=files, env=env)
    entries = {leak: suite[f"job[{leak}]"].entry for leak in leaks}
    assert all(entry["verdict"] != "error" for entry in entries.values()), suite.stdout
    if way == "function" and "bounded" in leaks:
        # Its limit was tried in a copy, where the seal keeps this step from its socket and files.
        assert entries["bounded"]["verdict"] == "inconclusive"
    kinds = {leak: {one["kind"] for one in entry["findings"]} for leak, entry in entries.items()}
    return suite.folder / "watched", kinds


def diary(folder):
    return (folder / "diary").read_text().splitlines()


@pytest.mark.parametrize(
    ("way", "company", "leaks"),
    [
        ("command", "none", FEW),
        ("function", "none", FEW),
        slow("command", "none", LEAKS),
        slow("function", "none", LEAKS),
        slow("command", "threads", FEW),
        slow("loop", "none", LEAKS),
        slow("watch", "none", LEAKS),
        slow("function", "threads", FEW),
        slow("watch", "threads", FEW),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_watched_as_alone(tmp_path, run_suite, way, company, leaks):
    shutil.copy(SUITES / "awkward.py", tmp_path)
    if way == "command":
        watched, kinds = watch_a_command(tmp_path, company, leaks)
    else:
        watched, kinds = watch_in_tests(run_suite, way, company, leaks)
    steps = {leak: int(diary(watched / leak)[-1].split()[0]) for leak in leaks}
    command = [
        sys.executable,
        "awkward.py",
        "alone",
        way,
        company,
        str(max(steps.values())),
        "none",
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | JOB, check=True)
    alone = tmp_path / "alone/none"
    for leak in leaks:
        expected = [line for line in diary(alone) if int(line.split()[0]) <= steps[leak]]
        assert diary(watched / leak) == expected, leak
        # pytest itself fixes the temporary folder, so only a command can leave that alone.
        for name in ("left", "tempdir") if way == "command" else ("left",):
            assert (watched / leak / name).read_text() == (alone / name).read_text(), leak
    expected = LEAKS | (WHEN_ONLY_WATCHED if way in ("command", "watch") else {})
    for leak in leaks if company == "none" else ():  # threads make some searches give up
        assert expected[leak] in (kinds[leak] or {None}), kinds


@pytest.mark.parametrize(
    "step", [[], slow(["--step=compiled.py:train_step"])], ids=["modules", "step"]
)
def test_a_model_compiles_the_same_graphs(tmp_path, step):
    shutil.copy(SUITES / "compiled.py", tmp_path)
    job = ["python", "compiled.py", *(["train"] if step else [])]
    alone = subprocess.check_output(job, cwd=tmp_path, env=os.environ | JOB, text=True)
    done = Watched(tmp_path, *step, *job).wait()
    done.assert_ended(0, "pass")
    assert (done.stdout, done.entry["steps"]) == (alone, 300)


def test_a_temporary_folder_can_still_be_chosen_after_torch_is_imported(tmp_path):
    choose = "os.environ['TMPDIR'] = os.getcwd()"
    job = f"import os, tempfile, torch; {choose}; print(tempfile.gettempdir())"
    assert Watched(tmp_path, "python", "-c", job).wait().stdout == f"{tmp_path}\n"
