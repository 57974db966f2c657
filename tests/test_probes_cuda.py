"""What the simulated GPU cannot show: other drivers, builds of torch and accelerators.

test_cuda_device.py has the rest.
"""

import os
import random
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
import torch

from pytest_memleak import MemleakError, measure
from pytest_memleak import signals as s
from pytest_memleak.distributed.devices import choose_backend, choose_device
from pytest_memleak.probes import accelerators, pinned
from pytest_memleak.probes.cuda import CudaProbe
from pytest_memleak.probes.driver import Driver, Unavailable
from pytest_memleak.recording import Ending
from pytest_memleak.settings import Settings
from pytest_memleak.steps import cuda_graphs
from pytest_memleak.verdict.rules import Judgement, judge_ceiling
from pytest_memleak.verdict.shape import Shape

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
OURS = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=10**9)]


def raising(error):
    def call(*_):
        raise error

    return call


@pytest.fixture
def fake(monkeypatch):
    def replace(owner, **parts):
        for name, part in parts.items():
            monkeypatch.setattr(owner, name, part, raising=False)

    replace(pynvml, nvmlInit=bool, nvmlShutdown=bool, nvmlDeviceGetHandleByUUID=str)
    return replace


def test_a_driver_older_than_its_binding(fake):
    too_new = raising(pynvml.NVMLLibraryMismatchError("old"))
    fake(pynvml, nvmlDeviceGetComputeRunningProcesses=too_new)
    fake(pynvml, nvmlDeviceGetComputeRunningProcesses_v2=lambda _: OURS)
    assert Driver().own_bytes("a") == 10**9
    fake(pynvml, nvmlDeviceGetComputeRunningProcesses_v2=too_new)
    with pytest.raises(Unavailable, match="cannot list"):
        Driver().own_bytes("a")


def test_a_torch_without_uuids(fake):
    fake(
        pynvml,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetUUID="GPU-{}".format,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: OURS * (handle == "GPU-2"),
    )
    fake(torch._C, _cuda_hasPrimaryContext=lambda _: True)
    fake(torch._C, _cuda_cudaCachingAllocator_is_enabled=bool)
    fake(
        torch.cuda,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda _: SimpleNamespace(total_memory=10**10, name=""),
        _get_nvml_device_index=lambda _: 2,
    )
    assert CudaProbe().read() == {s.DRIVER.on(0): 10**9}


@pytest.mark.parametrize(
    ("held", "never_falls"), [("reserved", "allocated"), ("allocated", "active")]
)
def test_a_count_of_pinned_bytes_that_never_falls(fake, held, never_falls):
    stats = {f"{held}_bytes": {"current": 4096}, f"{never_falls}_bytes": {"current": 10**9}}
    fake(torch.cuda, is_initialized=lambda: True, host_memory_stats_as_nested_dict=lambda: stats)
    fake(pinned, _other_signals=list)
    pinned.PinnedProbe().add_to_sample(0, sample := {})
    assert sample == {s.PINNED: 4096}


@no_gpu
@pytest.mark.parametrize("counters", [True, False])
def test_another_accelerator(fake, counters):
    held = [512]

    def stats(_):
        names = ("allocated_bytes.all.current", "allocated_bytes.all.peak")
        return dict.fromkeys((*names, "reserved_bytes.all.current"), held[0])

    def step():
        held[0] += 10_000

    lacking = raising(NotImplementedError())
    fake(accelerators, _family=lambda _: "xpu")
    fake(torch.xpu, is_initialized=lambda: True, device_count=lambda: 1)
    fake(torch, accelerator=SimpleNamespace(memory_stats=stats if counters else lacking))
    result = measure(step, max_steps=300, diagnose_seconds=0, fail_on="all")
    if counters:
        assert result.message.startswith("XPU memory on rank 0 (xpu:0) grows 10 MB per 1,000")
    else:
        assert (result.verdict, result.cuda_mb_per_1k) == ("inconclusive", None)
        assert "xpu:0" in result.message
        assert measure(step, max_steps=300, ignore="device-not-measured").verdict == "pass"


def test_a_captured_step_counts_at_each_replay(fake):
    names = ("capture_begin", "capture_end", "replay")
    fake(torch.cuda, CUDAGraph=type("CUDAGraph", (), dict.fromkeys(names, lambda self: None)))
    graph, other, steps = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), []
    with cuda_graphs.counting_replays(steps.append) as count:
        count("eager")
        graph.capture_begin()
        count("captured")
        graph.capture_end()
        assert steps == ["eager"]
        for one in (graph, other, graph):
            one.replay()
    graph.replay()
    assert steps == ["eager", "captured", "captured"]


@pytest.mark.parametrize("law", ["uniform", "lognormal", "growing"])
def test_a_ceiling_fails_only_if_it_keeps_rising(law):
    x = np.arange(0.0, 10_001, 50)
    for rng in map(np.random.default_rng, random.Random(0).sample(range(10**6), 100)):
        sizes = {
            "uniform": rng.uniform(1e6, 2e8, 10_001),
            "lognormal": rng.lognormal(16, 0.5, 10_001),
            "growing": 1e7 + np.arange(10_001) * rng.uniform(1e4, 1e5),
        }[law]
        peaks = np.maximum.accumulate(sizes)[::50]
        judgement = judge_ceiling(Shape(x, peaks, 4000, None), 5000, Ending.LENGTH)
        assert judgement is (Judgement.OVER if law == "growing" else Judgement.UNDER)


def test_each_rank_gets_a_device(fake):
    fake(torch.cuda, is_available=lambda: True, device_count=lambda: 2)
    assert choose_device(Settings(ranks=2), 1, 1, 2) == torch.device("cuda:1")
    assert choose_device(Settings(ranks=4), 1, 1, 4) == torch.device("cpu")
    shared = Settings(ranks=2, device=("cuda:1", "cuda:1"))
    assert choose_backend(shared, choose_device(shared, 0, 0, 2)) == "gloo"
    assert choose_backend(Settings(ranks=2), torch.device("cuda:0")) == "nccl"
    for settings in (Settings(ranks=4, device="cuda"), Settings(device=("cuda:2",))):
        with pytest.raises(MemleakError, match="only 2 GPUs are visible"):
            choose_device(settings, 0, 0, settings.ranks or 1)


@no_gpu
@pytest.mark.parametrize(("hip", "cause"), [(None, "is a CPU build"), ("6.2", "no GPU or driver")])
def test_without_a_gpu(monkeypatch, hip, cause):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(Unavailable, match="NVML did not start"):
        Driver()
    with pytest.raises(MemleakError, match=cause):
        measure(lambda: None, device="cuda")
