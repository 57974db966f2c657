"""The tests that need a GPU, real or simulated."""

import pickle

import pytest
import torch
from harness import SUITES, Watched, marked_line, needs_a_cuda_build

pytestmark = [pytest.mark.cuda, needs_a_cuda_build]
simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the simulated GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
CHARGED = 10.24  # the allocator rounds 10,000 bytes up to 512


@pytest.fixture(scope="module")
def run_some(run_suite, on_gpus):
    def run(*arguments, quirk="", **env):
        quirks = {"PYTEST_MEMLEAK_QUIRKS": f"whole-pieces {quirk}"}
        return run_suite("cuda", *arguments, env=on_gpus | quirks | env)

    return run


@pytest.fixture(scope="module")
def suite(run_some):
    return run_some()


@pytest.fixture
def watch(tmp_path, on_gpus):
    def watch(job):
        (tmp_path / "job.py").write_text(job)
        return Watched(tmp_path, "--", "python", "job.py", env=on_gpus).wait()

    return watch


@pytest.mark.parametrize(
    "name",
    [
        "clean",
        "noisy_neighbour",
        "nccl",
        "autocast_with_a_scaler",
        "a_pinned_loader",
        "a_side_stream",
        "empty_cache",
        "the_users_own_peak",
        "a_bounded_buffer",
        *map("shapes_that_vary[{}]".format, ("uniform", "lognormal", "pareto")),
    ],
)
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
    if blind := case.checks.get("device-not-measured"):
        pytest.skip(blind)
    case.assert_failed("leak", "outside torch's allocator")
    assert case.entry["cuda_mb_per_1k"] == pytest.approx(131, rel=0.1)
    assert case.entry["findings"][0]["line"] == marked_line(SUITES / "cuda.py", "outside")


def test_a_peak(suite):
    suite["peak"].assert_failed("over_peak", "parameters.*gradients.*optimizer state.*activations")
    assert "this line has added 50" in suite["peak"].text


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


@pytest.mark.parametrize("name", ["20000-0", "200000-0", "50000-1"])
def test_a_buffer_that_grows(suite, name):
    suite[f"a_buffer_that_grows[{name}]"].assert_failed("leak", "the steps need ever more")


def test_a_peak_that_the_step_resets(suite):
    suite["a_peak_that_the_step_resets"].assert_failed("over_peak", "peaks at 50. MB")


def test_pinned_memory_counts_once(suite):
    suite["pinned_memory"].assert_failed("leak", "in pinned memory")
    assert suite["pinned_memory"].entry["host_mb_per_1k"] == pytest.approx(17, rel=0.05)


def test_out_of_memory_names_the_limit_and_has_a_peak(suite):
    suite["out_of_memory_under_a_fraction"].assert_failed("error", "fraction allows 500 MB")
    assert suite["out_of_memory_by_size"].entry["peak_cuda_mb"] >= 100


def test_looking_ahead(suite):
    suite["an_evaluation"].assert_failed("leak", "allow='kept'")
    assert suite["an_evaluation"].entry["cuda_mb_per_1k"] == pytest.approx(20.97, rel=0.05)


def test_a_context_is_never_forked(suite):
    suite["a_limit_out_of_reach"].assert_failed("inconclusive", "Set `max_steps=")


@two_gpus
def test_placement(suite):
    assert suite["two_gpus[False]"].checks == {}
    assert suite["two_gpus[True]"].checks.keys() == {"foreign-gpu", "rank-imbalance"}


@two_gpus
def test_uneven_steps_end_soon(suite):
    suite["uneven_steps"].assert_failed("error", "Rank 0 stopped while rank 1 went on")


@simulated
def test_sampling_neither_waits_nor_makes_a_context(suite):
    suite["sampling_neither_waits_nor_makes_a_context"].assert_passed()


