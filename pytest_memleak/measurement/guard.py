"""Notices when growth endangers the process, before the system kills it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .. import signals as s
from ..verdict.ongoing import LARGE_GROWTH_BYTES
from ..verdict.rules import HANDLES_PROOF
from ..verdict.schedule import Schedule

_HOST_SIGNALS = (s.LIVE, s.RESIDENT, s.CHILDREN_RESIDENT, s.SHARED, s.RAM_FILES, *s.HANDLES)
# A gain of this many settles the verdict, as one of `LARGE_GROWTH_BYTES` does for memory.
_HANDLE_CAPS = {s.DESCRIPTORS: 2000, s.THREADS: 1000, s.PROCESSES: 64}
# These hold where the system states no limit, or one that it could not bear.
_MOST_ROOM = {s.SHARED: 4e9, s.RAM_FILES: 4e9, s.THREADS: 4000, s.PROCESSES: 4000}
_LEAST_GAIN_BYTES = 8_000_000  # Below this, the limits are not even read.
# For this many steps, only a lack of room ends a run. Resident memory climbs for longer in any
# large model, while malloc finds its size.
_EXACT_SETTLING_STEPS, _RESIDENT_SETTLING_STEPS = 4, 16
_SHARE_OF_A_CAP_BETWEEN_SAMPLES = 1 / 4


class Pressure(NamedTuple):
    """What the guard makes of a sample."""

    capped: tuple[s.SignalSpec, ...] = ()  # signals that have grown enough to settle the verdict
    urgent: bool = False  # One of them has gained as much as is still free, or half its room.
    hurry: bool = False  # The next sample must come sooner than the schedule says.


class Guard:
    """Compares each signal's gain since its lowest value with a cap, and with the room left."""

    def __init__(self, room: Callable[[s.SignalSpec, float], float]) -> None:
        self._room = room
        self._lowest: s.Sample = {}
        self._previous: s.Sample = {}
        self._previous_step = 0

    def check(self, step: int, sample: s.Sample, schedule: Schedule) -> Pressure:
        if not step:  # The first step builds gradients, optimizer state and caches.
            return Pressure()
        if step == schedule.warmup:  # What grew until now was expected.
            self._lowest.clear()
        sample = s.with_derived(sample)
        capped, urgent, hurry = [], False, False
        on_devices = (kind.on(d) for d in s.devices(sample) for kind in (s.LIVE, *s.CEILINGS))
        for spec in (*_HOST_SIGNALS, *on_devices):
            value = sample.get(spec, 0)
            self._lowest[spec] = min(self._lowest.get(spec, value), value)
            gain = value - self._lowest[spec]
            if gain < (HANDLES_PROOF if spec in s.HANDLES else _LEAST_GAIN_BYTES):
                continue
            room = min(self._room(spec, value), _MOST_ROOM.get(spec, math.inf))
            cap = _cap(spec, room, step, schedule)
            if gain >= cap:
                capped.append(spec)
            urgent |= gain >= room
            rate = (value - self._previous.get(spec, 0)) / (step - self._previous_step)
            next_gain = rate * (schedule.sample_after(step) - step)
            hurry |= next_gain > _SHARE_OF_A_CAP_BETWEEN_SAMPLES * cap
        self._previous, self._previous_step = sample, step
        return Pressure(tuple(capped), urgent, hurry)


def _cap(spec: s.SignalSpec, room: float, step: int, schedule: Schedule) -> float:
    """Returns the gain that may end the run. A fixed-length run ends only for lack of room."""
    settling = _EXACT_SETTLING_STEPS if spec.exact else _RESIDENT_SETTLING_STEPS
    if step - schedule.warmup < settling or not schedule.adaptive:
        return room
    return min(_HANDLE_CAPS.get(spec, LARGE_GROWTH_BYTES), room)
