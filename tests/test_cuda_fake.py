"""CUDA verdicts without a GPU. test_cuda_device.py has the tests that need one."""

import inspect
import itertools
import pickle
import random
import sys
from pathlib import Path

import pynvml
import pytest
import torch
from fake_cuda import GB, Machine

from pytest_memleak import MemleakError, measure
from pytest_memleak.probes.cuda import CudaProbe
from pytest_memleak.probes.driver import Driver, Unavailable
from pytest_memleak.ranks.devices import choose_backend, choose_device
from pytest_memleak.recording import Totals
from pytest_memleak.result import RankResult
from pytest_memleak.settings import Settings
from pytest_memleak.verdict import health


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def gpu(machine):
    return machine.visible[0]


def run(step, **keywords):
    # The stand-ins for kept blocks are host objects.
    defaults = {"max_steps": 2000, "diagnose_seconds": 0, "max_host_mb_per_1k": 50}
    return measure(step, **defaults | keywords)


def growing(gpu, name, count):
    def step():
        gpu.allocate(10**7)
        setattr(gpu, name, getattr(gpu, name) + count)

    return step


def test_the_fake_uses_the_libraries_names():
    for key in ("allocated_bytes.{all,", "reserved_bytes.{all,", "{current,peak,"):
        assert key in torch.cuda.memory_stats.__doc__
    for key in ("segments", "blocks", "frames", "filename", "line", "active_allocated"):
        assert key in torch.cuda.memory._snapshot.__doc__
    assert {"pid", "usedGpuMemory"} <= dict(pynvml.c_nvmlProcessInfo_t._fields_).keys()
    if torch.version.cuda:
        assert torch._C._cuda_hasPrimaryContext
        library = (Path(torch.__file__).parent / "lib/libc10_cuda.so").read_bytes()
        assert b"Tried to allocate " in library
        assert b" is allocated by PyTorch" in library
    assert not issubclass(pynvml.NVMLLibraryMismatchError, pynvml.NVMLError)


def test_a_cpu_step_leaves_cuda_alone(machine):
    machine.fail("nvmlInit", AssertionError("NVML was started"))
    result = run(lambda: None)
    assert (result.verdict, result.cuda_mb_per_1k, result.peak_cuda_mb) == ("pass", None, None)


def test_a_clean_step_beside_a_growing_neighbour(gpu):
    rng = random.Random(0)

    def step():
        gpu.allocate(10**7)
        gpu.others[1] = min(gpu.others.get(1, 0) + rng.randrange(10**8), 15 * GB)

    result = run(step)
    assert (result.verdict, result.cuda_mb_per_1k) == ("pass", 0)
    assert not any("cuda:1" in signal.name for signal in result.ranks[0].signals)


def test_a_tensor_leak_on_the_second_device(machine):
    first, second = machine.visible
    kept = []
    result = run(lambda: (first.allocate(512), kept.append(second.allocate(10_000))))
    assert result.verdict == "leak"
    assert result.cuda_mb_per_1k == pytest.approx(10.24, rel=0.01)
    assert result.message.startswith("CUDA memory on rank 0 (cuda:1) grows 10.2 MB per 1,000")
    assert "tensor leak" in result.message
    assert "16 GB limit" in result.message


@pytest.mark.parametrize(("count", "verdict"), [(4000, "pass"), (6000, "leak"), (10**5, "leak")])
def test_a_leak_outside_the_allocator(gpu, count, verdict):
    result = run(growing(gpu, "raw", count), max_steps=10_000)
    assert result.verdict == verdict
    if verdict == "leak":
        assert result.cuda_mb_per_1k == pytest.approx(count / 1000, rel=0.05)
        assert "cudaMalloc" in result.message
        assert "tensor leak" not in result.message


def test_fragmentation(gpu):
    result = run(growing(gpu, "stranded", 100_000))
    assert result.verdict == "leak"
    assert "This is fragmentation" in result.message
    assert "expandable_segments" in result.message


def test_pinned_memory_is_host_memory(machine, gpu):
    def step():
        gpu.allocate(512)
        machine.pinned += 100_000

    result = run(step)
    assert (result.verdict, result.cuda_mb_per_1k) == ("leak", 0)
    assert "The growth is in pinned memory" in result.message


def test_without_caching_the_driver_sees_the_leak(gpu):
    gpu.caching, kept = False, []
    result = run(lambda: kept.append(gpu.allocate(50_000)))
    assert result.verdict == "leak"
    assert result.cuda_mb_per_1k == pytest.approx(50, rel=0.05)
    assert "counters read zero" in result.message


BROKEN_NVML = {
    "absent": lambda m: m.fail("nvmlInit", pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)),
    "mismatched": lambda m: [
        m.fail(name, pynvml.NVMLLibraryMismatchError("old"))
        for name in dir(pynvml)
        if name.startswith("nvmlDeviceGetComputeRunningProcesses")
    ],
    "container": lambda m: setattr(m, "pid", 1),
}


