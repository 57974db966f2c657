"""A clean and a leaking model: forward and train, in one process and under DDP.

The leaking ones are expected failures. Add --runxfail to read what they say.
"""

import pytest
import torch
import torch.nn.functional as F
from models import Classifier, LeakyClassifier, dataset
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = [
    pytest.mark.memleak(max_mb_per_1k=5),
    pytest.mark.parametrize(
        "model", [Classifier, pytest.param(LeakyClassifier, marks=pytest.mark.xfail)]
    ),
]


def test_forward(memleak, model):
    memleak.forward(model(), batch=torch.randn(32, 64))


def test_train(memleak, model):
    memleak.train(model(), data=DataLoader(dataset(), batch_size=32), loss_fn=F.cross_entropy)


@pytest.mark.memleak(ranks=2)
def test_ddp(memleak, model):
    data = dataset()
    loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))
    memleak.train(model(), data=loader, loss_fn=F.cross_entropy)
