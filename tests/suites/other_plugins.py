import logging
import os
import time

import pytest
import torch
from support import leaky, net

pytestmark = pytest.mark.memleak(steps=60, device="cpu")


def only_in_a_rank():
    return int(os.environ["RANK"])  # covered


def test_clean(memleak, request):
    assert request.config.getoption("flavour") == "salty"
    logging.getLogger("train").warning("logged in the test")
    memleak.forward(net(), data=[torch.ones(16)] * 5000)


def test_leak(memleak):
    memleak(leaky())


@pytest.mark.memleak(isolate=False)
def test_leak_in_process(memleak):
    memleak(leaky())


@pytest.mark.memleak(ranks=2)
def test_ranks(memleak):
    print(f"uncaptured {only_in_a_rank()}")
    memleak.train(net(), batch=torch.ones(2, 16))


@pytest.mark.memleak(ranks=2, diagnose_seconds=0)
def test_ranks_leak(memleak):
    memleak(leaky(20_000 * memleak.rank))


@pytest.mark.timeout(1, func_only=True)
def test_too_slow(memleak):
    memleak(lambda: time.sleep(1))
