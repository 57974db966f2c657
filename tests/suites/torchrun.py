import os

import pytest
import torch
import torch.distributed as dist
from support import leaky, net, raising_at, train_step
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.memleak(ranks=2, steps=60, device="cpu", diagnose_seconds=0)


@pytest.mark.parametrize("turn", range(3))
def test_clean(memleak, turn):
    result = memleak.train(net(), batch=torch.ones(2, 16))
    assert memleak.rank == int(os.environ["RANK"])
    assert result.host_mb_per_1k < 0.9  # the flight recorder would add more


def test_leak(memleak):
    memleak(leaky(20_000 * memleak.rank, train_step(DistributedDataParallel(net()))))


@pytest.mark.memleak(ranks=4)
def test_other_size(memleak):
    memleak(lambda: None)


@pytest.mark.memleak(ranks=None)
def test_no_ranks(memleak):
    assert memleak.world_size == 1
    memleak(leaky(20_000 * int(os.environ["RANK"])))


def test_group_is_the_conftests(memleak):
    memleak.train(net(), batch=torch.ones(2, 16))
    assert (str(id(dist.group.WORLD)) == os.environ.get("GROUP")) == ("GROUP" in os.environ)


def test_raises(memleak):
    step = train_step(DistributedDataParallel(net()))
    memleak(raising_at(9 * memleak.rank, lambda: 1 / 0, step))


def test_after_a_failure(memleak):
    memleak.train(net(), batch=torch.ones(2, 16))
