"""A native attention block leaks 10 KB a call, on inputs of varying length.

The C library's malloc stands in for an extension's workspace, so no compiler is needed.
"""

import ctypes
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from gpus import on_gpus
from torch import nn

libc = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


class Plain(nn.Module):
    """The control."""

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class Broken(Plain):
    def forward(self, x):
        self.workspace = libc.malloc(10_000)
        return super().forward(x)


class Fixed(Broken):
    def forward(self, x):
        output = super().forward(x)
        libc.free(self.workspace)
        return output


class BrokenOnDevice(Plain):
    def forward(self, x):
        self.workspace = torch.cuda.caching_allocator_alloc(10_000, x.device)
        return super().forward(x)


class FixedOnDevice(BrokenOnDevice):
    def forward(self, x):
        output = super().forward(x)
        torch.cuda.caching_allocator_delete(self.workspace)
        return output


@pytest.mark.parametrize(
    "attention",
    [
        Plain,
        pytest.param(Broken, marks=pytest.mark.xfail),
        Fixed,
        pytest.param(BrokenOnDevice, marks=[*on_gpus(1), pytest.mark.xfail]),
        pytest.param(FixedOnDevice, marks=on_gpus(1)),
    ],
)
def test_attention(memleak, attention):
    encoder = nn.Sequential()
    encoder.embedding = nn.Embedding(1000, 64)
    encoder.attention = attention()
    encoder.norm = nn.LayerNorm(64)
    memleak.forward(encoder, data=lambda: torch.randint(1000, (4, random.randint(8, 64))))
