"""Kinds of growth: `growth.py KIND STEPS`, or `growth.py KIND until MB` to print where that is."""

import ctypes
import itertools
import multiprocessing
import os
import sys

import psutil

kind, length = sys.argv[1:3]
ranks = 4 if kind.endswith("ranks") else 1
top, kept = psutil.Process(), []
in_step, is_full = multiprocessing.Barrier(ranks), multiprocessing.Event()


def start_ranks():
    """Returns True in the first."""
    return all(os.fork() for _ in range(ranks - 1))


if kind != "forked-ranks":  # Each imports torch for itself, as under torchrun.
    is_first = start_ranks()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402

torch.set_num_threads(1)
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
wide = kind == "fragmentation"
model = nn.Sequential(nn.Linear(64, 1024 if wide else 8), nn.Linear(1024 if wide else 8, 512))
optimizer = torch.optim.Adam(model.parameters())
replay = np.zeros((40_000, 250_000), np.uint8) if kind == "buffer" else None


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            if kind == "workers":
                kept.append(torch.ones(75_000))
            yield torch.ones(16, 64)


def grow(step, output):
    if kind in ("tensors", "ranks", "forked-ranks"):
        kept.append(torch.ones(75_000))
    elif kind == "fragmentation":
        kept.append(output.detach())
    elif kind == "native":
        ctypes.memset(libc.malloc(300_000), 1, 300_000)
    elif kind == "buffer":
        replay[step] = 1
    elif kind == "ever-larger":
        kept.append(torch.ones(50 * step))
    elif kind == "validation" and step % 250 == 249:
        with torch.no_grad():
            for _ in range(50):
                kept.append(model(torch.ones(800, 64)))


def resident():
    return sum(one.memory_full_info().pss for one in (top, *top.children(recursive=True)))


if kind == "forked-ranks":
    is_first = start_ranks()
loader = torch.utils.data.DataLoader(Samples(), None, num_workers=2 * (kind == "workers"))
steps = itertools.count() if length == "until" else range(int(length))
for step, batch in zip(steps, loader, strict=False):
    optimizer.zero_grad()
    output = model(batch)
    output.square().mean().backward()
    optimizer.step()
    grow(step, output)
    if step % 10 == 0:  # Ranks keep in step, and end together, as they do under DDP.
        in_step.wait()
        if is_first and length == "until" and resident() > int(sys.argv[3]) * 1e6:
            print(step, flush=True)
            is_full.set()
        in_step.wait()
        if is_full.is_set():
            break
for _ in range((ranks - 1) * is_first):
    os.wait()
