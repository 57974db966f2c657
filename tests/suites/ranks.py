import ctypes
import os
import signal
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from support import leaky, net, raising_at, train_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

pytestmark = pytest.mark.memleak(ranks=2, steps=40, device="cpu", diagnose_seconds=0)
DATA = TensorDataset(torch.arange(320.0).view(20, 16) / 320)


def ddp_step():
    return train_step(DistributedDataParallel(net()))


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize(
    "n", [pytest.param(n, marks=pytest.mark.memleak(ranks=n)) for n in (1, 2, 4)]
)
def test_train(memleak, n, tmp_path):
    model = net()
    result = memleak.train(model, data=lambda: torch.randn(4, 16))
    assert (dist.get_rank(), dist.get_world_size()) == (memleak.rank, n)
    assert [rank.rank for rank in result.ranks] == list(range(n))
    assert len(set(gathered(model[0].weight.sum().item()))) == 1
    assert len(set(gathered(torch.rand(1).item()))) == len(set(gathered(str(tmp_path)))) == n
    sockets = psutil.Process().net_connections("tcp")
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.memleak(max_steps=300, diagnose_seconds=30)
def test_leak_on_one_rank(memleak):
    step, kept = ddp_step(), []
    print(f"hello from {memleak.rank}")
    warnings.warn("said by both", stacklevel=1)
    for _ in memleak.steps():
        step()
        if memleak.rank == 1:
            kept.append(torch.ones(5000))  # culprit: rank


def test_unused_parameters_and_no_sync(memleak):
    model = net()
    model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    model = DistributedDataParallel(model, find_unused_parameters=True)
    for index in memleak.steps():
        with torch.enable_grad() if index % 2 else model.no_sync():
            model(torch.ones(16)).sum().backward()


def test_wrapped_by_the_user(memleak):
    memleak.train(DistributedDataParallel(net()), batch=torch.ones(2, 16))


def test_fsdp(memleak):
    fsdp = pytest.importorskip("torch.distributed.fsdp._fully_shard")
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    memleak.train(fsdp.fully_shard(net(), mesh=mesh), batch=torch.ones(2, 16))


@pytest.fixture(scope="module")
def shared_model():
    return DistributedDataParallel(net())


def test_a_fixture_has_the_group(memleak, shared_model):
    memleak(train_step(shared_model))


def test_group_unused(memleak):
    memleak(train_step())


@pytest.mark.parametrize("shuffle", [False, True])
def test_same_batches(memleak, shuffle):
    memleak.train(net(), data=DataLoader(DATA, batch_size=2, shuffle=shuffle))


def test_sampler_and_workers(memleak):
    sampler = DistributedSampler(DATA)
    loader = DataLoader(DATA, 2, sampler=sampler, num_workers=1, persistent_workers=True)
    memleak.train(net(), data=loader)


def test_imbalance(memleak):
    ballast = torch.ones(100_000_000 * memleak.rank)
    memleak(ddp_step())
    del ballast


def raise_error():
    raise ValueError("bad batch")


FAULTS = {
    "raise": raise_error,
    "kill": lambda: (print("last words", flush=True), os.kill(os.getpid(), signal.SIGKILL)),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(0),
    "skip": lambda: pytest.skip("one rank gives up"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault(memleak, fault):
    memleak(raising_at(13 if memleak.rank else 0, FAULTS[fault], ddp_step()))


def sleep_forever():
    time.sleep(1000)


@pytest.mark.memleak(timeout=4)
def test_hang(memleak):
    memleak(raising_at(13 if memleak.rank else 0, sleep_forever, ddp_step()))


def test_skip_before_measuring(memleak):
    if memleak.rank:
        pytest.skip("one rank gives up")
    memleak(ddp_step())


@pytest.fixture
def fails_on_one_rank(memleak):
    assert memleak.rank == 0
    return ddp_step()


def test_fixture_fault(memleak, fails_on_one_rank):
    memleak(fails_on_one_rank)


def test_one_rank_never_measures(memleak):
    if memleak.rank == 0:
        memleak(leaky(1))


def test_assertion_on_one_rank(memleak):
    memleak(ddp_step())
    assert memleak.rank == 0


@pytest.mark.memleak(min_steps=32)
@pytest.mark.parametrize("together", [True, False])
def test_uneven(memleak, together):
    step = ddp_step() if together else train_step()
    with memleak.watch():
        for _ in range(40 + 20 * memleak.rank):
            step()


def test_last(memleak):
    memleak(ddp_step())
