"""Describes the versions and settings of a process, for someone who cannot reproduce a result."""

import platform
import sys
from typing import Any

from ..compat.torch_private import loaded
from ..probes.probe_set import ProbeSet
from ..support.unpatched import os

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


def describe(probes: ProbeSet) -> dict[str, Any]:
    heap, torch = probes.heap, loaded()
    return {
        "python": platform.python_version(),
        "platform": f"{sys.platform} {platform.machine()}",
        **{
            name: str(vars(sys.modules[name]).get("__version__"))
            for name in _LIBRARIES
            if sys.modules.get(name)
        },
        "cuda": torch and torch.version.cuda,
        "allocator": heap.name if heap and heap.sees_tensors else "unknown",
        "threads": torch and torch.get_num_threads(),
        "devices": [device.model or device.family for device in probes.cuda.devices.values()],
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
