"""Notice when growth endangers the process, before the system kills it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ..probes import limits
from ..probes.cuda import CudaProbe
from ..trend.plan import Plan
from ..trend.trace import HANDLES, LIVE_PARTS

CAP_BYTES = 10**9
_HANDLE_CAPS = {"descriptors": 2000, "threads": 1000, "processes": 64}
_WORTH_A_LOOK = 8_000_000
# Resident memory climbs for a few steps in any large model, while malloc finds its size.
_RESIDENT_SETTLES = 16


class Pressure(NamedTuple):
    capped: tuple[str, ...] = ()  # signals that have grown enough to settle the verdict
    urgent: bool = False  # one of them has taken half of the room it had
    hurry: bool = False  # the usual stride is too long for this pace


class Guard:
    def __init__(self, cuda: CudaProbe, sharers: int, plan: Plan) -> None:
        self._cuda = cuda
        self._sharers = sharers  # ranks on this machine
        self._plan = plan
        self._lowest: dict[str, float] = {}
        self._previous: dict[str, float] = {}
        self._previous_step = 0

    def check(self, step: int, sample: Mapping[str, float], stride: int) -> Pressure:
        if not step:  # the first step builds gradients, optimizer state and caches
            return Pressure()
        if step == self._plan.warmup:  # what grew until now was expected
            self._lowest.clear()
        capped, urgent, hurry = [], False, False
        for name, (value, find_room) in self._watched(sample).items():
            lowest = self._lowest[name] = min(self._lowest.get(name, value), value)
            pace = (value - self._previous.get(name, value)) / (step - self._previous_step)
            self._previous[name] = value
            gain = value - lowest
            if gain < (8 if name in HANDLES else _WORTH_A_LOOK):
                continue
            room = find_room()
            early = step - self._plan.warmup < (_RESIDENT_SETTLES if "resident" in name else 4)
            cap: float = _HANDLE_CAPS.get(name, CAP_BYTES)
            if early or not self._plan.adaptive:
                cap = math.inf
            if gain >= min(cap, room):
                capped.append(name)
            urgent |= gain >= room
            hurry |= pace * stride > min(cap, room) / 4
        self._previous_step = step
        return Pressure(tuple(capped), urgent, hurry)

    def host_room(self) -> float:
        return limits.host_room().free / self._sharers

    def _watched(self, sample: Mapping[str, float]) -> dict[str, tuple[float, Callable[[], float]]]:
        get = sample.get
        watched: dict[str, tuple[float, Callable[[], float]]] = {
            "live": (sum(get(part, 0) for part in LIVE_PARTS), self.host_room),
            "resident": (sample["resident"], self.host_room),
            "children_resident": (get("children_resident", 0), self.host_room),
            "shared": (get("shared", 0), self._shared_room),
            "ram_files": (get("ram_files", 0), self._shared_room),
            "descriptors": (
                sample["descriptors"],
                lambda: limits.descriptor_limit() - sample["descriptors"],
            ),
            "threads": (sample["threads"], self._task_room),
            "processes": (get("processes", 0), self._task_room),
        }
        for device in self._cuda.devices.values():
            reserved = get(f"{device.name} reserved", 0)
            held = get(f"{device.name} driver", reserved)
            live = held - reserved + get(f"{device.name} allocated", 0)
            # The whole card, not what is free on it: a neighbour must not move a verdict.
            watched[f"{device.name} live"] = live, partial(float, device.total - live)
        return watched

    def _shared_room(self) -> float:
        return min(limits.shared_room() / self._sharers, CAP_BYTES * 4)

    def _task_room(self) -> float:
        return min(limits.task_room() / self._sharers, 4 * _HANDLE_CAPS["threads"])
