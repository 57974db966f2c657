"""Reads all the probes of one rank, and keeps our own doings out of their numbers."""

import contextlib
import mmap
import socket
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import signals as s
from ..recording import Totals
from ..support import debug, text
from ..support.errors import MemleakError, from_a_signal_handler
from . import collector, heap, limits, process
from .children import ChildrenProbe
from .cuda import CudaProbe
from .flight_recorder import FlightRecorderProbe
from .heap import HeapProbe
from .objects import ObjectsProbe
from .overhead import DiagnosisOverhead, Footprint, ResidentPeak
from .pinned import PinnedProbe
from .probe import Probe
from .process import ProcessProbe
from .shared_memory import SharedMemoryProbe
from .tensors import TensorsProbe

# Untouched address space, given back when the run ends, so that running out can still be reported.
_RESERVE_BYTES = 64_000_000
_PEAK_NOT_RESET = (
    "This system cannot reset its record of the peak, so one inside a step is not seen."
)


class ProbeSet:
    """All the probes of one rank.

    A measurement calls `prepare` before the first step, and then `collect` and `read` for each
    sample. Between samples it may take a `quick_sample`. A diagnosis that runs while samples are
    taken lies between `begin_diagnosis` and `end_diagnosis`. `totals` completes a recording for a
    verdict, and `close` puts the process back as it was.
    """

    def __init__(
        self,
        *,
        fresh: bool,
        may_collect: bool,
        local_ranks: int,
        exact_peak: bool,
        may_estimate: bool = False,
        votes: Callable[[], int] = lambda: 0,
        is_rank: Callable[[int], bool] = lambda pid: False,
    ) -> None:
        """Makes the probes for this process.

        `fresh`: the process was made for this measurement.
        `may_collect`: we may collect garbage, freeze the collector and trim the heap.
        `local_ranks`: how many ranks share this machine's memory.
        `exact_peak`: a peak budget makes it worth resetting the process's own record of its peak.
        `may_estimate`: to save the job's time, the size of small objects may be estimated.
        `votes`: counts the collectives that we make ourselves.
        `is_rank`: tells a child process that measures itself, and so is not counted here.
        """
        self.heap = heap.find_heap()
        self.cuda = CudaProbe()
        self._process, children = ProcessProbe(), ChildrenProbe(is_rank)
        objects = ObjectsProbe(may_estimate)
        # They are read in this order, since a later one may use or correct an earlier one.
        self._probes: list[Probe] = [
            objects,
            self._process,
            children,
            SharedMemoryProbe(self._process, children),
            TensorsProbe(self.heap),
            HeapProbe(self.heap, objects),
            PinnedProbe(),
            FlightRecorderProbe(votes),
            self.cuda,
        ]
        # If some live bytes are out of sight, resident memory has to stand in for them.
        self.misses_live_bytes = not heap.sees_tensors(self.heap) or objects.sees_one_thread_only
        self.quick_sample = process.quick_sample

        self._fresh, self._may_collect = fresh, may_collect
        self._local_ranks, self._exact_peak = local_ranks, exact_peak
        self._may_freeze = may_collect and (fresh or collector.may_freeze())
        self._was_thawed = False
        self._peak = ResidentPeak(is_this_runs=fresh)
        self._overhead = DiagnosisOverhead()
        self._reserve = contextlib.ExitStack()

    def prepare(self, cuda_peak_budget: float) -> None:
        """Brings the process into a state from which growth and peaks can be measured."""
        if self._may_collect:
            self._reserve.enter_context(mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY))
            self.collect(freeze=True)
            # A process that was made for this test has the free heap of the one it was forked
            # from. Any later trimming would hide fragmentation, and change the job's peak.
            if self._fresh:
                heap.trim()
        self.cuda.prepare(self._fresh, cuda_peak_budget)
        if self._exact_peak and not self._fresh:
            self._peak.is_this_runs = process.reset_peak_resident()
        debug.log(
            f"probes: allocator {self.heap.name if self.heap else None}, "
            f"misses live bytes {self.misses_live_bytes}, may collect {self._may_collect}, "
            f"may freeze {self._may_freeze}, own peak {self._peak.is_this_runs}"
        )

    def read(self, step: int) -> s.Sample:
        """Takes a sample, less the memory that diagnoses have taken."""
        sample = self._overhead.subtracted(step, self._read_probes(step))
        self._peak.add_sample(sample, self._process.status)
        return sample

    def room(self, spec: s.SignalSpec, value: float) -> float:
        """Returns how much a signal that reads `value` could still gain."""
        if spec.device is not None:  # the whole card, since a neighbour must not move a verdict
            return self.cuda.devices[spec.device].total - value
        if spec == s.DESCRIPTORS:
            return limits.descriptor_limit() - value
        if spec in s.HANDLES:
            return limits.task_room() / self._local_ranks
        shared = spec in (s.SHARED, s.RAM_FILES)
        return (limits.shared_room() if shared else limits.host_room().free) / self._local_ranks

    def totals(self, step: int) -> Totals:
        """Reads what is too slow for each sample, and is needed only for a verdict."""
        peak = self.keep_peak()
        status = self._process.status
        files = max(status.resident_with_files - status.resident - status.shared, 0)
        totals = Totals(
            peak_resident=peak if self._peak.is_this_runs else None,
            host_room=limits.host_room(),
            descriptor_limit=limits.descriptor_limit(),
            host=socket.gethostname(),
            libraries=min(files, limits.MOST_LIBRARY_BYTES),
        )
        notes: list[str] = []
        for probe in self._probes:
            totals = probe.add_to_totals(step, totals)
            notes += probe.notes()
        if self._exact_peak and not self._peak.is_this_runs:
            notes.append(_PEAK_NOT_RESET)
        return replace(totals, notes=tuple(notes))

    @property
    def our_resident_bytes(self) -> int:
        return int(self._overhead.resident)

    @property
    def our_live_bytes(self) -> int:
        """What diagnoses and other work of ours have allocated and not freed."""
        return int(self._overhead.live)

    def keep_peak(self) -> int:
        """Returns the job's peak. Call it before we raise or reset the kernel's record."""
        return self._peak.update(self._overhead.resident)

    def collect(self, freeze: bool) -> None:
        """Collects garbage if we may. A `freeze` of what is left makes the next time quick."""
        if self._overhead.at_work or not self._may_collect:
            return
        # If the user has turned the collector off, garbage piles up in production too.
        if collector.collector_on():
            collector.collect()
        if freeze and self._may_freeze:
            self.cuda.look_for_unknown_devices()  # since nothing that is frozen can be found
            collector.freeze()

    def thaw(self) -> None:
        """Undoes our freeze, until the next one."""
        if self._may_freeze:
            self._was_thawed = True
            collector.thaw()

    def stop_freezing(self) -> None:
        self.thaw()
        self._may_freeze = False

    def begin_diagnosis(self, step: int, rates: s.Sample, jumps: s.Sample) -> None:
        """From now on, charges all growth beyond `rates`, in bytes a step, to the diagnosis.

        `jumps` has the most that each signal has moved by itself from one sample to the next.
        """
        self._overhead.begin(rates, jumps)
        self.keep_peak()
        for probe in self._probes:
            probe.before_diagnosis(step)

    def end_diagnosis(self, step: int) -> None:
        """Weighs what the diagnosis has left behind, which later samples then leave out."""
        if not self._overhead.at_work:
            return
        trend = self._overhead.end()
        self.collect(freeze=True)
        self._overhead.weigh_leftovers(trend, step, self._read_probes(step))

    @contextlib.contextmanager
    def our_work(self) -> Iterator[None]:
        """Keeps what a block between two steps takes out of the samples and the peak."""
        self.keep_peak()
        # A collection empties Python's free lists. What they hold is neither the job's nor ours.
        self.collect(freeze=False)
        before = Footprint.now()
        yield
        self.collect(freeze=False)
        self._overhead.add_work(before, Footprint.now())
        self._peak.disown_record()

    def release_reserve(self) -> None:
        """Gives back the spare address space, so that running out of memory can be reported."""
        self._reserve.close()

    def close(self) -> None:
        self._reserve.close()
        for probe in self._probes:
            probe.close()
        if not self._fresh:
            self.thaw()
        elif self._was_thawed:  # a fresh process ends with its test, and ends sooner frozen
            collector.freeze()

    def _read_probes(self, step: int) -> s.Sample:
        sample: s.Sample = {}
        try:
            for probe in self._probes:
                probe.add_to_sample(step, sample)
        except (OSError, TypeError, ValueError, AttributeError) as error:
            if from_a_signal_handler(error):
                raise
            raise MemleakError(
                f"memory could not be read, so nothing was measured ({text.exception(error)}); "
                "if the test patches the standard library, keep the patch inside the step"
            ) from error
        return sample
