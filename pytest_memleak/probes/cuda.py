"""Reads the memory of each GPU that this process already uses.

Nothing here makes a context, allocates or synchronizes: the allocator's counters live on the host.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .. import signals as s
from ..compat import torch_private
from ..compat.torch_private import loaded
from ..recording import UNLIMITED, Gpu, Totals
from ..support import debug
from ..support.debug import suppressed
from . import accelerators, block_stacks
from .driver import Driver, Unavailable
from .probe import Probe

_NO_COUNTERS = "torch has no counters for it"


@dataclass
class Device:
    """A GPU that this process uses, and what is known of its use during this run."""

    index: int
    family: str  # such as "cuda" or "xpu"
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

    def driver_failed(self, reason: Unavailable) -> None:
        self.unread_because = str(reason)
        debug.log(f"{self.name} is not read from the driver: {reason}")


class CudaProbe(Probe):
    """Reads each device's signals, from torch's counters and from the driver.

    A device is found when the process first uses it, which may be in any step.
    """

    def __init__(self) -> None:
        self.devices: dict[int, Device] = {}
        self._driver: Driver | None = None
        self._patches = contextlib.ExitStack()
        self._were_reset: list[Device] = []  # their records of the peak, by us
        self._unknown: set[tuple[str, int]] = set()  # devices that nothing reads

    def prepare(self, fresh: bool, peak_budget: float) -> None:
        """Starts following peaks. torch's own record is reset only if the budget needs that."""
        self._discover()
        for device in self.devices.values():
            stats = _stats(device)
            device.allocations = _figure(stats, "allocation", "allocated")
            device.earlier_peak = 0 if fresh else _figure(stats, "allocated_bytes", "peak")
            if device.earlier_peak > peak_budget and device.family == "cuda":
                loaded().cuda.reset_peak_memory_stats(device.index)
                device.earlier_peak = 0
                self._were_reset.append(device)
        if loaded():
            self._patches.enter_context(torch_private.before_peak_resets(self._keep_peaks))

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        if step >= block_stacks.STEPS:
            block_stacks.stop()
        sample.update(self.read())

    def read(self) -> s.Sample:
        """Finds any device that is new, and reads them all."""
        self._discover()
        sample: s.Sample = {}
        for index, device in self.devices.items():
            reserved = 0
            if device.counters:
                stats = _stats_keeping_peak(device)
                sample[s.ALLOCATED.on(index)] = _figure(stats, "allocated_bytes")
                sample[s.RESERVED.on(index)] = reserved = _figure(stats, "reserved_bytes")
                sample[s.PEAK.on(index)] = device.peak
            if device.family != "cuda":
                continue
            if own := self._own_bytes(device, reserved):
                sample[s.DRIVER.on(index)] = own
                if not device.counters:
                    device.peak = max(device.peak, own)
            elif device.counters:
                sample[s.UNCLAIMED.on(index)] = device.total - self.free_bytes(device) - reserved
        return sample

    def add_to_totals(self, step: int, totals: Totals) -> Totals:
        gpus = self.gpus()
        visible = loaded().cuda.device_count() if self.devices else 0
        return replace(totals, gpus=gpus, visible_gpus=visible)

    def notes(self) -> Iterator[str]:
        for device in self._were_reset:
            yield f"torch's peak statistics of {device.name} were reset."
        for device in self.devices.values():
            if device.family != "cuda" and device.counters:
                yield f"{device.name} is reported as CUDA, from torch's counters alone."
            elif device.family == "cuda" and not device.counters:
                yield (
                    f"torch's counters read zero on {device.name}, as with caching turned "
                    "off, so tensors and fragmentation are not told apart from other growth."
                )
            if device.peak < device.earlier_peak:
                yield (
                    f"An earlier peak on {device.name} hides this run's, so one inside a step is "
                    "not seen. Call torch.cuda.reset_peak_memory_stats() first."
                )

    def close(self) -> None:
        self._patches.close()
        if self._driver:
            self._driver.close()
            self._driver = None

    def look_for_unknown_devices(self) -> None:
        """Looks among the young tensors for devices that nothing here can read, such as XLA's."""
        if loaded() and not self._unknown:
            self._unknown = accelerators.unknown_devices(loaded())

    def gpus(self) -> tuple[Gpu, ...]:
        """Returns those in use, led by the one that the steps work on, not by the fullest."""
        self._discover()
        self.look_for_unknown_devices()
        devices = sorted(self.devices.values(), key=_activity, reverse=True)
        unknown = (
            Gpu(index, f"{family}:{index}", UNLIMITED, None, family, _NO_COUNTERS)
            for family, index in sorted(self._unknown)
        )
        return (*(_as_gpu(device) for device in devices if not _only_gloo_uses(device)), *unknown)

    def limit(self, device: Device) -> int:
        """Returns the limit of torch's allocator, which set_per_process_memory_fraction lowers."""
        fraction = getattr(loaded().cuda, "get_per_process_memory_fraction", None)
        if fraction and device.family == "cuda" and device.counters:
            return round(device.total * float(fraction(device.index)))
        return device.total

    def holdings(self, device: Device) -> tuple[int, int]:
        """Returns the bytes that were allocated at the peak, and those that are reserved now."""
        reserved = _figure(_stats_keeping_peak(device), "reserved_bytes")
        return device.peak, reserved

    def free_bytes(self, device: Device) -> int:
        """Returns what is free on the whole device. Others move that, so it fails no test."""
        if device.family != "cuda":
            return device.total - self.holdings(device)[1]
        return int(loaded().cuda.mem_get_info(device.index)[0])

    def processes(self, device: Device) -> tuple[int, dict[int, int]]:
        """Returns the bytes of this process, and those of the others by id."""
        with suppressed(Unavailable):
            if self._driver and not device.unread_because:
                held = self._driver.bytes_by_process(device.uuid)
                return held.pop(self._driver.own_ids[device.uuid], 0), held
        return 0, {}

    def _keep_peaks(self) -> None:
        self._discover()
        for device in self.devices.values():
            _stats_keeping_peak(device)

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
                    unread = "" if counters else _NO_COUNTERS
                    self.devices[index] = Device(index, family, "", total, counters, unread)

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
            device.driver_failed(reason)
        return device

    def _own_bytes(self, device: Device, reserved: int) -> int:
        if not self._driver or device.unread_because:
            return 0
        try:
            return self._driver.own_bytes(device.uuid, reserved)
        except Unavailable as reason:
            device.driver_failed(reason)
            return 0


