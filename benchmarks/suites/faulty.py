import ctypes
import os
import random
import signal
import time

import pytest
import torch
from steps import mlp, record, training
from torch.nn.parallel import DistributedDataParallel

FAULTS = {
    "none": lambda: None,
    "raise": lambda: 1 / 0,
    "skip": lambda: pytest.skip("given up"),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "hang": lambda: time.sleep(1000),
}
PLACES = ("setup", "before", "step", "step", "step", "after", "teardown")


def cases():
    rng = random.Random(0)
    for turn in range(200):
        ranks = rng.choice([1, 2, 2, 2, 3])
        case = rng.choice(list(FAULTS)), rng.choice(PLACES), rng.randrange(ranks), rng.randrange(40)
        marks = pytest.mark.memleak(ranks=ranks, steps=40, timeout=3, device="cpu")
        yield pytest.param(case, marks=marks, id="-".join(map(str, (*case, turn))))


@pytest.fixture(params=list(cases()))
def reach(request, memleak):
    fault, place, rank, step = request.param

    def reach(here, index=step):
        if (here, memleak.rank, index) == (place, rank, step):
            FAULTS[fault]()

    record("process", [os.getpid(), time.time()])
    reach("setup")
    yield reach
    reach("teardown")


def test_fault(memleak, reach):
    reach("before")
    step = training(DistributedDataParallel(mlp()), lambda: torch.randn(4, 64))
    for index in memleak.steps():
        reach("step", index)
        step()
    reach("after")
