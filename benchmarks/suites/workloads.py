"""Steps with known answers at a budget of 5. A leak's line ends in `# culprit`."""

import collections
import functools
import itertools
import logging
import mmap
import random

import numpy as np
import pytest
import torch
from steps import convolutional, libc, mlp, small, transformer
from torch.utils.data import DataLoader

X = torch.ones(32, 64)


def leak_outputs():
    model, outputs = mlp(), []
    return lambda: outputs.append(model(X))  # culprit


def leak_total():
    model, total = mlp(), [0]

    def step():
        total[0] += model(X).sum()  # culprit

    return step


def leak_strings():
    step, lines = small(), []
    return lambda: lines.extend(f"loss {n}" for n in [step().item()] * 150)  # culprit


def leak_native():
    step = small()

    def leaky():
        step()
        libc.malloc(8000)  # culprit

    return leaky


def leak_mmap():
    maps = []

    def step():
        maps.append(mmap.mmap(-1, 16_384, mmap.MAP_PRIVATE))  # culprit
        maps[-1].write(bytes(16_384))

    return step


def leak_stairs():
    steps, kept = itertools.count(1), []
    return lambda: next(steps) % 180 or kept.append(np.ones(400_000))  # culprit


def leak_under_a_sawtooth():
    window, kept = [], []

    def step():
        window.append(torch.ones(10_000))
        if len(window) == 300:
            window.clear()
        kept.append(torch.ones(2500))  # culprit

    return step


class Remembering(torch.utils.data.IterableDataset):
    def __iter__(self):
        self.seen = []
        while True:
            self.seen.append(np.ones(2000))  # culprit
            yield 0


def leak_worker():
    return functools.partial(next, iter(DataLoader(Remembering(), num_workers=1)))


clean_transformer = functools.partial(transformer, 8, 64)
clean_convolutional = functools.partial(convolutional, 12, 48)


def clean_replay_buffer():
    replay = collections.deque(maxlen=3000)
    return lambda: replay.append(torch.ones(5000))


def clean_cache():
    table = functools.lru_cache(500)(lambda key: torch.ones(10_000))
    return lambda: table(random.randrange(2000))


def clean_sawtooth():
    window = []
    return lambda: window.clear() if len(window) == 700 else window.append(torch.ones(10_000))


def clean_one_jump():
    steps, kept = itertools.count(), []
    return lambda: next(steps) == 240 and kept.append(torch.ones(10**7))


def clean_logged_losses():
    step = small()
    return lambda: logging.getLogger("train").warning("loss %s", step())


def clean_cycles():
    def step():
        record = [torch.ones(10_000)]
        record.append(record)

    return step


@pytest.mark.parametrize("name", [name for name in dir() if name.startswith(("leak_", "clean_"))])
def test_workload(memleak, name):
    memleak(globals()[name]())
