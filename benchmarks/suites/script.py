"""A plain training script. It writes its steps' times and its weights."""

import hashlib
import json
import os
import sys
import time

import numpy as np
import torch
from torch import nn

size, steps = map(int, os.environ["SCRIPT"].split())
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
optimizer, kept = torch.optim.AdamW(model.parameters()), []
stamps = np.ones((steps, 5))


def stamp(column):
    return lambda *_: stamps.__setitem__((index, column), time.perf_counter())


# An optimizer's own hooks run inside the global ones, which are those that a tool can use.
optimizer.register_step_pre_hook(stamp(3))
optimizer.register_step_post_hook(stamp(4))
for index in range(steps):
    stamps[index, 0] = time.perf_counter()
    optimizer.zero_grad()
    model(torch.randn(size, 32, 64)).square().mean().backward()
    if "leak" in sys.argv:
        kept.append(torch.ones(5000))
    stamps[index, 1] = time.perf_counter()
    optimizer.step()
    stamps[index, 2] = time.perf_counter()
weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
with open("partial", "w") as file:
    figures = {"stamps": stamps.tolist(), "weights": hashlib.sha256(weights).hexdigest()}
    json.dump(figures, file)
os.replace("partial", os.environ["FIGURES"])