@pytest.mark.parametrize(
    "env",
    [
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
        {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:32,garbage_collection_threshold:0.6"},
        {"PYTORCH_CUDA_ALLOC_CONF": "pinned_use_cuda_host_register:True"},
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        pytest.param({"CUDA_VISIBLE_DEVICES": "1"}, marks=two_gpus),
        pytest.param({"quirk": "private-pinned"}, marks=simulated),
    ],
    ids=lambda env: "=".join(*env.items()),
)
@pytest.mark.slow
def test_other_settings(run_some, env):
    suite = run_some("-k", "test_clean or kept_tensor or pinned_memory", **env)
    suite["clean"].assert_passed()
    suite["kept_tensor"].assert_failed("leak", "allow='kept'")
    assert suite["kept_tensor"].entry["cuda_mb_per_1k"] == pytest.approx(10.12, rel=0.05)
    assert 16 < suite["pinned_memory"].entry["host_mb_per_1k"] < 22


@simulated
@pytest.mark.parametrize("nvml", ["container", "no-nvml"])
@pytest.mark.slow
def test_without_nvml(run_some, nvml):
    chosen = "test_clean or cuda_malloc or noisy_neighbour or kept_tensor"
    suite = run_some("-k", chosen, quirk=nvml)
    suite["kept_tensor"].assert_failed("leak")
    for name, checks in (("clean", []), ("noisy_neighbour", ["device-not-measured"])):
        suite[name].assert_passed()
        assert list(suite[name].checks) == checks
    if nvml == "container":  # but it shows that nothing else is on the device
        suite["cuda_malloc"].assert_failed("leak", "outside torch's allocator")
    else:
        assert "moved by 131 MB" in suite["cuda_malloc"].checks["device-not-measured"]


@simulated
@pytest.mark.slow
def test_no_signal_at_all_is_inconclusive(run_some):
    suite = run_some("-k", "test_clean", quirk="no-nvml", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    suite["clean"].assert_failed("inconclusive", "cuda:0")


@simulated
@pytest.mark.slow
def test_a_driver_that_is_too_old(run_some):
    suite = run_some("-k", "test_auto and not cast", quirk="old-driver")
    suite["auto"].assert_passed()
    assert "chose cpu" in suite["auto"].output


JOB = """
import torch
model, kept = torch.nn.Linear(16, 4).cuda(), []
optimizer = torch.optim.SGD(model.parameters())
for step in range(3000):
    model(torch.ones(8, 16, device="cuda")).sum().backward()
    optimizer.step()
    kept.append(torch.empty({}, dtype=torch.uint8, device="cuda"))
"""


@pytest.mark.parametrize(("size", "code", "verdict"), [(0, 0, "pass"), (10_000, 1, "leak")])
@pytest.mark.slow
def test_a_command(watch, size, code, verdict):
    job = watch(JOB.format(size))
    job.assert_ended(code, verdict, "job.py:8" * code)
    assert job.entry["cuda_mb_per_1k"] == pytest.approx(CHARGED * code, abs=0.2)


@simulated
@pytest.mark.slow
def test_a_lone_process_in_nvml_that_is_not_ours(watch):
    foreign = (
        "import pynvml, types\n"
        "server = types.SimpleNamespace(pid=4242, usedGpuMemory=30 * 2**20)\n"
        "pynvml.nvmlDeviceGetComputeRunningProcesses = lambda _: [server]"
    )
    job = watch(foreign + JOB.format(100_000))
    job.assert_ended(1, "leak", "CUDA memory on rank 0")
    assert job.entry["cuda_mb_per_1k"] == pytest.approx(100.35, rel=0.02)


COLLECTIVES = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4).cuda())
optimizer = torch.optim.SGD(model.parameters())
for step in range(1000):
    model(torch.ones(8, 16, device="cuda")).sum().backward()
    dist.all_reduce(torch.ones(1, device="cuda"))
    optimizer.step()
"""


@pytest.mark.slow
def test_nccls_flight_recorder_is_no_growth(watch):
    job = watch(COLLECTIVES)
    job.assert_ended(0, "pass")
    assert job.entry["host_mb_per_1k"] == pytest.approx(0, abs=1)
