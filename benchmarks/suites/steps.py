"""Real train steps, and a way for tests to hand figures back."""

import ctypes
import json
import os
import random
import statistics
import time

import torch
from torch import nn

torch.set_num_threads(1)
libc = ctypes.CDLL(None)


def record(name, value):
    with open("figures", "a") as file:
        print(json.dumps([name, value]), file=file)


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def training(model, batch, optimizer=torch.optim.AdamW):
    stepper = optimizer(model.parameters(), lr=1e-4)

    def step():
        stepper.zero_grad()
        loss = model(batch()).square().mean()
        loss.backward()
        stepper.step()
        return loss

    return step


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def small():
    return training(mlp(), lambda: torch.randn(32, 64), torch.optim.SGD)


def transformer(shortest=32, longest=32, width=64, layers=2):
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, layers)
    return training(model, lambda: torch.randn(4, random.randint(shortest, longest), width))


def convolutional(smallest=24, largest=24):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)
    )
    return training(model, lambda: torch.randn(4, 3, *[random.randint(smallest, largest)] * 2))


def lasting(milliseconds, size=None):
    """A train step of 1 or 10 ms on this machine, or one of a `size` found before."""
    size = size or size_for(milliseconds)
    if milliseconds > 1:
        return transformer(size, size, layers=1)
    return training(mlp(), lambda: torch.randn(size, 64), torch.optim.SGD)


def size_for(milliseconds, also=lambda: None):
    """The sequence length or batch size at which a step takes that long, by bisection."""
    low, high = 4, 4096 // milliseconds
    while high > 1.05 * low:
        size = (low * high) ** 0.5
        step = lasting(milliseconds, round(size))
        took = statistics.mean(sorted(timed(also) + timed(step) for _ in range(15))[:-3])
        low, high = (size, high) if 1000 * took < milliseconds else (low, size)
    return round(low)


def record_size():
    record("size", statistics.median(size_for(10) for _ in range(5)))


def shared_step():
    """The 10 ms step that every tool in one run of the benchmark is given."""
    return lasting(10, int(os.environ["STEP_SIZE"]))
