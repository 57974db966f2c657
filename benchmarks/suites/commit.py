import collections

import pytest
import steps
import torch

both = pytest.mark.parametrize(
    "how", ["fresh", pytest.param("here", marks=pytest.mark.memleak(isolate=False))]
)


@both
def test_varying(memleak, how):
    memleak(steps.convolutional(12, 20))


@both
def test_small_leak(memleak, how):
    step = steps.small()
    memleak(lambda: (step(), steps.libc.malloc(3000)))


@both
def test_buffer(memleak, how):
    replay = collections.deque(maxlen=400)
    memleak(lambda: replay.append(torch.ones(20_000)))
