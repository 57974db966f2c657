"""The examples beside this folder as plain training scripts, which know nothing of pytest.

python train.py SITUATION broken|fixed
"""

import ctypes
import os
import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

situation, broken = sys.argv[1], sys.argv[2] == "broken"
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


class Crops(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 800

    def __getitem__(self, index):
        crop = torch.full((2000,), index / 800)
        if situation == "epoch_climb" and broken:
            self.cache[index, random.random()] = crop
        return crop[:64]


class Attention(nn.Module):
    def forward(self, x):
        workspace = libc.malloc(10_000)
        if not broken:
            libc.free(workspace)
        return x


def main():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    if situation == "native_attention":
        model.append(Attention())
    if situation == "fine_tune_peak":
        backbone = nn.Sequential(nn.Linear(64, 2048), *(nn.Linear(2048, 2048) for _ in range(14)))
        model = nn.Sequential(backbone.requires_grad_(broken), nn.Linear(2048, 2))
    data, sampler = Crops(), None
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        if not (situation == "two_ranks" and broken):
            model = DistributedDataParallel(model)
        if not (situation == "no_sampler" and broken):
            sampler = DistributedSampler(data)
    workers = int(situation == "epoch_climb")
    loader = DataLoader(
        data, 4, sampler=sampler, num_workers=workers, persistent_workers=bool(workers)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(1000):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()


if __name__ == "__main__":
    main()
