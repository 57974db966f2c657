"""All the probes of one rank."""

import contextlib
import mmap
import socket
from collections.abc import Callable

from .. import signals as s
from ..compat.torch_private import loaded
from ..recording import Copying, Totals
from ..support import text
from ..support.errors import MemleakError, from_a_signal_handler
from . import collector, heap, limits, process
from .cuda import CudaProbe
from .diagnosis_overhead import DiagnosisOverhead
from .flight_recorder import FlightRecorder
from .host import HostProbe
from .pinned import Pinned

# Untouched address space, given back when the run ends, so that running out can still be reported.
_RESERVE_BYTES = 64_000_000


class Probes:
    def __init__(
        self,
        *,
        fresh: bool,
        may_collect: bool,
        local_ranks: int,
        exact_peak: bool,
        votes: Callable[[], int] = int,
        is_rank: Callable[[int], bool] = lambda pid: False,
    ) -> None:
        """`local_ranks` share this machine. `exact_peak` is worth losing the process's own record.

        `votes` counts the collectives that we make ourselves. A child that `is_rank` is left out.
        """
        self.host, self.cuda, self._pinned = HostProbe(), CudaProbe(), Pinned()
        self.host.children.is_rank = is_rank
        self.quick_sample = process.quick_sample
        self._may_collect = may_collect
        self._fresh, self._local_ranks, self._exact_peak = fresh, local_ranks, exact_peak
        self._own_peak, self._freezes = fresh, may_collect and (fresh or collector.may_freeze())
        self._thawed = False
        self._flight_recorder = FlightRecorder(votes)
        self._overhead = DiagnosisOverhead()
        self._peak = 0  # resident, without what a diagnosis has added
        self._peak_of_a_diagnosis = 0  # the kernel's record, if one has raised that
        self._copying: list[Copying | None] = []  # before the first diagnosis
        self._reserve = contextlib.ExitStack()

    def prepare(self, cuda_peak_budget: float) -> None:
        if self._may_collect:
            self._make_room()
        self.cuda.prepare(self._fresh, cuda_peak_budget)
        if not self._fresh:
            self._own_peak = self._exact_peak and process.reset_peak_resident()

    def _make_room(self) -> None:
        self._reserve.enter_context(mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY))
        self.collect(freeze=True)
        # A process that was made for this test has the free heap of the one it was forked from.
        # Any later trimming would hide fragmentation, and change the job's peak.
        if self._fresh:
            heap.trim()

    def release_reserve(self) -> None:
        """Gives back the spare address space, so that running out of memory can be reported."""
        self._reserve.close()

    def close(self) -> None:
        for part in (self._reserve, self.host, self.cuda):
            part.close()
        if not self._fresh:
            self.thaw()
        elif self._thawed:  # a fresh process ends with its test, and ends sooner frozen
            collector.freeze()

    def collect(self, freeze: bool) -> None:
        if self._overhead.at_work or not self._may_collect:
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
        self._overhead.begin(rates)
        self.keep_peak()
        # A worker's walk over its objects copies their pages.
        self._copying = self._copying or [self.host.children.copying(step)]

    def end_diagnosis(self, step: int) -> None:
        discount, self._overhead = self._overhead, DiagnosisOverhead()
        self.collect(freeze=True)
        discount.end(step, self._read(step))
        self._overhead = discount
        # The record is the job's too, so it is not reset. Until it moves on, samples stand in.
        if (record := process.peak_resident()) > self._peak:
            self._peak_of_a_diagnosis = record

    def read(self, step: int) -> s.Sample:
        sample, status = self._overhead.applied(step, self._read(step)), self.host.status
        if self._peak_of_a_diagnosis:
            files = status.quick_sample[1] - status.resident
            self._peak = max(self._peak, int(sample[s.RESIDENT]) + files)
        return sample

    def _read(self, step: int) -> s.Sample:
        try:
            sample = self.host.read(step)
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
    def misses_live_bytes(self) -> bool:
        return self.host.misses_live_bytes

    @property
    def peak_at_last_sample(self) -> int:
        return self.host.status.peak

    def room(self, spec: s.SignalSpec, value: float) -> float:
        """How much a signal that reads `value` could still gain."""
        if spec.device is not None:  # the whole card: a neighbour must not move a verdict
            return self.cuda.devices[spec.device].total - value
        if spec == s.DESCRIPTORS:
            return limits.descriptor_limit() - value
        if spec in s.HANDLES:
            return limits.task_room() / self._local_ranks
        shared = spec in (s.SHARED, s.RAM_FILES)
        return (limits.shared_room() if shared else limits.host_room().free) / self._local_ranks

    def totals(self, step: int) -> Totals:
        blunt = "This system cannot reset its record of the peak, so one inside a step is not seen."
        peak = self._peak if self._overhead.at_work else self.keep_peak()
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
