"""The examples run green, and each expected failure fails for its own reason."""

import shutil

import pytest
from harness import SUITES, run_pytest


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy") / "examples"
    shutil.copytree(SUITES.parents[1] / "examples", folder)
    return run_pytest(folder, "--memleak-report")


def test_the_run_is_green(suite):
    assert suite.code == 0, suite.stdout


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("forward[LeakyClassifier]", "`model.features`"),
        ("train[LeakyClassifier]", "`model.features`"),
        ("ddp[LeakyClassifier]", "`model.features`"),
        ("epochs[CachedCrops]", "In DataLoader worker 0: `dataset.cache`"),
        ("attention[Broken]", "`attention` leaks 10 KB a call"),
        ("group_unused", "group-unused"),
        ("fine_tune[cpu-all]", "optimizer state 470 MB"),
        ("loader[cpu-None]", "same-batches"),
    ],
)
def test_the_reason(suite, name, said):
    assert said in suite[name].entry["message"]
