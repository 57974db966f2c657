import os

import pytest
import torch

ROWS = 256 + 976 * int(os.environ.get("MORE", 0))  # each takes 20,480 bytes at the peak


@pytest.mark.memleak(min_steps=8, max_mb_per_1k=float("inf"))
@pytest.mark.parametrize("copy", range(20))
def test_scores(memleak, copy):
    torch.set_num_threads(1)
    q, k = torch.randn(2560, 8), torch.randn(2560, 8)

    def step():
        return [(c @ k.T).softmax(-1).max(-1).values for c in q.split(ROWS)]  # culprit

    memleak(step)
