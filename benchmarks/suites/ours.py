import time

import pytest
import torch
from steps import lasting, record, timed
from torch.utils.data import DataLoader

pytestmark = pytest.mark.memleak(device="cpu")


def compare(memleak, step, name):
    """The loop under measurement, against the time that its own steps take.

    Both come from the same steps, since two loops differ by more than this on a shared machine.
    """
    inside, stamps = 0.0, []

    def timed_step():
        nonlocal inside
        began = time.perf_counter()
        step()
        inside += time.perf_counter() - began
        stamps[1:] = [time.perf_counter()]
        stamps[:0] = [began] * (len(stamps) == 1)

    for _ in range(20):
        step()
    bare = timed(lambda: [step() and None for _ in range(128)])
    steps = memleak(timed_step).steps
    bare += timed(lambda: [step() and None for _ in range(128)])
    record(name, (stamps[1] - stamps[0]) / inside)
    record(f"{name} paired", (stamps[1] - stamps[0]) / steps / (bare / 256))
    record(f"{name} ms", 1000 * bare / 256)


@pytest.mark.parametrize("turn", range(5))
@pytest.mark.parametrize("milliseconds", [1, 10])
def test_step(memleak, milliseconds, turn):
    compare(memleak, lasting(milliseconds), f"{milliseconds} ms")


@pytest.mark.parametrize("turn", range(3))
def test_heavy(memleak, turn):
    heap = [torch.ones(10_000) for _ in range(100_000)]  # 4 GB
    batches = iter(DataLoader(range(10**6), num_workers=8))
    step = lasting(10)
    compare(memleak, lambda: (next(batches), step()), "heavy")
    del heap


@pytest.mark.parametrize("turn", range(8))
@pytest.mark.parametrize(
    "how", ["fresh", pytest.param("here", marks=pytest.mark.memleak(isolate=False))]
)
def test_empty(memleak, how, turn):
    record("empty", abs(memleak(lambda: None).host_mb_per_1k))


@pytest.mark.parametrize("turn", range(10))
def test_ten(memleak, turn):
    record("call", timed(memleak, lasting(10)))
