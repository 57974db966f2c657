"""Finds the line, the submodule and the C function that leak native memory."""

import os
import tracemalloc
from collections.abc import Generator
from dataclasses import dataclass, replace
from types import FrameType

from ... import signals as s
from ...compat.torch_private import loaded, profiler_records
from ...probes import heap
from ...probes.objects import python_objects
from ...probes.process import Process, quick_sample
from ...support import debug, text
from ...tracing import threads
from ...tracing.ownership import Place
from .. import syntax_search
from ..causes import Cause
from ..diagnosis import MIN_COUNTED_SHARE, Diagnosis, FurtherSteps, Gauge, Leak, matches
from ..survivors.storages import Storages, tensors_in
from . import python_heap, sites, submodules
from .counters import Rates, Reader, lasting, rates_by_line

_PROFILED_STEPS = 32  # A profiler that records for so many steps is taken to record for ever.
_MAX_OTHER_MODULES = 3  # that a finding names
_ADVICE = (
    "Free it in the extension, or update that; until then, call it in a process that you restart."
)
_CUDNN_REMARK = (
    "If the inputs' shapes vary, this may be cuDNN, which keeps a plan in host memory for each "
    "shape. Pad them to a few shapes, or try `torch.backends.cudnn.enabled = False` to see."
)


@dataclass(frozen=True, kw_only=True)
class Profiler(Cause):
    """torch's profiler, which keeps every event for as long as it records."""

    kind = "profiler"

    def description(self) -> str:
        return "torch's profiler records at every step, and keeps all its events in native memory"

    def advice(self) -> str:
        return "Stop it after a few steps, or give it a `schedule`."


@dataclass(frozen=True, kw_only=True)
class NativeAllocation(Cause):
    """A line whose native memory stays allocated."""

    kind = "native"

    function: str = ""  # the compiled one that allocates, if it is known

    def description(self) -> str:
        module = f" by `{self.holder}`" if self.holder else ""
        return (
            f"Native memory allocated here{module} is kept: {self.per_step}{_from(self.function)}"
        )

    def advice(self) -> str:
        return _ADVICE

    def kept_by_a_library(self) -> str:
        return f"native memory{_allocated_in(self.function)}"


@dataclass(frozen=True, kw_only=True)
class SmallAllocation(NativeAllocation):
    """A line whose small native blocks stay, in a heap that fragments."""

    kind = "fragmentation"

    def description(self) -> str:
        return f"{super().description()}. Each small block can pin the free space around it"


@dataclass(frozen=True, kw_only=True)
class ReservedBlocks(NativeAllocation):
    """A line that fills an arena or a buffer which doubles whenever it is full."""

    def description(self) -> str:
        return f"This line fills memory that is reserved in ever larger blocks: {self.per_step}"

    def advice(self) -> str:
        return "Replace or empty the object that it writes to, now and then."


@dataclass(frozen=True, kw_only=True)
class Allocation(Cause):
    """A line whose memory stays allocated, and may be either native or Python's."""

    kind = "allocation"

    def description(self) -> str:
        return (
            f"Memory allocated here is kept: {self.per_step}. With other threads running, "
            "it could not be told whether that is native memory or Python objects"
        )

    def advice(self) -> str:
        return "Look at the extension that this line calls, and at what it makes or is passed."

    def kept_by_a_library(self) -> str:
        return "memory that the call allocates"


@dataclass(frozen=True, kw_only=True)
class LeakingModule(Cause):
    """A submodule of a model that leaks native memory whenever it is called."""

    kind = "module"

    bytes_per_call: float
    others: tuple[str, ...] = ()  # that leak too
    function: str = ""

    def description(self) -> str:
        others = "its children and siblings don't"
        if self.others:
            others = f"so do `{'`, `'.join(self.others)}`"
        return (
            f"`{self.holder}` leaks {text.size(self.bytes_per_call)} a call; {others}. The memory "
            f"is native{_from(self.function)}"
        )

    def advice(self) -> str:
        return _ADVICE

    def kept_by_a_library(self) -> str:
        return f"native memory{_allocated_in(self.function)}"


def _from(function: str) -> str:
    return f", from {function}()" if function else ""


def _allocated_in(function: str) -> str:
    return f" that {function}() allocates" if function else ""


