"""Real train steps, and a way for tests to hand figures back."""

import ctypes
import json
import random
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


def transformer(shortest=32, longest=32, width=64):
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    return training(model, lambda: torch.randn(4, random.randint(shortest, longest), width))


def convolutional(smallest=24, largest=24):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)
    )
    return training(model, lambda: torch.randn(4, 3, *[random.randint(smallest, largest)] * 2))


def lasting(milliseconds):
    """A train step of about 1 or 10 ms. The benchmark prints how long it really took."""
    if milliseconds == 10:
        return transformer(width=80)
    return training(mlp(), lambda: torch.randn(160, 64))
