"""Finds the line, the submodule and the C function that leak native memory."""

import importlib.util
import os
import tempfile
import tracemalloc
from collections.abc import Generator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from ...compat.torch_private import loaded, profiler_records
from ...probes import heap
from ...probes.objects import python_objects
from ...probes.process import Process
from ...support import debug, text
from ...support.unpatched import temporary_folder
from ...tracing import ownership, threads
from ...tracing.ownership import Place
from .. import syntax_search
from ..causes import Cause
from ..diagnosis import MIN_COUNTED_SHARE, Diagnosis, FurtherSteps, Leak, matches
from ..survivors.storages import Storages, tensors_in
from . import python_heap, submodules
from .counters import Rates, Reader, lasting, rates_by_line

_PROFILED_STEPS = 32  # A profiler that records for so many steps is taken to record for ever.
_MAX_OTHER_MODULES = 3  # that a finding names
_MAX_SITES = 8  # of memray's, whose stacks are slow to read
_MAX_FUNCTION_LENGTH = 120  # The name of a C++ template can fill a page.
# A leaking site allocates at least once a cycle, or if there is none, once in so many steps.
_MAX_STEPS_BETWEEN = 64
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
    """A line whose native memory is never freed."""

    kind = "native"

    function: str = ""  # the compiled one that allocates, if it is known

    def description(self) -> str:
        module = f" by `{self.holder}`" if self.holder else ""
        where = f"here{module}{_in(self.function)}"
        return f"Native memory allocated {where} is never freed: {self.per_step}"

    def advice(self) -> str:
        return _ADVICE


@dataclass(frozen=True, kw_only=True)
class Allocation(Cause):
    """A line whose memory is never freed, and may be either native or Python's."""

    kind = "allocation"

    def description(self) -> str:
        return (
            f"Memory allocated here is never freed: {self.per_step}. With other threads running, "
            "it could not be told whether that is native memory or Python objects"
        )

    def advice(self) -> str:
        return "Look at the extension that this line calls, and at what it makes or is passed."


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
            f"is native{_in(self.function)}"
        )

    def advice(self) -> str:
        return _ADVICE


def _in(function: str) -> str:
    return f", in {function}()" if function else ""


class _Site(NamedTuple):
    """A stack from which memray has seen memory allocated and not freed."""

    place: Place | None
    function: str  # the compiled one, if it has a name
    rate: float


def find_profiler(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds torch's profiler as the cause, unless a schedule turns it off within a few steps."""
    for _ in range(diagnosis.budget.fitting(_PROFILED_STEPS, 4)):
        if not profiler_records():
            return
        yield from diagnosis.budget.advance(1)
    diagnosis.add(Profiler(place=syntax_search.line_that_starts_a_profiler(), explains_all=True))


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines at which malloc grows, with the submodule and the C function if they show."""
    rates, is_native = yield from _native_bytes_by_line(diagnosis)
    lines = _lines_that_match(rates, diagnosis.leak)
    leakers = yield from submodules.find(diagnosis)
    sites = yield from _memray_sites(diagnosis)
    function = sites[0].function if sites else ""
    # Another thread's allocations are charged to whichever line is running here.
    if not lines or threads.other_threads_run_user_code():
        lines = [(site.place, site.rate) for site in sites if site.place] or lines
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
        diagnosis.add(module)
    for place, rate in lines:
        if is_native or function:
            holder = yield from submodules.running(diagnosis, place)
            diagnosis.add(
                NativeAllocation(place=place, rate=rate, function=function, holder=holder)
            )
        else:
            diagnosis.add(Allocation(place=place, rate=rate))
    if loaded() and loaded().cuda.is_initialized() and loaded().backends.cudnn.enabled:
        diagnosis.remarks.append(_CUDNN_REMARK)


def _native_bytes_by_line(diagnosis: Diagnosis) -> Generator[None, None, tuple[Rates, bool]]:
    """Returns each line's bytes, and whether Python's own are known not to be among them."""
    budget, gap, in_malloc = diagnosis.budget, diagnosis.gap, diagnosis.leak.in_malloc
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


def _memray_sites(diagnosis: Diagnosis) -> Generator[None, None, list[_Site]]:
    """Returns where most of the leak is allocated, on any thread, if memray is installed."""
    if not diagnosis.may_experiment or not importlib.util.find_spec("memray"):
        return []
    import memray

    leak, steps = diagnosis.leak, diagnosis.budget.fitting(diagnosis.gap, 2)
    min_allocations = max(steps / (leak.cycle or _MAX_STEPS_BETWEEN), 2)
    with tempfile.TemporaryDirectory(prefix="memleak-", dir=temporary_folder()) as folder:
        path = os.path.join(folder, "trace")
        tracker = memray.Tracker(path, native_traces=True)
        try:
            tracker.__enter__()
        except RuntimeError as error:  # pytest-memray is tracking already.
            debug.log_suppressed(error)
            return []
        try:
            yield from diagnosis.budget.advance(steps)
        finally:
            tracker.__exit__(None, None, None)
        with memray.FileReader(path) as reader:
            records: list[Any] = list(reader.get_leaked_allocation_records())
            sites = [
                _site(record.hybrid_stack_trace(), record.size / steps)
                for record in sorted(records, key=lambda record: -record.size)[:_MAX_SITES]
                if record.n_allocations >= min_allocations
                and leak.may_include(record.size / steps, MIN_COUNTED_SHARE)
            ]
    return sites if leak.is_mostly(sum(site.rate for site in sites)) else []


def _site(stack: list[tuple[str, str, int]], rate: float) -> _Site:
    """Describes a stack of functions, files and lines, whose innermost frame comes first."""
    places = ((file, line) for _, file, line in stack if file.endswith(".py"))
    place = next((place for place in places if ownership.is_user_file(place[0])), None)
    function = stack[0][0].partition("(")[0][:_MAX_FUNCTION_LENGTH] if stack else ""
    return _Site(place, "" if function.startswith("<") else function, rate)
