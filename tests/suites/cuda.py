import collections
import ctypes
import itertools
import os
import random
import subprocess
import sys

import psutil
import pytest
import torch
from support import net
from torch.utils.data import DataLoader

from pytest_memleak.diagnose import sandbox

pytestmark = pytest.mark.memleak(device="cuda", max_steps=2000, diagnose_seconds=0)
MB = 10**6
NEIGHBOUR = """
import sys, time, torch
share = int(torch.cuda.mem_get_info()[0] * float(sys.argv[1]))
kept = [torch.empty(share, dtype=torch.uint8, device=0)]
print(flush=True)
while True:
    if len(kept) > 100:  # It starts over, so that the device's memory never stands still.
        del kept[1:]
        torch.cuda.empty_cache()
    kept.append(torch.empty(2**21, dtype=torch.uint8, device=0))
    time.sleep(0.02)
"""


def block(count, device="cuda"):
    return torch.empty(int(count), dtype=torch.uint8, device=device)


def runtime():
    paths = (mapping.path for mapping in psutil.Process().memory_maps())
    return ctypes.CDLL(next(path for path in paths if "libcudart" in path))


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


@pytest.mark.memleak(diagnose_seconds=30)
def test_cuda_malloc(memleak):
    held, pointer, malloc = block(1), ctypes.c_void_p(), runtime().cudaMalloc
    for _ in memleak.steps():
        assert malloc(ctypes.byref(pointer), ctypes.c_size_t(2**17)) == 0  # culprit: outside
    del held


def test_noisy_neighbour(memleak, neighbour):
    neighbour(0.01)
    train(memleak)


@pytest.mark.memleak(max_peak_cuda_mb=400, diagnose_seconds=30)
def test_peak(memleak):
    model = net()
    model.register_forward_hook(lambda *_: (block(500 * MB), None)[1])
    memleak.train(model, batch=torch.ones(8, 16))


def test_out_of_memory_by_growth(memleak):
    allow(500 * MB)
    kept = []
    memleak(lambda: kept.append(block(10 * MB)))


def test_out_of_memory_by_size(memleak):
    memleak(lambda: (block(100 * MB), block(2 * torch.cuda.mem_get_info()[1])))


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


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.memleak(max_steps=10_000)
@pytest.mark.parametrize(("gain", "empties"), [(20_000, 0), (200_000, 0), (50_000, 1)])
def test_a_buffer_that_grows(memleak, gain, empties):
    for step in memleak.steps():
        block(10 * MB + gain * step)
        if empties:
            torch.cuda.empty_cache()


@pytest.mark.memleak(max_steps=10_000)
@pytest.mark.parametrize("law", ["uniform", "lognormal", "pareto"])
def test_shapes_that_vary(memleak, law):
    rng = random.Random(0)
    draw = {
        "uniform": lambda: rng.uniform(1, 200),
        "lognormal": lambda: rng.lognormvariate(2, 0.8),
        "pareto": lambda: min(rng.paretovariate(2), 300),
    }[law]
    memleak(lambda: [block(draw() * MB) for _ in range(3)])


@pytest.mark.memleak(max_peak_cuda_mb=400)
def test_a_peak_that_the_step_resets(memleak):
    for step in memleak.steps():
        torch.cuda.reset_peak_memory_stats()
        size = block(500 * MB if step == 101 else 1024).numel()
        assert size <= torch.cuda.max_memory_allocated() < size + 2 * MB


@pytest.mark.memleak(isolate=False)
def test_the_users_own_peak(memleak):
    block(300 * MB)
    before = torch.cuda.max_memory_allocated()
    held = block(MB)
    assert memleak(lambda: held + held).peak_cuda_mb < 100
    assert torch.cuda.max_memory_allocated() == before


def test_pinned_memory(memleak):
    kept = [block(1)]
    memleak(lambda: kept.append(torch.empty(2**14, dtype=torch.uint8, pin_memory=True)))


def test_out_of_memory_under_a_fraction(memleak):
    allow(500 * MB)
    memleak(lambda: block(600 * MB))


def test_autocast_with_a_scaler(memleak):
    model, scaler = net().cuda(), torch.amp.GradScaler("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in memleak.steps():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(torch.ones(8, 16, device="cuda")).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def test_a_pinned_loader(memleak):
    loader = DataLoader(
        torch.ones(64, 4096), batch_size=4, pin_memory=True, num_workers=1, persistent_workers=True
    )
    batches = (batch for _ in itertools.count() for batch in loader)
    memleak(lambda: next(batches).to("cuda", non_blocking=True))


def test_a_side_stream(memleak):
    stream = torch.cuda.Stream()
    for _ in memleak.steps():
        with torch.cuda.stream(stream):
            made = block(MB)
        torch.cuda.current_stream().wait_stream(stream)
        made.record_stream(torch.cuda.current_stream())


def test_empty_cache(memleak):
    memleak(lambda: (block(30 * MB).numel(), torch.cuda.empty_cache()))


@pytest.mark.memleak(diagnose_seconds=30)
def test_an_evaluation(memleak):
    kept = []
    for step in memleak.steps():
        block(1000)
        if step % 500 == 499:
            kept.append(block(10 * 2**20))  # culprit: evaluation


@pytest.mark.memleak(diagnose_seconds=30)
def test_a_bounded_buffer(memleak):
    buffer = collections.deque(maxlen=50_000)
    memleak(lambda: buffer.append(block(10_000)))


@pytest.mark.memleak(diagnose_seconds=30)
def test_a_limit_out_of_reach(memleak, monkeypatch):
    monkeypatch.setattr(sandbox.os, "fork", lambda: os._exit(1))
    items = []

    def step():
        items.append(block(10_000))
        if len(items) > 20_000:
            items.pop(0)

    memleak(step)


@two_gpus
@pytest.mark.memleak(ranks=2)
@pytest.mark.parametrize("strays", [False, True])
def test_two_gpus(memleak, strays):
    model, kept = net(), []
    if memleak.rank and strays:
        kept.append(block(900 * MB, "cuda:0"))
    memleak.train(model, batch=torch.ones(8, 16))


@two_gpus
@pytest.mark.memleak(ranks=2, timeout=60)
def test_uneven_steps(memleak):
    tensor = block(4, memleak.device)
    for step in memleak.steps():
        if step == 20 and not memleak.rank:
            break
        torch.distributed.all_reduce(tensor)
        tensor.cpu()  # A real collective only waits for its peers here.


@pytest.mark.skipif("PYTEST_MEMLEAK_SIMULATION" not in os.environ, reason="counts its calls")
def test_sampling_neither_waits_nor_makes_a_context(memleak):
    held = block(1, f"cuda:{torch.cuda.device_count() - 1}")
    counts = [ctypes.c_int.in_dll(runtime(), f"simulator_{name}") for name in ("waits", "contexts")]
    torch.cuda.synchronize(held.device)
    before = [count.value for count in counts]
    assert all(before)
    memleak(lambda: block(MB, held.device))
    assert [count.value for count in counts] == before


@pytest.mark.memleak(device="auto")
def test_auto(memleak):
    print("chose", memleak.device)
    train(memleak)
