"""The memory of each GPU that this process already uses.

Nothing here makes a context, allocates or synchronizes: the allocator's counters live on the host.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from .. import signals as s
from ..compat import torch_private
from ..compat.torch_private import loaded
from ..recording import UNLIMITED, Gpu
from ..support.debug import suppressed
from . import accelerators
from .driver import Driver, Unavailable

_NO_COUNTERS = "torch has no counters for it"


@dataclass
class Device:
    index: int
    family: str
    uuid: str
    total: int
    counters: bool  # torch's allocator counts what is allocated
    unread_because: str = ""  # why the driver does not report this process, if it doesn't
    model: str = ""
    peak: int = 0  # of this run, whatever resets torch's own record
    earlier_peak: int = 0  # that record before the run, until something resets it
    allocations: int = 0  # before the run

    @property
    def name(self) -> str:
        return f"{self.family}:{self.index}"


class CudaProbe:
    def __init__(self) -> None:
        self.devices: dict[int, Device] = {}
        self._driver: Driver | None = None
        self._patches = contextlib.ExitStack()
        self._said: list[str] = []
        self._unknown: set[tuple[str, int]] = set()  # devices that nothing reads

    @property
    def notes(self) -> list[str]:
        notes = list(self._said)
        for device in self.devices.values():
            if device.family != "cuda" and device.counters:
                notes.append(f"{device.name} is reported as CUDA, from torch's counters alone.")
            elif device.family == "cuda" and not device.counters:
                notes.append(
                    f"torch's counters read zero on {device.name}, as with caching turned "
                    "off, so tensors and fragmentation are not told apart from other growth."
                )
            if device.peak < device.earlier_peak:
                notes.append(
                    f"An earlier peak on {device.name} hides this run's, so one inside a step is "
                    "not seen. Call torch.cuda.reset_peak_memory_stats() first."
                )
        return notes

    def prepare(self, fresh: bool, peak_budget: float) -> None:
        """torch's record of the peak is the user's. It is reset only if a budget needs that."""
        self._discover()
        for device in self.devices.values():
            stats = _stats(device)
            device.allocations = _figure(stats, "allocation", "allocated")
            device.earlier_peak = 0 if fresh else _figure(stats, "allocated_bytes", "peak")
            if device.earlier_peak > peak_budget and device.family == "cuda":
                loaded().cuda.reset_peak_memory_stats(device.index)
                device.earlier_peak = 0
                self._said.append(f"torch's peak statistics of {device.name} were reset.")
        if loaded():
            self._patches.enter_context(torch_private.before_peak_resets(self._keep_peaks))

    def close(self) -> None:
        self._patches.close()
        if self._driver:
            self._driver.close()
            self._driver = None

    def read(self) -> s.Sample:
        self._discover()
        sample: s.Sample = {}
        for index, device in self.devices.items():
            reserved = 0
            if device.counters:
                stats = self._noted(device)
                sample[s.ALLOCATED.on(index)] = _figure(stats, "allocated_bytes")
                sample[s.RESERVED.on(index)] = reserved = _figure(stats, "reserved_bytes")
                sample[s.PEAK.on(index)] = device.peak
            if device.family != "cuda":
                continue
            if own := self._own_bytes(device, reserved):
                sample[s.DRIVER.on(index)] = own
                device.peak = device.peak if device.counters else max(device.peak, own)
            elif device.counters:
                sample[s.UNCLAIMED.on(index)] = device.total - self.free_bytes(device) - reserved
        return sample

    def look_for_unknown_devices(self) -> None:
        if loaded() and not self._unknown:
            self._unknown = accelerators.unknown_devices(loaded())

    def gpus(self) -> tuple[Gpu, ...]:
        """First the one that the steps work on, which need not be the fullest."""
        self._discover()
        found = []
        # gloo's threads make a context on the first GPU, whichever one a rank works on.
        gloo = any("gloo" in group.name() for group in torch_private.process_groups())
        for d in self.devices.values():
            made = _figure(self._noted(d), "allocation", "allocated") - d.allocations
            current = d.family == "cuda" and loaded().cuda.current_device() == d.index
            peak = d.peak if d.counters or not d.unread_because else None
            gpu = Gpu(d.index, d.uuid or d.name, d.total, peak, d.family, d.unread_because)
            if gloo and not (d.index or peak or current):
                continue
            found.append(((made, bool(peak), current, peak or 0), gpu))
        self.look_for_unknown_devices()
        unknown = (
            Gpu(index, f"{family}:{index}", UNLIMITED, None, family, _NO_COUNTERS)
            for family, index in sorted(self._unknown)
        )
        found.sort(key=lambda pair: pair[0], reverse=True)
        return (*(gpu for _, gpu in found), *unknown)

    def limit(self, device: Device) -> int:
        """Of torch's allocator, which set_per_process_memory_fraction lowers."""
        fraction = getattr(loaded().cuda, "get_per_process_memory_fraction", None)
        asks = fraction and device.family == "cuda" and device.counters
        return round(device.total * (fraction(device.index) if fraction and asks else 1))

    def holdings(self, device: Device) -> tuple[int, int]:
        """Bytes allocated at the peak, and reserved now."""
        reserved = _figure(self._noted(device), "reserved_bytes")
        return device.peak, reserved

    def free_bytes(self, device: Device) -> int:
        """Device-wide, so other processes move it: it never fails a test."""
        if device.family != "cuda":
            return device.total - self.holdings(device)[1]
        return int(loaded().cuda.mem_get_info(device.index)[0])

    def processes(self, device: Device) -> tuple[int, dict[int, int]]:
        """The bytes of this process, and those of the others by id."""
        with suppressed(Unavailable):
            if self._driver and not device.unread_because:
                held = self._driver.bytes_by_process(device.uuid)
                return held.pop(self._driver.own_ids[device.uuid], 0), held
        return 0, {}

    def _noted(self, device: Device) -> Any:
        stats = _stats(device)
        record = _figure(stats, "allocated_bytes", "peak")
        device.earlier_peak *= record == device.earlier_peak
        now = _figure(stats, "allocated_bytes")
        device.peak = max(device.peak, now if device.earlier_peak else record)
        return stats

    def _keep_peaks(self) -> None:
        self._discover()
        for device in self.devices.values():
            self._noted(device)

    def _discover(self) -> None:
        torch = loaded()
        if torch and torch.cuda.is_initialized():
            for index in range(torch.cuda.device_count()):
                if index not in self.devices and torch_private.cuda_has_context(index):
                    self.devices[index] = self._described(index)
        elif torch:
            for family, index, counters in accelerators.in_use(torch):
                if index not in self.devices:
                    total = accelerators.total(torch, index) or UNLIMITED
                    blind = "" if counters else _NO_COUNTERS
                    self.devices[index] = Device(index, family, "", total, counters, blind)

    def _described(self, index: int) -> Device:
        properties = loaded().cuda.get_device_properties(index)
        uuid, counters = str(getattr(properties, "uuid", "")), torch_private.cuda_counts_bytes()
        device = Device(
            index, "cuda", uuid, properties.total_memory, counters, model=properties.name
        )
        try:
            if loaded().version.hip:
                raise Unavailable("NVML does not serve AMD's GPUs")
            self._driver = self._driver or Driver()
            device.uuid = uuid or self._driver.uuid_of(torch_private.nvml_index(index))  # torch 2.4
        except Unavailable as reason:
            device.unread_because = str(reason)
        return device

    def _own_bytes(self, device: Device, reserved: int) -> int:
        if not self._driver or device.unread_because:
            return 0
        try:
            return self._driver.own_bytes(device.uuid, reserved)
        except Unavailable as reason:
            device.unread_because = str(reason)
            return 0


def _stats(device: Device) -> Any:
    if not device.counters:
        return {}
    if device.family != "cuda":
        return accelerators.stats(loaded(), device.index)
    # The flat form sorts its keys and leaves cyclic garbage at every call.
    return loaded().cuda.memory_stats_as_nested_dict(device.index)


def _figure(stats: dict[str, Any], name: str, which: str = "current") -> int:
    return int(stats.get(name, {}).get("all", {}).get(which, 0))
