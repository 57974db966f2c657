"""All the probes of one rank."""

import contextlib
import mmap
import socket
from collections.abc import Callable

from .. import signals as s
from .. import text
from ..errors import MemleakError, from_a_signal_handler
from ..recording import Copying, Totals
from ..torch_private import loaded
from . import collector, heap, limits, process
from .cuda import CudaProbe
from .discount import Discount
from .flight_recorder import FlightRecorder
from .host import HostProbe
from .pinned import Pinned

# Untouched address space, given back when the run ends, so that running out can still be reported.
_RESERVE_BYTES = 64_000_000


class Probes:
    def __init__(
        self, fresh: bool, sharers: int, exact_peak: bool, votes: Callable[[], int] = int
    ) -> None:
        """`sharers` are the ranks on this machine. `exact_peak` is worth losing the process's.

        `votes` counts the collectives that we make ourselves.
        """
        self.host, self.cuda, self._pinned = HostProbe(), CudaProbe(), Pinned()
        self.glance, self.descriptors = process.glance, self.host.own_descriptors
        self._fresh, self._sharers, self._exact_peak = fresh, sharers, exact_peak
        self._own_peak, self._freezes = fresh, fresh or collector.may_freeze()
        self._thawed = False
        self._flight_recorder = FlightRecorder(votes)
        self._discount = Discount()
        self._peak = 0  # resident, without what a diagnosis has added
        self._peak_of_a_diagnosis = 0  # the kernel's record, if one has raised that
        self._copying: list[Copying | None] = []  # before the first diagnosis
        self.reserve = contextlib.ExitStack()

    def prepare(self, cuda_peak_budget: float) -> None:
        self._make_room()
        self.cuda.prepare(self._fresh, cuda_peak_budget)
        if not self._fresh:
            self._own_peak = self._exact_peak and process.reset_peak_resident()

    def _make_room(self) -> None:
        self.reserve.enter_context(mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY))
        self.collect(freeze=True)
        # A process that was made for this test has the free heap of the one it was forked from.
        # Any later trimming would hide fragmentation, and change the job's peak.
        if self._fresh:
            heap.trim()

    def close(self) -> None:
        for part in (self.reserve, self.host, self.cuda):
            part.close()
        if not self._fresh:
            self.thaw()
        elif self._thawed:  # a fresh process ends with its test, and ends sooner frozen
            collector.freeze()

    def collect(self, freeze: bool) -> None:
        if self._discount.at_work:
            return
        if (
            collector.collector_on()
        ):  # if the user turned it off, garbage piles up in production too
            collector.collect()
        if freeze and self._freezes:
            self.cuda.look_for_unknown_devices()  # since nothing that is frozen can be found
            collector.freeze()

    def thaw(self) -> None:
        if self._freezes:
            self._thawed = True
            collector.thaw()

    def stop_freezing(self) -> None:
        self.thaw()
        self._freezes = False

    def keep_peak(self) -> int:
        """Returns the job's peak. Call it before the kernel's record is raised or reset by us."""
        if (record := process.peak_resident()) > self._peak_of_a_diagnosis:
            self._peak = max(self._peak, record)
        return self._peak

    def begin_diagnosis(self, step: int, rates: s.Sample) -> None:
        """One that runs while samples are taken."""
        self._discount.begin(rates)
        self.keep_peak()
        # A worker's walk over its objects copies their pages.
        self._copying = self._copying or [self.host.children.copying(step)]

    def end_diagnosis(self, step: int) -> None:
        discount, self._discount = self._discount, Discount()
        self.collect(freeze=True)
        discount.end(step, self._read(step, whole=True))
        self._discount = discount
        # The record is the job's too, so it is not reset. Until it moves on, samples stand in.
        if (record := process.peak_resident()) > self._peak:
            self._peak_of_a_diagnosis = record

    def read(self, step: int, whole: bool = True) -> s.Sample:
        sample, status = self._discount.applied(step, self._read(step, whole)), self.host.status
        if self._peak_of_a_diagnosis:
            files = status.glance[1] - status.resident
            self._peak = max(self._peak, int(sample[s.RESIDENT]) + files)
        return sample

    def _read(self, step: int, whole: bool) -> s.Sample:
        try:
            sample = self.host.read(step, whole)
            self._pinned.add_to(sample)
            self._flight_recorder.subtract_from(sample)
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
        peak = self._peak if self._discount.at_work else self.keep_peak()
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
