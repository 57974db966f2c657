import array
import itertools
import time

import numpy as np
import pytest
import torch
from steps import lasting, record, record_size, shared_step, size_for, timed
from torch.utils.data import DataLoader

pytestmark = pytest.mark.memleak(device="cpu")

SAMPLE_SECONDS = 0.0002  # no sample is quicker


def compare(memleak, step, name):
    """The loop under measurement, against those of its own steps that follow no sample.

    That counts the samples, and the cold caches they leave behind. Two separate loops differ by
    more than both on a shared machine.
    """
    stamps, count = array.array("d", [1.0] * 21_000), itertools.count()

    def timed_step():
        stamps[next(count)] = time.perf_counter()
        step()
        stamps[next(count)] = time.perf_counter()

    for _ in range(20):
        step()
    bare = timed(lambda: [timed_step() for _ in range(128)])
    steps = memleak(timed_step).steps
    bare += timed(lambda: [timed_step() for _ in range(128)])
    began, ended = np.reshape(stamps, (-1, 2))[128 : 128 + steps].T
    undisturbed = (ended - began)[1:][began[1:] - ended[:-1] < SAMPLE_SECONDS].mean()
    measured = (ended[-1] - began[0]) / steps
    record(name, measured / undisturbed)
    record(f"{name} paired", measured / (bare / 256))
    record(f"{name} ms", 1000 * undisturbed)


@pytest.mark.parametrize(
    ("milliseconds", "turn"),
    [*itertools.product([1], range(31)), *itertools.product([10], range(15))],
)
def test_step(memleak, milliseconds, turn):
    compare(memleak, lasting(milliseconds), f"{milliseconds} ms")


def test_size():
    record_size()


@pytest.mark.parametrize("turn", range(5))
def test_heavy(memleak, turn):
    heap = [torch.ones(10_000) for _ in range(100_000)]  # 4 GB
    batches = iter(DataLoader(range(10**6), num_workers=8))
    step = lasting(10, size_for(10, lambda: next(batches)))
    compare(memleak, lambda: (next(batches), step()), "heavy")
    del heap


@pytest.mark.parametrize("turn", range(41))
@pytest.mark.parametrize(
    "how", ["fresh", pytest.param("here", marks=pytest.mark.memleak(isolate=False))]
)
def test_empty(memleak, how, turn):
    record("empty", abs(memleak(lambda: None).host_mb_per_1k))


@pytest.mark.parametrize("turn", range(10))
def test_ten(memleak, turn):
    record("call", timed(memleak, shared_step()))
