"""Keeps the memory of our own searches out of the samples and the peak of a job."""

import math
import operator
from typing import NamedTuple

from .. import signals as s
from . import heap, process

# Each signal that our work raises, with the field of `Footprint` that bounds the rise.
_RAISED = {
    s.HEAP: "heap",
    s.OBJECTS: "objects",
    **dict.fromkeys((s.RESIDENT, s.ADDRESS, s.MAPPED, s.FREE_HEAP), "resident"),
    s.CHILDREN_RESIDENT: "",  # A search in a worker is not seen from here.
}
# A tracer's callbacks run within the job's steps, and may take up to this much there.
_UNSEEN_BYTES = 250_000


class Footprint(NamedTuple):
    """The bytes of this process, or those that some work has added to it."""

    heap: int = 0
    objects: int = 0
    resident: int = 0

    @classmethod
    def now(cls) -> "Footprint":
        return cls(*heap.live_parts(), process.quick_sample()[1])


class ResidentPeak:
    """The job's highest resident memory, without what our work has added.

    It follows the kernel's record. Our work may raise that, and we do not reset it, since it is
    the job's too. So until the job raises it further, the samples stand in.
    """

    def __init__(self, is_this_runs: bool) -> None:
        self.is_this_runs = is_this_runs  # the record holds nothing from before the run
        self.highest = 0
        self._record_of_ours = 0

    def update(self, ours: float) -> int:
        """Call it while the job runs. `ours` are the resident bytes that our work still has."""
        if (record := process.peak_resident()) > self._record_of_ours:
            self.highest = max(self.highest, int(record - ours))
        return self.highest

    def disown_record(self) -> None:
        """Takes any rise of the record since the last `update` for ours."""
        self._record_of_ours = process.peak_resident()

    def add_sample(self, sample: s.Sample, status: process.Status) -> None:
        if self._record_of_ours:
            files = status.resident_with_files - status.resident  # which the record includes
            self.highest = max(self.highest, int(sample[s.RESIDENT]) + files)


class _Trend(NamedTuple):
    """The line that memory followed before a diagnosis began."""

    step: int
    sample: s.Sample
    rates: s.Sample
    jumps: s.Sample  # the largest of the job's own, by which it may be off that line

    def at(self, step: int) -> s.Sample:
        return {
            spec: self.sample[spec] + max(self.rates.get(spec, 0), 0) * (step - self.step)
            for spec in _RAISED
            if spec in self.sample
        }


class DiagnosisOverhead:
    """Keeps a diagnosis that runs during the measurement out of its samples.

    We measure what a diagnosis allocates between the job's steps, but that figure includes what
    other threads allocate meanwhile. So it is checked against how far memory has risen above the
    job's earlier trend, and may differ from that only by the job's own largest jump.
    What a diagnosis has when it ends is subtracted from then on.
    """

    def __init__(self) -> None:
        self._last_step = 0
        self._last_sample: s.Sample = {}
        self._trend: _Trend | None = None
        self._taken = Footprint()  # by the diagnosis that is at work, or was last
        self._leftovers: s.Sample = {}
        self._free_heap = math.inf  # in the last sample, if that came after our last work

    @property
    def at_work(self) -> bool:
        return self._trend is not None

    @property
    def resident(self) -> float:
        """The resident bytes that are ours. Heap that we freed is the job's once it is reused."""
        left = min(self._leftovers.get(s.RESIDENT, 0), max(self.live, 0) + self._free_heap)
        return left + (self._taken.resident if self.at_work else 0)

    @property
    def live(self) -> float:
        """The live bytes that are ours."""
        left = self._leftovers.get(s.HEAP, 0) + self._leftovers.get(s.OBJECTS, 0)
        return left + (self._taken.heap + self._taken.objects if self.at_work else 0)

    def begin(self, rates: s.Sample, jumps: s.Sample) -> None:
        self._trend = _Trend(self._last_step, self._last_sample, rates, jumps)
        self._taken = Footprint()

    def add_work(self, before: Footprint, after: Footprint) -> None:
        """Notes what a stretch of our work between two steps has taken, or given back.

        The collector may free the job's garbage meanwhile. We cannot give back more than we have.
        """
        gains = Footprint(*map(operator.sub, after, before))
        self._free_heap = math.inf
        if self.at_work:
            self._taken = Footprint(*(max(one, 0) for one in map(operator.add, self._taken, gains)))
        else:
            for spec in (s.HEAP, s.OBJECTS, s.RESIDENT, s.ADDRESS):
                left = self._leftovers.get(spec, 0) + getattr(gains, _RAISED[spec])
                self._leftovers[spec] = max(left, 0)

    def end(self) -> _Trend | None:
        """Returns the trend, for `weigh_leftovers` once the diagnosis's garbage is collected."""
        trend, self._trend = self._trend, None
        return trend

    def weigh_leftovers(self, trend: _Trend | None, step: int, sample: s.Sample) -> None:
        self._leftovers = self._excess(trend, step, sample)

    def subtracted(self, step: int, sample: s.Sample) -> s.Sample:
        """Subtracts the overhead from `sample` itself, and returns it."""
        self._free_heap = sample.get(s.FREE_HEAP, math.inf)
        for spec, excess in self._excess(self._trend, step, sample).items():
            if spec in sample:
                sample[spec] -= excess
        self._last_step, self._last_sample = step, sample
        return sample

    def _excess(self, trend: _Trend | None, step: int, sample: s.Sample) -> s.Sample:
        excess = dict(self._leftovers)
        if not trend:
            return excess
        for spec, expected in trend.at(step).items():
            if spec in sample:
                earlier, above = excess.get(spec, 0), round(sample[spec] - expected)
                seen = earlier + getattr(self._taken, _RAISED[spec], above)
                # A job that reuses the heap that we have freed makes resident bytes its own.
                jump = trend.jumps.get(spec, 0) if spec.exact else 0
                ours = min(max(seen, above - jump), above + jump)
                excess[spec] = min(max(ours, earlier), seen + _UNSEEN_BYTES)
        return excess
