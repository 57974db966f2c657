"""The examples run green, and each expected failure fails for its own reason."""

import shutil

import pytest
import torch
from harness import SUITES, needs_a_cuda_build, run_pytest


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return shutil.copytree(
        SUITES.parents[1] / "examples", tmp_path_factory.mktemp("a") / "examples"
    )


@pytest.fixture(scope="module")
def suite(examples):
    return run_pytest(examples, "--memleak-report")


def test_the_run_is_green(suite):
    assert suite.code == 0, suite.stdout


@pytest.mark.parametrize(
    ("name", "holder"),
    [
        ("forward[LeakyClassifier]", "model.features"),
        ("train[LeakyClassifier]", "model.features"),
        ("ddp[LeakyClassifier]", "model.features"),
        ("epochs[CachedCrops]", "dataset.cache"),
        ("attention[Broken]", "attention"),
    ],
)
def test_a_leak_names_its_holder(suite, name, holder):
    assert suite[name].verdict == "leak"
    assert suite[name].entry["findings"][0]["holder"] == holder


def test_the_native_leak_has_its_size(suite):
    assert suite["attention[Broken]"].entry["host_mb_per_1k"] == pytest.approx(10, rel=0.1)


def test_the_peak_is_the_optimizers(suite):
    case = suite["fine_tune[cpu-all]"]
    assert case.verdict == "over_peak"
    assert case.entry["ranks"][0]["breakdown_mb"]["optimizer state"] == pytest.approx(470, abs=0.5)


@pytest.mark.parametrize(
    ("name", "check"), [("group_unused", "group-unused"), ("loader[cpu-None]", "same-batches")]
)
def test_a_health_check_fires(suite, name, check):
    assert (suite[name].outcome, suite[name].verdict) == ("xfailed", "unhealthy")
    assert check in suite[name].checks


@pytest.mark.cuda
@needs_a_cuda_build
def test_the_reasons_on_gpus(examples):
    suite = run_pytest(examples, "-k", "OnDevice or placement or cuda")
    assert suite.code == 0, suite.stdout
    assert {case.outcome for case in suite.cases.values()} == {"passed", "xfailed"}
    assert "caching_allocator_alloc" in suite["attention[BrokenOnDevice]"].entry["message"]
    assert "shared-gpu" in suite["placement[0]"].checks
    assert "same-batches" in suite["loader[cuda-None]"].checks
    peak = suite["fine_tune[cuda-all]"]
    assert peak.verdict == "over_peak"
    assert peak.entry["peak_cuda_mb"] > peak.entry["settings"]["max_peak_cuda_mb"]
    assert bool(peak.entry["simulated"]) != torch.cuda.is_available()
