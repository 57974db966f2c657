import collections
import mmap
import os
import random
import threading

import pytest
import torch
from support import leaky, libc, net, raising_at, spent_blocks, train_step
from torch.utils.data import DataLoader, Dataset

pytestmark = pytest.mark.memleak(max_steps=1000, diagnose_seconds=0)


def test_malloc(memleak):
    memleak(lambda: libc.malloc(10_000))


def test_small_objects(memleak):
    kept = []
    memleak(lambda: kept.append([random.random() for _ in range(250)]))


def test_mmap(memleak):
    kept = []

    def step():
        kept.append(mmap.mmap(-1, 81_920, mmap.MAP_PRIVATE))
        kept[-1].write(bytes(81_920))

    memleak(step)


def test_shared(memleak):
    kept = []
    memleak(lambda: kept.append(mmap.mmap(-1, 12_288)))


def test_descriptors(memleak):
    limit_descriptors()
    memleak(lambda: os.open(os.devnull, os.O_RDONLY))


@pytest.mark.memleak(max_mb_per_1k=1000, max_steps=300)
def test_threads(memleak):
    memleak(lambda: threading.Thread(target=threading.Event().wait, daemon=True).start())


def test_fragmentation(memleak):
    blocks = spent_blocks()
    memleak(lambda: libc.realloc(next(blocks), 16))


class Samples(Dataset):
    def __init__(self, length, leaks_in=None):
        self.length, self.leaks_in, self.kept = length, leaks_in, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info().id == self.leaks_in:
            self.kept.append(torch.ones(10_000))
        return torch.ones(16)


@pytest.mark.memleak(max_steps=400, ignore="epoch-not-covered")
def test_worker(memleak):
    memleak.forward(net(), data=DataLoader(Samples(10**6, leaks_in=1), num_workers=2))


def test_workers_restart(memleak):
    memleak.forward(net(), data=DataLoader(Samples(100, leaks_in=0), num_workers=1))


@pytest.mark.memleak(max_steps=400)
def test_parent_leak_is_not_counted_twice(memleak):
    model, step = net(), leaky()
    model.register_forward_hook(lambda *_: step() and None)
    memleak.forward(model, data=DataLoader(Samples(50), num_workers=1))


class Captions(Dataset):
    def __init__(self):
        self.captions = [str(i).rjust(250) for i in range(200_000)]

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return torch.full((16,), float(len(random.choice(self.captions))))


@pytest.mark.memleak(ignore="epoch-not-covered")
def test_copy_on_write(memleak):
    loader = DataLoader(Captions(), batch_size=32, num_workers=1, multiprocessing_context="fork")
    memleak.forward(net(), data=loader)


def test_buffer_fills(memleak):
    replay = collections.deque(maxlen=300)
    memleak(lambda: replay.append(torch.ones(10_000)))


def test_first_pass_over_a_fixed_buffer(memleak):
    replay, rows = torch.empty(20_000, 10_000), iter(range(20_000))
    memleak(lambda: replay[next(rows)].fill_(1))


@pytest.mark.memleak(warmup=150)
def test_a_huge_buffer_fills_during_the_warmup(memleak):
    replay = collections.deque(maxlen=150)
    memleak(lambda: replay.append(torch.empty(10_000_000, dtype=torch.uint8)))


def test_one_huge_jump(memleak):
    kept = []
    memleak(raising_at(50, lambda: kept.append(torch.ones(300_000_000))))


@pytest.mark.memleak(max_mb_per_1k=0.1, max_steps=10_000)
@pytest.mark.parametrize("size", [0, 200])
def test_tiny_budget(memleak, size):
    step = train_step()
    memleak(lambda: (step(), size and libc.malloc(size - 8)))


@pytest.mark.memleak(max_seconds=0)
def test_clock(memleak):
    memleak(leaky())


def limit_address_space(gigabytes):
    import resource

    import psutil

    room = psutil.Process().memory_info().vms + int(gigabytes * 1e9)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))


@pytest.mark.memleak(diagnose_seconds=30)
def test_fast_leak_under_a_limit(memleak):
    limit_address_space(3.5)
    memleak(leaky(500_000_000))


def test_sudden_fast_leak(memleak):
    limit_address_space(3.5)
    step = leaky(300_000_000)
    for index in memleak.steps():
        if index > 100:
            step()


def test_does_not_fit(memleak):
    model = net()
    model.register_forward_hook(lambda *_: torch.empty(2**50, dtype=torch.uint8))
    memleak.train(model, batch=torch.ones(16))


def test_out_of_memory_by_growth(memleak):
    step = leaky(10_000_000)
    memleak(
        raising_at(20, lambda: (limit_address_space(0), torch.ones(10**8, dtype=torch.uint8)), step)
    )


at_most_2000_steps = pytest.mark.memleak(max_steps=2000)


def limit_descriptors():
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


@at_most_2000_steps
def test_descriptors_after_a_calm_start(memleak):
    limit_descriptors()
    for index in memleak.steps():
        for _ in range(10 * (index > 128)):
            os.open(os.devnull, os.O_RDONLY)


@at_most_2000_steps
def test_untouched_memory_after_a_calm_start(memleak):
    limit_address_space(0.5)
    kept = []
    for index in memleak.steps():
        if index > 128:
            kept.append(torch.empty(20_000_000, dtype=torch.uint8))


@at_most_2000_steps
def test_garbage_is_collected_between_samples(memleak):
    limit_descriptors()

    def step():
        cycle = [mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ) for _ in range(8)]
        cycle.append(cycle)

    with open(__file__, "rb") as file:
        memleak(step)


@at_most_2000_steps
@pytest.mark.memleak(warmup=50)
def test_does_not_fit_between_samples(memleak):
    memleak(raising_at(70, lambda: torch.empty(2**50, dtype=torch.uint8)))
