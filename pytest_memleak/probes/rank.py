"""All the probes of one rank."""

import gc
import mmap
import socket

from .. import signals as s
from .. import text
from ..errors import MemleakError, from_a_signal_handler
from ..recording import Copying, Totals
from ..torch_private import loaded
from . import heap, limits, process
from .collector import collector_on, may_freeze
from .cuda import CudaProbe
from .discount import Discount
from .host import HostProbe
from .pinned import Pinned

# Untouched address space, given back when the run ends, so that running out can still be reported.
_RESERVE_BYTES = 64_000_000


class Probes:
    def __init__(self, fresh: bool, sharers: int, exact_peak: bool) -> None:
        """`sharers` are the ranks on this machine. `exact_peak` is worth losing the process's."""
        self.host, self.cuda, self._pinned = HostProbe(), CudaProbe(), Pinned()
        self.glance, self.descriptors = process.glance, self.host.own_descriptors
        self._fresh, self._sharers, self._exact_peak = fresh, sharers, exact_peak
        self._own_peak, self._freezes = fresh, fresh or may_freeze()
        self._thawed = False
        self._discount, self.peak_before_diagnosis = Discount(), 0
        self._copying: list[Copying | None] = []  # before the first diagnosis
        self.reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)

    def prepare(self, cuda_peak_budget: float) -> None:
        self.collect(freeze=True)
        heap.trim()  # only now: trimming between samples would hide fragmentation
        self.cuda.prepare(self._fresh, cuda_peak_budget)
        if not self._fresh:
            self._own_peak = self._exact_peak and process.reset_peak_resident()

    def close(self) -> None:
        for part in (self.reserve, self.host, self.cuda):
            part.close()
        if not self._fresh:
            self.thaw()
        elif self._thawed:  # a fresh process ends with its test, and ends sooner frozen
            gc.freeze()

    def collect(self, freeze: bool) -> None:
        if self._discount.at_work:
            return
        if collector_on():  # if the user turned it off, garbage piles up in production too
            gc.collect()
        if freeze and self._freezes:
            gc.freeze()

    def thaw(self) -> None:
        if self._freezes:
            self._thawed = True
            gc.unfreeze()

    def stop_freezing(self) -> None:
        self.thaw()
        self._freezes = False

    def keep_peak(self) -> None:
        """Before the kernel's record is raised or reset by work of ours."""
        self.peak_before_diagnosis = max(self.peak_before_diagnosis, process.peak_resident())

    def begin_diagnosis(self, step: int, rates: s.Sample) -> None:
        """One that runs while samples are taken."""
        self._discount.begin(rates)
        self.keep_peak()
        # A worker's walk over its objects copies their pages.
        self._copying = self._copying or [self.host.children.copying(step)]

    def end_diagnosis(self, step: int) -> None:
        discount, self._discount = self._discount, Discount()
        self.collect(freeze=True)
        heap.trim()
        discount.end(step, self._read(step, whole=True))
        self._discount = discount
        if self._own_peak and process.peak_resident() > self.peak_before_diagnosis:
            process.reset_peak_resident()

    def read(self, step: int, whole: bool = True) -> s.Sample:
        return self._discount.applied(step, self._read(step, whole))

    def _read(self, step: int, whole: bool) -> s.Sample:
        try:
            sample = self.host.read(step, whole)
            self._pinned.add_to(sample)
            return sample | self.cuda.read()
        except (OSError, TypeError, ValueError, AttributeError) as error:
            if from_a_signal_handler(error):
                raise
            raise MemleakError(
                f"memory could not be read, so nothing was measured ({text.exception(error)}); "
                "if the test patches the standard library, keep the patch inside the step"
            ) from error

    @property
    def spared(self) -> bool:
        return self.host.spared

    def last_glance(self) -> tuple[int, int, int]:
        """What `glance` and `descriptors` would have said at the last reading."""
        return *self.host.status.glance, self.host.descriptors

    def room(self, spec: s.SignalSpec, value: float) -> float:
        """How much a signal that reads `value` could still gain."""
        if spec.device is not None:  # the whole card: a neighbour must not move a verdict
            return self.cuda.devices[spec.device].total - value
        if spec == s.DESCRIPTORS:
            return limits.descriptor_limit() - value
        if spec in s.HANDLES:
            return limits.task_room() / self._sharers
        shared = spec in (s.SHARED, s.RAM_FILES)
        return (limits.shared_room() if shared else limits.host_room().free) / self._sharers

    def totals(self, step: int) -> Totals:
        blunt = "This system cannot reset its record of the peak, so one inside a step is not seen."
        peak = max(process.peak_resident(), self.peak_before_diagnosis)
        return Totals(
            peak_resident=peak if self._own_peak else None,
            host_room=limits.host_room(),
            descriptor_limit=limits.descriptor_limit(),
            gpus=self.cuda.gpus(),
            visible_gpus=loaded().cuda.device_count() if self.cuda.devices else 0,
            growing_children=tuple(self.host.children.growing()),
            copying=self._copying[0] if self._copying else self.host.children.copying(step),
            notes=(
                *self.host.notes,
                *self.cuda.notes,
                *[blunt] * (self._exact_peak > self._own_peak),
            ),
            host=socket.gethostname(),
        )
