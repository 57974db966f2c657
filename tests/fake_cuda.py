"""Stand-ins for GPUs, at the boundary of torch.cuda and pynvml."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import torch

from pytest_memleak.probes import cuda

GB = 10**9
GRAIN = 2 * 2**20
CONTEXT = 200 * GRAIN


def _rounded(count, unit):
    return -(-count // unit) * unit


@dataclass
class Gpu:
    uuid: str
    total: int = 16 * GB
    used: bool = False
    caching: bool = True
    allocated: int = 0
    peak: int = 0
    stranded: int = 0  # reserved, and of no use to any request
    raw: int = 0  # from cudaMalloc
    others: dict = field(default_factory=dict)  # bytes by pid

    @property
    def reserved(self):
        return _rounded(self.peak + self.stranded, GRAIN)

    @property
    def held(self):
        return CONTEXT + self.reserved + _rounded(self.raw, GRAIN) if self.used else 0

    @property
    def free(self):
        return self.total - self.held - sum(self.others.values())

    def allocate(self, count):
        self.used, count = True, _rounded(count, 512)
        if count > self.free + self.peak - self.allocated:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {count / 2**20:.2f} MiB. "
                f"GPU 0 has a total capacity of {self.total / 2**30:.2f} GiB. "
                f"Of the allocated memory {self.allocated / 2**30:.2f} GiB is allocated by PyTorch"
            )
        if self.caching:
            self.allocated += count
            self.peak = max(self.peak, self.allocated)
        else:
            self.raw += count
        return Block(self, count)

    def stats(self):
        figures = {
            "allocated_bytes": (self.allocated, self.peak),
            "reserved_bytes": (self.reserved, self.reserved),
        }
        return {k: {"all": {"current": now, "peak": peak}} for k, (now, peak) in figures.items()}


@dataclass
class Block:
    gpu: Gpu
    count: int

    def __del__(self):
        if self.gpu.caching:
            self.gpu.allocated -= self.count
        else:
            self.gpu.raw -= self.count


class Machine:
    """Three cards, of which CUDA_VISIBLE_DEVICES=1,2 shows the last two."""

    def __init__(self, patch):
        self.cards = [Gpu(f"{index}" * 8) for index in range(3)]
        self.visible = self.cards[1:]
        self.pid = os.getpid()  # as NVML reports it
        self.pinned = 0
        self.frames = []  # of the blocks in a snapshot
        self.history = []
        self.patch = patch

        def forbidden(*_):
            raise AssertionError("this would make a context or wait for the device")

        for name, fake in {
            "is_available": lambda: True,
            "is_initialized": lambda: any(gpu.used for gpu in self.visible),
            "device_count": lambda: len(self.visible),
            "current_device": lambda: 0,
            "synchronize": forbidden,
            "memory_stats_as_nested_dict": lambda index: self.visible[index].stats(),
            "reset_peak_memory_stats": lambda index: None,
            "get_device_name": lambda index: "Fake GPU",
            "get_device_properties": lambda index: SimpleNamespace(
                uuid=self.visible[index].uuid, total_memory=self.visible[index].total
            ),
            "mem_get_info": lambda index: (self._used(index).free, self._used(index).total),
        }.items():
            patch.setattr(torch.cuda, name, fake)
        patch.setattr(
            torch.cuda,
            "host_memory_stats_as_nested_dict",
            lambda: {"active_bytes": {"current": self.pinned}},
            raising=torch.__version__ >= "2.7",
        )
        patch.setattr(torch.cuda.memory, "_record_memory_history", self._record)
        patch.setattr(torch.cuda.memory, "_snapshot", self._snapshot)
        # A CPU build lacks these.
        patch.setattr(torch._C, "_cuda_isHistoryEnabled", lambda: False, raising=False)
        patch.setattr(torch._C, "_cuda_hasPrimaryContext", self._has_context, raising=False)
        patch.setattr(cuda, "_allocate", lambda index: self._used(index).allocate(512))
        patch.setattr(pynvml, "nvmlInit", lambda: None)
        patch.setattr(pynvml, "nvmlShutdown", lambda: None)
        patch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", self._handle)
        patch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", self.processes)

    def fail(self, name, error):
        def raising(*_, **__):
            raise error

        owner = pynvml if name.startswith("nvml") else torch.cuda.memory
        self.patch.setattr(owner, name, raising)

    def processes(self, gpu):
        held = gpu.others | {self.pid: gpu.held}
        return [SimpleNamespace(pid=pid, usedGpuMemory=count) for pid, count in held.items()]

    def _has_context(self, index):
        return self.visible[index].used

    def _used(self, index):
        assert self.visible[index].used, "this would make a context on an unused device"
        return self.visible[index]

    def _handle(self, uuid):
        for gpu in self.cards:
            if uuid == f"GPU-{gpu.uuid}":
                return gpu
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def _record(self, enabled="all", **options):
        self.history.append((enabled, options))
        self.frames.clear()

    def _snapshot(self):
        blocks = [
            {"size": size, "state": "active_allocated", "frames": [frame]}
            for size, frame in self.frames
        ]
        return {"segments": [{"blocks": blocks}], "device_traces": [[]]}
