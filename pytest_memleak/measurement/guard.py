"""Notice when growth endangers the process, before the system kills it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .. import signals as s
from ..verdict.rules import HANDLES_PROOF
from ..verdict.schedule import Schedule

CAP_BYTES = 10**9
_CAPS = {s.DESCRIPTORS: 2000, s.THREADS: 1000, s.PROCESSES: 64}
_WATCHED = {s.LIVE, s.RESIDENT, s.CHILDREN_RESIDENT, s.SHARED, s.RAM_FILES, *s.HANDLES}
# Where the system states no limit, or one that it could not bear.
_MOST_ROOM = {s.SHARED: 4e9, s.RAM_FILES: 4e9, s.THREADS: 4000, s.PROCESSES: 4000}
_WORTH_A_LOOK = 8_000_000
# Steps. Resident memory climbs for a few more in any large model, while malloc finds its size.
_EXACT_SETTLES, _RESIDENT_SETTLES = 4, 16


class Pressure(NamedTuple):
    capped: tuple[s.SignalSpec, ...] = ()  # signals that have grown enough to settle the verdict
    urgent: bool = False  # one of them has taken half of the room it had
    hurry: bool = False  # the usual stride is too long for this pace


class Guard:
    def __init__(self, schedule: Schedule, room: Callable[[s.SignalSpec, float], float]) -> None:
        self.schedule, self._room = schedule, room
        self._lowest: s.Sample = {}
        self._previous: s.Sample = {}
        self._previous_step = 0

    def check(self, step: int, sample: s.Sample) -> Pressure:
        schedule, sample = self.schedule, s.with_derived(sample)
        if not step:  # the first step builds gradients, optimizer state and caches
            return Pressure()
        if step == schedule.warmup:  # what grew until now was expected
            self._lowest.clear()
        capped, urgent, hurry = [], False, False
        on_devices = (kind.on(d) for d in s.devices(sample) for kind in (s.LIVE, *s.CEILINGS))
        for spec in (*_WATCHED, *on_devices):
            value = sample.get(spec, 0)
            lowest = self._lowest[spec] = min(self._lowest.get(spec, value), value)
            if (gain := value - lowest) < (HANDLES_PROOF if spec in _CAPS else _WORTH_A_LOOK):
                continue
            room = min(self._room(spec, value), _MOST_ROOM.get(spec, math.inf))
            early = step - schedule.warmup < (_EXACT_SETTLES if spec.exact else _RESIDENT_SETTLES)
            cap = room if early or not schedule.adaptive else min(_CAPS.get(spec, CAP_BYTES), room)
            if gain >= cap:
                capped.append(spec)
            urgent |= gain >= room
            pace = (value - self._previous.get(spec, 0)) / (step - self._previous_step)
            hurry |= pace * (schedule.sample_after(step) - step) > cap / 4
        self._previous, self._previous_step = sample, step
        return Pressure(tuple(capped), urgent, hurry)
