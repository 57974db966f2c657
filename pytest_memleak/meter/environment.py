"""What someone who cannot reproduce a result needs to compare."""

from __future__ import annotations

import platform
import sys
from typing import Any

import torch

from ..unpatched import os
from .meter import Meter

# No other variable is ever recorded: reports get published, and environments hold secrets.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "MALLOC_ARENA_MAX",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TRIM_THRESHOLD_",
    "OMP_NUM_THREADS",
    "PYTHONMALLOC",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_FR_BUFFER_SIZE",
)
_LIBRARIES = ("torch", "numpy", "pytest", "transformers", "lightning", "accelerate")


def describe(meter: Meter) -> dict[str, Any]:
    heap = meter.host.heap
    return {
        "python": platform.python_version(),
        "platform": f"{sys.platform} {platform.machine()}",
        **{
            name: str(vars(sys.modules[name]).get("__version__"))
            for name in _LIBRARIES
            if name in sys.modules
        },
        "cuda": torch.version.cuda,
        "allocator": heap.name if heap and heap.sees_tensors else "unknown",
        "threads": torch.get_num_threads(),
        "devices": [torch.cuda.get_device_name(index) for index in meter.cuda.devices],
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