def find_profiler(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds torch's profiler as the cause, unless a schedule turns it off within a few steps."""
    for _ in range(diagnosis.budget.fitting(_PROFILED_STEPS, 4)):
        if not profiler_records():
            return
        yield from diagnosis.budget.advance(1)
    diagnosis.add(Profiler(place=syntax_search.line_that_starts_a_profiler(), explains_all=True))


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines at which malloc grows, with the submodule and the C function if they show."""
    rates, is_native = yield from _native_bytes_by_line(diagnosis, diagnosis.leak.in_malloc)
    lines = _lines_that_match(rates, diagnosis.leak)
    leakers = yield from submodules.find(diagnosis)
    found = yield from sites.find(diagnosis, diagnosis.leak)
    function = found[0].function if found else ""
    # Another thread's allocations are charged to whichever line is running here.
    if not lines or threads.other_threads_run_user_code():
        lines = [(site.place, site.rate) for site in found if site.place] or lines
    if leakers:
        first, *others = leakers
        module = LeakingModule(
            place=lines.pop(0)[0] if lines else first.place,
            rate=sum(leaker.bytes_per_call * leaker.calls for leaker in leakers),
            holder=first.name,
            bytes_per_call=first.bytes_per_call,
            others=tuple(other.name for other in others[:_MAX_OTHER_MODULES]),
            function=function,
        )
        diagnosis.add(module, Gauge.of_live_bytes(module.rate or 0))
    for place, rate in lines:
        cause: Cause = Allocation(place=place, rate=rate)
        if is_native or function:
            holder = yield from submodules.running(diagnosis, place)
            cause = NativeAllocation(place=place, rate=rate, function=function, holder=holder)
        only_makes_it = place in (diagnosis.clues.only_make or ())
        diagnosis.add(cause, None if only_makes_it else Gauge.of_live_bytes(rate))
    if loaded() and loaded().cuda.is_initialized() and loaded().backends.cudnn.enabled:
        diagnosis.remarks.append(_CUDNN_REMARK)


def find_small_blocks(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines whose small allocations stay, in a heap that fragments."""
    small = replace(diagnosis.leak, rate=diagnosis.leak.rate_of(s.HEAP))
    found = yield from sites.find(diagnosis, small)
    if not any(site.place for site in found):
        rates, _ = yield from _native_bytes_by_line(diagnosis, in_malloc=True)
        found = [sites.Site(place, "", rate) for place, rate in _lines_that_match(rates, small)]
    for place, function, rate in (site for site in found if site.place):
        cause = SmallAllocation(place=place, rate=rate, function=function)
        diagnosis.add(cause, Gauge.of_live_bytes(rate))


def find_in_reserved_blocks(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the line that makes resident memory grow, where malloc's count moves only seldom."""
    budget = diagnosis.budget
    rates = yield from rates_by_line(budget, budget.fitting(diagnosis.gap, 4), _resident)
    for place, rate in _lines_that_match(rates, diagnosis.leak):
        diagnosis.add(
            ReservedBlocks(place=place, rate=rate), Gauge(_resident, rate, is_coarse=True)
        )


def _resident(*_: object) -> float:
    return quick_sample()[1]


def _native_bytes_by_line(
    diagnosis: Diagnosis, in_malloc: bool
) -> Generator[None, None, tuple[Rates, bool]]:
    """Returns each line's bytes, and whether Python's own are known not to be among them."""
    budget, gap = diagnosis.budget, diagnosis.gap
    read = _malloc_reader() if in_malloc else _mapping_reader()
    with python_heap.traced(frames=1) as is_traced:
        began_traced = is_traced()
        rates = yield from rates_by_line(budget, budget.fitting(gap, 2), read)
        is_native = is_traced() or not in_malloc
    if began_traced and not is_native:  # The counter jumped where the trace had to end.
        rates = yield from rates_by_line(budget, budget.fitting(gap, 2), read)
    return rates, is_native


def _malloc_reader() -> Reader:
    """Returns a counter of malloc's live bytes, without tensors, arrays and Python's objects."""
    storages = Storages("cpu")

    def read(place: Place | None, frame: FrameType, returned: object) -> float:
        for tensor in tensors_in(frame, returned):
            storages.note(tensor, place)
        in_tensors = sum(storage.bytes for storage in storages.alive())
        return heap.live_bytes() - in_tensors - tracemalloc.get_traced_memory()[0]

    return read


def _mapping_reader() -> Reader:
    """Returns a counter of the memory that is mapped past malloc and Python's allocator."""
    process, malloc = Process(os.getpid()), heap.find_heap()

    def read(place: Place | None, frame: FrameType, returned: object) -> float:
        status = process.status()
        reserved = (malloc.read().reserved if malloc else 0) + python_objects().read().reserved
        return status.address - reserved + sum(process.shared_segments(status).values())

    return read


def _lines_that_match(rates: Rates, leak: Leak) -> list[tuple[Place, float]]:
    """Returns one line that takes memory at the leak's rate, or else several that add up to it."""
    rising = lasting(rates, MIN_COUNTED_SHARE * leak.rate)
    debug.log(f"diagnosis: these lines take native memory: {rising}")
    nearest_first = sorted(rising.items(), key=lambda line: abs(line[1] - leak.rate))
    for lines in (nearest_first[:1], nearest_first):
        if matches(sum(rate for _, rate in lines), leak.rate):
            return lines
    return []
