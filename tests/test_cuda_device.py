"""The tests that need a GPU. From a checkout: python -m pytest tests/test_cuda_device.py"""

import pickle

import pytest
import torch
from harness import SUITES, marked_line

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
CHARGED = 10.24  # the allocator rounds 10,000 bytes up to 512


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("cuda")


@pytest.mark.parametrize("name", ["clean", "noisy_neighbour", "nccl"])
def test_clean(suite, name):
    suite[name].assert_passed()
    assert suite[name].entry["cuda_mb_per_1k"] == pytest.approx(0, abs=0.1)


def test_a_cpu_test_makes_no_context(suite):
    suite["no_context_for_a_cpu_test"].assert_passed()


def test_a_kept_tensor_is_measured_exactly(suite):
    suite["kept_tensor"].assert_failed("leak", "tensor leak", "uint8, cuda:0")
    assert suite["kept_tensor"].entry["cuda_mb_per_1k"] == pytest.approx(CHARGED, rel=0.01)
    (snapshot,) = (suite.folder / "memleak-report").glob("*kept-tensor*.pickle")
    assert pickle.loads(snapshot.read_bytes())["segments"]


@pytest.mark.parametrize("kept", ["tensor", "graph"])
def test_the_line_is_named(suite, kept):
    suite[f"kept_{kept}"].assert_failed("leak", "^CUDA memory on rank 0")
    line = suite[f"kept_{kept}"].entry["findings"][0]["line"]
    assert line == marked_line(SUITES / "cuda.py", kept)


def test_a_leak_outside_the_allocator(suite):
    case = suite["cuda_malloc"]
    if blind := [note for note in case.entry["ranks"][0]["notes"] if "not measured" in note]:
        pytest.skip(blind[0])
    case.assert_failed("leak", "outside torch's allocator")
    assert case.entry["cuda_mb_per_1k"] == pytest.approx(131, rel=0.1)


def test_a_peak(suite):
    suite["peak"].assert_failed("over_peak", "parameters.*gradients.*optimizer state.*activations")


@pytest.mark.parametrize(
    ("cause", "verdict", "said"),
    [
        ("growth", "leak", "because of growth"),
        ("size", "error", "doesn't fit"),
        ("fragmentation", "error", "because of fragmentation"),
        ("a_neighbour", "error", "because of a neighbour"),
    ],
)
def test_out_of_memory(suite, cause, verdict, said):
    suite[f"out_of_memory_by_{cause}"].assert_failed(verdict, said)


def test_two_ranks_on_one_gpu(suite):
    case = suite["two_ranks_on_one_gpu"]
    case.assert_failed("leak", "^CUDA memory on rank 1")
    rates = [rank["cuda_mb_per_1k"] for rank in case.entry["ranks"]]
    assert rates == pytest.approx([0, CHARGED], abs=0.1)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocator_settings(run_suite, setting):
    suite = run_suite(
        "cuda", "-k", "clean or kept_tensor", env={"PYTORCH_CUDA_ALLOC_CONF": setting}
    )
    suite["clean"].assert_passed()
    suite["kept_tensor"].assert_failed("leak")
    assert suite["kept_tensor"].entry["cuda_mb_per_1k"] == pytest.approx(10.12, rel=0.02)
