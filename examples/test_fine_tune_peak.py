"""A fine-tune runs out of memory without leaking. A peak budget catches it."""

import pytest
import torch
from gpus import on_gpus
from torch import nn

# The host's peak includes Python and torch, whose CUDA build is larger.
HOST_MB = 1100 if torch.version.cuda else 750
ON_THE_CPU = pytest.mark.memleak(device="cpu", max_peak_host_mb=HOST_MB)
ON_A_GPU = on_gpus(1, device="cuda", max_peak_cuda_mb=500)


@pytest.mark.memleak(warmup=2, steps=6, max_mb_per_1k=float("inf"))  # a peak takes few steps
@pytest.mark.parametrize("trained", [pytest.param("all", marks=pytest.mark.xfail), "head"])
@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=ON_THE_CPU), pytest.param("cuda", marks=ON_A_GPU)]
)
def test_fine_tune(memleak, where, trained):
    backbone = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(14)))
    backbone.requires_grad_(trained == "all")
    memleak.train(nn.Sequential(backbone, nn.Linear(2048, 2)), batch=torch.randn(2, 2048))
