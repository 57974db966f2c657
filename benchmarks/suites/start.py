import time

import pytest
import torch
import torch.distributed as dist
from steps import mlp, record, training
from torch.nn.parallel import DistributedDataParallel


def first_step():
    training(DistributedDataParallel(mlp()), lambda: torch.randn(4, 64))()


def spawned(rank, store, began):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    first_step()
    record("spawn", time.time() - began)
    dist.destroy_process_group()


@pytest.mark.parametrize("turn", range(3))
def test_spawn(tmp_path, turn, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(spawned, (tmp_path / "store", time.time()), nprocs=2)


@pytest.mark.memleak(ranks=2, steps=40, device="cpu", ignore="group-unused")
@pytest.mark.parametrize("turn", range(6))
def test_ours(memleak, turn):
    first_step()
    if turn:
        with open("began") as began:
            record("ours", time.time() - float(began.read()))
        record("cpu", time.process_time())
    memleak(lambda: None)
