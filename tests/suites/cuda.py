import ctypes
import os
import subprocess
import sys

import psutil
import pytest
import torch
from support import net

pytestmark = pytest.mark.memleak(device="cuda", max_steps=2000, diagnose_seconds=0)
MB = 10**6
NEIGHBOUR = """
import sys, time, torch
share = int(torch.cuda.mem_get_info()[0] * float(sys.argv[1]))
kept = [torch.empty(share, dtype=torch.uint8, device=0)]
print(flush=True)
while True:
    kept[100:] = []
    kept.append(torch.empty(2**21, dtype=torch.uint8, device=0))
    time.sleep(0.02)
"""


def block(count):
    return torch.empty(int(count), dtype=torch.uint8, device="cuda")


def allow(count):
    torch.cuda.set_per_process_memory_fraction(count / torch.cuda.mem_get_info()[1])


def train(memleak):
    memleak.train(net(), batch=torch.ones(8, 16))


@pytest.fixture
def neighbour():
    started = []

    def start(share):
        command = [sys.executable, "-c", NEIGHBOUR, str(share)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        assert started[-1].stdout.readline()

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_clean(memleak):
    train(memleak)


@pytest.mark.memleak(device="cpu")
def test_no_context_for_a_cpu_test(memleak):
    memleak.forward(net(), batch=torch.ones(16))
    assert not torch.cuda.is_initialized()


@pytest.mark.memleak(diagnose_seconds=30)
def test_kept_tensor(memleak):
    kept = []
    for _ in memleak.steps():
        kept.append(block(10_000))  # culprit: tensor


@pytest.mark.memleak(diagnose_seconds=30, max_host_mb_per_1k=float("inf"))
def test_kept_graph(memleak):
    model, total = net().cuda(), 0
    for _ in memleak.steps():
        total = total + model(torch.ones(256, 16, device="cuda")).sum()  # culprit: graph


def test_cuda_malloc(memleak):
    held, pointer = block(1), ctypes.c_void_p()
    runtime = ctypes.CDLL(
        next(m.path for m in psutil.Process().memory_maps() if "libcudart" in m.path)
    )
    for _ in memleak.steps():
        assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(2**17)) == 0
    del held


def test_noisy_neighbour(memleak, neighbour):
    neighbour(0.01)
    train(memleak)


@pytest.mark.memleak(max_peak_cuda_mb=400)
def test_peak(memleak):
    model = net()
    model.register_forward_hook(lambda *_: (block(500 * MB), None)[1])
    memleak.train(model, batch=torch.ones(8, 16))


def test_out_of_memory_by_growth(memleak):
    allow(500 * MB)
    kept = []
    memleak(lambda: kept.append(block(10 * MB)))


def test_out_of_memory_by_size(memleak):
    memleak(lambda: block(2 * torch.cuda.mem_get_info()[1]))


def test_out_of_memory_by_fragmentation(memleak):
    allow(500 * MB)
    kept = [block(2 * MB) for _ in range(200)][::8]  # one or two in each 20 MiB segment
    memleak(lambda: (kept, block(200 * MB)))


def test_out_of_memory_by_a_neighbour(memleak, neighbour):
    free = torch.cuda.mem_get_info()[0]
    neighbour(0.6)
    memleak(lambda: block(free * 0.6))


@pytest.mark.memleak(ranks=1, backend="nccl")
def test_nccl(memleak):
    train(memleak)
    assert torch.distributed.get_backend() == "nccl"


@pytest.mark.memleak(ranks=2, device=["cuda:0", "cuda:0"])
def test_two_ranks_on_one_gpu(memleak):
    model, kept = net(), []
    if int(os.environ["RANK"]):
        model.register_forward_hook(lambda *_: kept.append(block(10_000)))
    memleak.train(model, batch=torch.ones(8, 16))
