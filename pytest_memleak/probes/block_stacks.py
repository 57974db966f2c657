"""Has torch keep the stack of each CUDA block in a job's first steps, where most run out of memory.

The stacks take host memory, so the recording ends before the steps whose trend is fitted.
"""

from ..compat import torch_private

STEPS = 64

_is_recording = False


def start_with_cuda() -> None:
    torch_private.when_cuda_starts(_start)


def stop() -> None:
    global _is_recording
    if _is_recording:
        _is_recording = False
        torch_private.record_cuda_history(enabled=None)


def _start() -> None:
    global _is_recording
    if torch_private.loaded().cuda.get_allocator_backend() == "native":
        torch_private.record_cuda_history(enabled="state", context="state", stacks="python")
        _is_recording = True
