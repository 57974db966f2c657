"""CUDA memory of each device that this process already uses.

Nothing here makes a context or synchronizes: the allocator's counters live on the host.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from .. import signals as s
from ..recording import Gpu
from ..torch_private import cuda_has_context, loaded
from .driver import Driver, Unavailable


@dataclass
class Device:
    index: int
    uuid: str
    total: int
    counters: bool  # torch's allocator counts what is allocated
    driver: bool = True  # NVML reports this process
    driver_bytes: int = 0
    driver_peak: int = 0

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"


class CudaProbe:
    def __init__(self) -> None:
        self.devices: dict[int, Device] = {}
        self.notes: list[str] = []
        self._driver: Driver | None = None

    def close(self) -> None:
        if self._driver:
            self._driver.close()
            self._driver = None

    def reset_peaks(self) -> None:
        self._discover()
        for device in self.devices.values():
            loaded().cuda.reset_peak_memory_stats(device.index)

    def read(self) -> s.Sample:
        if not _initialized():
            return {}
        self._discover()
        sample: s.Sample = {}
        for device in self.devices.values():
            if device.counters:
                stats = _stats(device.index)
                sample[s.ALLOCATED.on(device.index)] = _bytes(stats, "allocated_bytes")
                sample[s.RESERVED.on(device.index)] = _bytes(stats, "reserved_bytes")
            self._read_driver(device)
            if device.driver:
                sample[s.DRIVER.on(device.index)] = device.driver_bytes
        if hasattr(loaded().cuda, "host_memory_stats_as_nested_dict"):
            pinned = loaded().cuda.host_memory_stats_as_nested_dict()
            live = pinned.get("active_bytes") or pinned.get("allocated_bytes") or {}
            sample[s.PINNED] = live.get("current", 0)
        return sample

    def gpus(self) -> tuple[Gpu, ...]:
        found = []
        for d in self.devices.values():
            peak = self.holdings(d)[0] if d.counters else d.driver_peak if d.driver else None
            found.append(Gpu(d.index, d.uuid or d.name, d.total, peak))
        return tuple(sorted(found, key=lambda gpu: -(gpu.peak or 0)))

    def holdings(self, device: Device) -> tuple[int, int]:
        """Bytes allocated at the peak, and reserved now."""
        stats = _stats(device.index)
        return _bytes(stats, "allocated_bytes", "peak"), _bytes(stats, "reserved_bytes")

    def free_bytes(self, device: Device) -> int:
        """Device-wide, so other processes move it: never an input to a fit."""
        return int(loaded().cuda.mem_get_info(device.index)[0])

    def processes(self, device: Device) -> dict[int, int]:
        with contextlib.suppress(Unavailable):
            if self._driver:
                return self._driver.bytes_by_process(device.uuid)
        return {}

    def _discover(self) -> None:
        if not _initialized():
            return
        for index in range(loaded().cuda.device_count()):
            if index in self.devices:
                continue
            reserved = _bytes(_stats(index), "reserved_bytes")
            if reserved or cuda_has_context(index):
                properties = loaded().cuda.get_device_properties(index)
                uuid = str(getattr(properties, "uuid", ""))
                device = Device(index, uuid, properties.total_memory, _counters_move(index))
                self.devices[index] = device
                if not device.counters:
                    self.notes.append(
                        f"torch's counters read zero on {device.name}, as with caching turned "
                        "off, so tensors and fragmentation are not told apart from other growth."
                    )

    def _read_driver(self, device: Device) -> None:
        if not device.driver:
            return
        try:
            self._driver = self._driver or Driver()
            device.driver_bytes = self._driver.own_bytes(device.uuid)
            device.driver_peak = max(device.driver_peak, device.driver_bytes)
        except Unavailable as reason:
            device.driver = False
            self.notes.append(
                f"Memory outside torch's allocator was not measured on {device.name}: {reason}."
            )


def _initialized() -> bool:
    return bool(loaded() and loaded().cuda.is_initialized())


def _stats(index: int) -> Any:
    # The flat form sorts its keys and leaves cyclic garbage at every call.
    return loaded().cuda.memory_stats_as_nested_dict(index)


def _bytes(stats: dict[str, Any], name: str, which: str = "current") -> int:
    return int(stats.get(name, {}).get("all", {}).get(which, 0))


def _allocate(index: int) -> object:
    return loaded().empty(128, device=f"cuda:{index}")


def _counters_move(index: int) -> bool:
    before = _bytes(_stats(index), "allocated_bytes")
    try:
        held = _allocate(index)
    except RuntimeError:  # the device is full
        return before > 0
    moved = _bytes(_stats(index), "allocated_bytes") > before
    del held
    return moved