def _as_gpu(device: Device) -> Gpu:
    peak = device.peak if device.counters or not device.unread_because else None
    uuid = device.uuid or device.name
    return Gpu(device.index, uuid, device.total, peak, device.family, device.unread_because)


def _is_current(device: Device) -> bool:
    return device.family == "cuda" and loaded().cuda.current_device() == device.index


def _activity(device: Device) -> tuple[int, bool, bool, int]:
    """Returns a sort key that is highest for the device that the steps work on."""
    allocations = _figure(_stats_keeping_peak(device), "allocation", "allocated")
    peak = _as_gpu(device).peak or 0
    return allocations - device.allocations, peak > 0, _is_current(device), peak


def _only_gloo_uses(device: Device) -> bool:
    """Whether it is the first GPU, on which gloo makes a context whichever one a rank works on."""
    if device.index or _as_gpu(device).peak or _is_current(device):
        return False
    return any("gloo" in group.name() for group in torch_private.process_groups())


def _stats_keeping_peak(device: Device) -> Any:
    """Returns torch's statistics, and brings this run's peak up to date with them."""
    stats = _stats(device)
    record = _figure(stats, "allocated_bytes", "peak")
    if record != device.earlier_peak:  # it was reset or exceeded, so it is this run's
        device.earlier_peak = 0
    seen = _figure(stats, "allocated_bytes") if device.earlier_peak else record
    device.peak = max(device.peak, seen)
    return stats


def _stats(device: Device) -> Any:
    if not device.counters:
        return {}
    if device.family != "cuda":
        return accelerators.stats(loaded(), device.index)
    # The flat form sorts its keys and leaves cyclic garbage at every call.
    return loaded().cuda.memory_stats_as_nested_dict(device.index)


def _figure(stats: dict[str, Any], name: str, which: str = "current") -> int:
    return int(stats.get(name, {}).get("all", {}).get(which, 0))