@pytest.mark.parametrize("how", BROKEN_NVML)
def test_without_nvml_the_result_says_what_it_missed(machine, gpu, how):
    BROKEN_NVML[how](machine)
    kept = []
    result = run(lambda: kept.append(gpu.allocate(10_000)), max_steps=300)
    assert result.verdict == "leak"
    assert "outside torch's allocator was not measured on cuda:0" in result.message


def test_no_signal_at_all_is_an_error(machine, gpu):
    gpu.caching, machine.pid = False, 1
    result = run(lambda: gpu.allocate(512))
    assert (result.verdict, result.cuda_mb_per_1k) == ("error", None)


def test_a_cuda_budget_needs_a_cuda_step(machine):
    assert "used no CUDA device" in run(lambda: None, max_cuda_mb_per_1k=1).message


def test_a_peak_inside_a_step(gpu):
    steps = itertools.count()
    result = run(lambda: gpu.allocate(GB if next(steps) == 101 else 512), max_peak_cuda_mb=900)
    assert (result.verdict, result.peak_cuda_mb) == ("over_peak", 1000)


def explanation(step):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        measure(step, steps=500, max_cuda_mb_per_1k=5)
    return caught.value.__notes__[0]


def test_out_of_memory_by_growth(gpu):
    kept = []
    said = explanation(lambda: (gpu.allocate(14 * GB), kept.append(gpu.allocate(10**7))))
    assert "because of growth" in said
    assert "grows 10,000 MB per 1,000 steps" in said
    assert f"in step {len(kept) + 1}," in said


def test_out_of_memory_because_it_does_not_fit(gpu):
    said = explanation(lambda: [gpu.allocate(10 * GB) for _ in range(2)])
    assert "doesn't fit. This is no leak" in said
    assert "A request for 10 GB" in said


def test_out_of_memory_by_fragmentation(gpu):
    gpu.stranded = 14 * GB
    assert "because of fragmentation" in explanation(lambda: gpu.allocate(2 * GB))


@pytest.mark.parametrize("pid", [None, 1])
def test_out_of_memory_by_a_neighbour(machine, gpu, pid):
    machine.pid, gpu.others = pid or machine.pid, {2: 14 * GB}
    assert "because of a neighbour" in explanation(lambda: gpu.allocate(2 * GB))


def test_the_allocators_history_names_the_line_and_is_saved(machine, gpu, tmp_path, monkeypatch):
    def step():
        gpu.allocate(512)
        gpu.allocated += 10_240
        machine.frames.append((10_240, {"filename": __file__, "line": sys._getframe().f_lineno}))

    monkeypatch.chdir(tmp_path)
    result = run(step, max_steps=300, diagnose_seconds=60)
    assert "machine.frames.append" in result.findings[0].source
    (enabled, options), stopped = machine.history
    inspect.signature(torch.cuda.memory._record_memory_history_impl).bind(enabled, **options)
    assert stopped == (None, {})
    (saved,) = (tmp_path / "memleak-report").glob("*.pickle")
    assert pickle.loads(saved.read_bytes())["segments"]
    assert saved.name in result.message


def test_an_allocator_without_history(machine, gpu):
    machine.fail("_record_memory_history", RuntimeError("cudaMallocAsync does not support it"))
    result = run(growing(gpu, "allocated", 10_240), max_steps=300, diagnose_seconds=0.5)
    assert result.verdict == "leak"
    assert "No CUDA snapshot was saved" in result.message


def test_each_rank_gets_a_device(machine):
    assert choose_device(Settings(ranks=2), 1, 1, 2) == torch.device("cuda:1")
    assert choose_device(Settings(ranks=4), 1, 1, 4) == torch.device("cpu")
    shared = Settings(ranks=2, device=("cuda:1", "cuda:1"))
    assert choose_backend(shared, choose_device(shared, 0, 0, 2)) == "gloo"
    assert choose_backend(Settings(ranks=2), torch.device("cuda:0")) == "nccl"
    for settings in (Settings(ranks=4, device="cuda"), Settings(device=("cuda:2",))):
        with pytest.raises(MemleakError, match="only 2 GPUs are visible"):
            choose_device(settings, 0, 0, settings.ranks or 1)


@pytest.mark.parametrize(
    ("placement", "checks"),
    [([[0], [1]], []), ([[0], [0]], ["shared-gpu"]), ([[0], [1, 0]], ["foreign-gpu"])],
)
def test_placement(monkeypatch, placement, checks):
    reports = []
    for rank, indices in enumerate(placement):
        machine, probe = Machine(monkeypatch), CudaProbe()
        for order, index in enumerate(indices):
            machine.visible[index].allocate(10**7 >> order)
        probe.read()
        totals = Totals(gpus=probe.gpus(), visible_gpus=2)
        reports.append(health.RankReport(RankResult(rank, "pass"), totals=totals))
    assert [check.name for check in health.of_group(reports)] == checks


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_real_libraries_without_a_driver():
    with pytest.raises(Unavailable, match="NVML did not start"):
        Driver()
    cause = "no GPU or driver" if torch.version.cuda else "torch is a CPU build"
    with pytest.raises(MemleakError, match=cause):
        measure(lambda: None, device="cuda")
    assert measure(lambda: None).cuda_mb_per_1k is None
