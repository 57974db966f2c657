"""Small real models for the suites in this folder, which the tests run in a pytest of their own."""

import ctypes

import torch
from torch import nn

torch.set_num_threads(1)

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def fill_free_heap():
    """Make malloc's next large blocks lie side by side, whatever imports have left behind."""
    for _ in range(1500):
        libc.malloc(60_000)


def net():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def train_step(model=None):
    model = model or net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x = torch.randn(8, 16)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def leaky(size=20_000, step=lambda: None):
    kept = []
    return lambda: (step(), kept.append(torch.ones(size, dtype=torch.uint8)))


def raising_at(number, error, step=lambda: None):
    calls = iter(range(1, 10**9))

    def failing():
        if next(calls) == number:
            error()
        step()

    return failing
