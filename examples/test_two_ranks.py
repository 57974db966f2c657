"""A job on two ranks that never uses its group, or puts both ranks on GPU 0.

Health checks only warn. `fail_on` makes them a gate.
"""

import pytest
import torch
from gpus import on_gpus
from models import Classifier
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.memleak(ranks=2, fail_on="all")
TWO_GPUS = on_gpus(2, backend="gloo")  # NCCL refuses two ranks on one GPU.


def train(memleak, model, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in memleak.steps():
        optimizer.zero_grad()
        model(torch.randn(32, 64, device=device)).square().mean().backward()
        optimizer.step()


@pytest.mark.xfail
def test_group_unused(memleak):
    train(memleak, Classifier().to(memleak.device), memleak.device)


def test_group_used(memleak):
    model = DistributedDataParallel(Classifier().to(memleak.device))
    train(memleak, model, memleak.device)


@pytest.mark.parametrize(
    "index",
    [pytest.param(0, marks=[*TWO_GPUS, pytest.mark.xfail]), pytest.param("rank", marks=TWO_GPUS)],
)
def test_placement(memleak, index):
    device = torch.device("cuda", memleak.rank if index == "rank" else index)
    torch.cuda.set_device(device)
    train(memleak, DistributedDataParallel(Classifier().to(device)), device)
