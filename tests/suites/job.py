"""A training script: job.py MODE STEPS BYTES_KEPT. Only the last rank keeps anything."""

import ctypes
import gc
import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

mode, steps, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
libc = ctypes.CDLL(None)
torch.set_num_threads(1)


class Native(nn.Module):
    def forward(self, x):
        libc.malloc(size)  # culprit: native
        return x


def train(rank=0, world_size=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))
    if mode == "native":
        model.append(Native())
    if mode == "spawn":
        store = dist.FileStore("store", world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, world_size = dist.get_rank(), dist.get_world_size()
    wrapped = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        wrapped(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        if rank == world_size - 1 and mode != "native":
            kept.append(torch.ones(size, dtype=torch.uint8))  # culprit: kept
    state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(hashlib.sha256(state).hexdigest(), gc.get_freeze_count())


class Transformed(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return nn.ReLU()(torch.ones(16))


def infer():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1))
    for batch in torch.utils.data.DataLoader(Transformed(), sampler=range(steps), num_workers=1):
        with torch.no_grad():
            model(batch)


if __name__ == "__main__":
    if mode == "spawn":
        nn.Linear(1, 1)(torch.ones(1))  # which makes no rank of the launcher
        torch.multiprocessing.spawn(train, (2,), nprocs=2)
    else:
        infer() if mode == "infer" else train()
