"""Chooses between the machine's own GPUs and simulated ones."""

import pytest
import torch


def on_gpus(count, **keywords):
    """Returns the marks of a test that needs so many GPUs. `keywords` are the marker's."""
    if torch.cuda.device_count() >= count:
        return [pytest.mark.memleak(**keywords)]
    return [
        pytest.mark.memleak(simulate=f"{count}xt4", **keywords),
        pytest.mark.skipif(
            not torch.version.cuda or torch.__version__ < "2.9",
            reason="needs a CUDA build of torch 2.9 or newer",
        ),
    ]
