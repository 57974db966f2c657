"""Host memory climbs each epoch under DDP with DataLoader workers."""

import pytest
import torch
import torch.nn.functional as F
from models import Classifier
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Crops(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.crop(index, int(torch.randint(10**6, ())))[:64], index % 2

    def crop(self, index, offset):
        return torch.randn(2000)  # as if decoded from a file


class CachedCrops(Crops):
    """The offset is random, so the cache never hits, and each worker fills its own copy."""

    def __init__(self):
        self.cache = {}

    def crop(self, index, offset):
        if (index, offset) not in self.cache:
            self.cache[index, offset] = super().crop(index, offset)
        return self.cache[index, offset]


@pytest.mark.memleak(ranks=2, max_steps=300)
@pytest.mark.parametrize("crops", [pytest.param(CachedCrops, marks=pytest.mark.xfail), Crops])
def test_epochs(memleak, crops):
    data = crops()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler, num_workers=1, persistent_workers=True)
    memleak.train(Classifier(), data=loader, loss_fn=F.cross_entropy)
