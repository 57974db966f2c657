"""Chosen GPUs, and a loader without a DistributedSampler."""

import pytest
import torch.nn.functional as F
from gpus import on_gpus
from models import Classifier, dataset
from torch.utils.data import DataLoader, DistributedSampler

ON_THE_CPU = pytest.mark.memleak(device="cpu")
ON_GPUS_1_AND_2 = on_gpus(3, device=["cuda:1", "cuda:2"])


@pytest.mark.memleak(ranks=2, fail_on="same-batches")
@pytest.mark.parametrize(
    "sampler", [pytest.param(None, marks=pytest.mark.xfail), DistributedSampler]
)
@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=ON_THE_CPU), pytest.param("cuda", marks=ON_GPUS_1_AND_2)]
)
def test_loader(memleak, where, sampler):
    data = dataset()
    loader = DataLoader(data, batch_size=32, sampler=sampler and sampler(data))
    memleak.train(Classifier(), data=loader, loss_fn=F.cross_entropy)
