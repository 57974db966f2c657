"""The same job gets the same verdict, rate and finding, whichever way it is measured."""

import json
import shutil

import pytest
from harness import SUITES, Watched, marked_line, slow

WAYS = ("call", "steps", "watch", "unmarked", "measure", "command", slow("command-stop"))
# For each job: its verdict, its MB per 1,000 steps, and the kind and holder of its first finding.
EXPECTED = {
    "Clean": ("pass", 0, None, None),
    "Bounded": ("pass", 0, None, None),
    "Tensors": ("leak", 40.5, "container", "kept"),
    "Native": ("leak", 40, "native", None),
    "Descriptors": ("leak", 0, "handles", None),
}


@pytest.fixture(scope="module")
def suite(run_suite):
    files = {"jobs.py": (SUITES / "jobs.py").read_text()}
    return run_suite("ways_in", "--memleak-all", "--memleak-set=max_steps=600", files=files)


def result_of(way, job, suite, folder):
    if way == "measure":
        return json.loads((suite.folder / f"measure-{job}.json").read_text())
    if not way.startswith("command"):
        return suite[f"{way}[{job}]"].entry
    shutil.copy(SUITES / "jobs.py", folder)
    options = ["--stop", "--set=max_steps=400"] if way == "command-stop" else []
    return Watched(folder, *options, "python", "jobs.py", job).wait().entry


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("job", EXPECTED)
def test_same_result(suite, tmp_path, job, way):
    verdict, rate, kind, holder = EXPECTED[job]
    result = result_of(way, job, suite, tmp_path)
    assert result["verdict"] == verdict, result["message"]
    assert result["host_mb_per_1k"] == pytest.approx(rate, rel=0.05, abs=1)
    found = [
        (
            finding["kind"],
            finding["file"],
            finding["line"],
            (finding["holder"] or ".").rpartition(".")[2],
        )
        for finding in result["findings"]
    ]
    expected = (
        [(kind, "jobs.py", marked_line(SUITES / "jobs.py", job), holder or "")] if kind else []
    )
    assert found == expected, result["message"]
