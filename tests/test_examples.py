"""The examples run green, and each expected failure fails for its own reason."""

import shutil

import pytest
import torch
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


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("attention[BrokenOnDevice]", "caching_allocator_alloc"),
        ("placement[0]", "shared-gpu"),
        ("fine_tune[cuda-all]", "CUDA memory on rank 0 peaks"),
        ("loader[cuda-None]", "same-batches"),
    ],
)
def test_the_reason_on_gpus(suite, name, said):
    assert said in suite[name].entry["message"]
