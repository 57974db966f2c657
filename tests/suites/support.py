"""Small real models for the suites in this folder, which the tests run in a pytest of their own."""

import ctypes

import torch
from torch import nn

torch.set_num_threads(1)

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def spent_blocks():
    """Blocks that, once shrunk, leave a hole too small for any later one.

    Several stay in use behind each, or its hole could merge with the free space next to it.
    """
    for _ in range(1500):  # what imports have left free
        libc.malloc(60_000)
    in_use = [libc.malloc(16) for _ in range(16)]
    for size in range(60_000, 10**9, 32):
        in_use.append(libc.malloc(size))
        ctypes.memset(in_use[-1], 1, size)
        yield in_use.pop(0)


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
