"""Find where memory and handles are taken when nothing is seen to hold them."""

import collections
import contextlib
import importlib.util
import math
import os
import tempfile
import tracemalloc
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any, NamedTuple

from .. import signals as s
from ..compat import torch_private
from ..probes import heap
from ..probes.objects import python_objects
from ..probes.process import Process
from ..probes.ram_files import RamFiles
from ..support.unpatched import temporary_folder
from ..tracing import ownership, tracer
from ..tracing.ownership import Place
from . import allocations, source
from .diagnosis import Diagnosis, Search
from .survivors import Storages, local_tensors


def by_line(
    case: Diagnosis, steps: int, read: Callable[[Place | None, FrameType, object], list[float]]
) -> Generator[None, None, dict[Place, list[float]]]:
    """How far each line moves some counters, per step."""
    totals: dict[Place, list[float]] = {}
    last: list[float] = []

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        now = read(place, frame, returned)
        if place and last:
            sums = totals.get(place) or [0.0] * len(now)
            totals[place] = [t + (a - b) / steps for t, a, b in zip(sums, now, last, strict=True)]
        last[:] = now

    with tracer.lines(observe):
        yield from case.advance(case.steps_left > steps + 1)  # tracing itself allocates at first
        totals.clear()
        yield from case.advance(steps)
    return totals


def ram_files(case: Diagnosis) -> Search:
    rate, process = case.leak.rate_of(s.RAM_FILES), Process(os.getpid())
    steps = case.fitting(max(math.ceil(case.leak.cycle) * case.leak.stairs, 16), 2)
    with contextlib.closing(RamFiles(lambda: {process.pid})) as files:
        moved = yield from by_line(case, steps, lambda *_: [files.read(process.descriptors(), ())])
    for place, size in _lasting({place: size for place, (size,) in moved.items()}, rate / 5):
        case.found("ram-file", place, size)


def profiler(case: Diagnosis) -> Search:
    """torch's profiler keeps every event for as long as it records."""
    for _ in range(case.fitting(32, 4)):
        if not torch_private.profiler_records():
            return
        yield from case.advance(1)
    case.found("profiler", source.line_that_starts_a_profiler(), None, whole=True)


def python_allocations(case: Diagnosis, gap: int) -> Search:
    """What Python's and numpy's allocators handed out and never got back."""
    with allocations.traced(32) as is_traced:
        yield from case.advance(case.fitting(4, 8) * is_traced())
        if not is_traced():
            return
        before = _traced_by_line()
        gap = case.fitting(gap, 3)
        yield from case.advance(gap)
        if not is_traced():
            return
        grown = _traced_by_line() - before
    case.ruled_out.append("python")
    for place, size in grown.most_common(3):
        if 0.3 * case.leak.rate <= size / gap <= 3 * case.leak.rate:
            case.found("python-allocation", place, size / gap)


def _traced_by_line() -> collections.Counter[Place]:
    sizes: collections.Counter[Place] = collections.Counter()
    for statistic in allocations.snapshot().statistics("traceback"):
        for frame in reversed(statistic.traceback):
            if frame.filename.startswith(os.path.dirname(os.path.dirname(__file__))):
                break  # our own
            if ownership.is_user_file(frame.filename):
                sizes[frame.filename, frame.lineno] += statistic.size
                break
    return sizes


class Lines(NamedTuple):
    rates: list[tuple[Place, float]]
    native: bool  # Python's own allocations are known not to be among them


def malloc_lines(case: Diagnosis, gap: int) -> Generator[None, None, Lines]:
    """Lines whose net allocation, less the tensors and arrays they make, matches the leak."""
    storages = Storages("cpu")
    process, found = Process(os.getpid()), heap.find_heap()
    in_malloc = sum(map(case.leak.rate_of, (s.HEAP, s.OBJECTS))) > case.leak.rate / 2

    def read(place: Place | None, frame: FrameType, returned: object) -> list[float]:
        if not in_malloc:  # mmap
            status = process.status()
            reserved = (found.read().reserved if found else 0) + python_objects().read().reserved
            return [status.address - reserved + sum(process.shared_segments(status).values())]
        for tensor in local_tensors(frame, returned):
            storages.note(tensor, place)
        held = sum(seen.bytes for seen in storages.alive())
        return [heap.live_bytes() - held - tracemalloc.get_traced_memory()[0]]

    with allocations.traced(1) as is_traced:
        began_traced = is_traced()
        moved = yield from by_line(case, case.fitting(gap, 2), read)
        native = is_traced() or not in_malloc
    if began_traced and not native:  # the counter jumped where the tracing had to end
        moved = yield from by_line(case, case.fitting(gap, 2), read)
    rising = _lasting({place: rate for place, (rate,) in moved.items()}, case.leak.rate / 5)
    rising.sort(key=lambda pair: abs(pair[1] - case.leak.rate))
    for candidates in (rising[:1], rising):  # one line, or several that add up
        if abs(sum(rate for _, rate in candidates) - case.leak.rate) <= case.leak.rate / 4:
            return Lines(candidates, native)
    return Lines([], native)


def _lasting(moved: dict[Place, float], least: float) -> list[tuple[Place, float]]:
    """The lines that allocate, but for those whose amount another line frees."""
    falling = [-rate for rate in moved.values() if rate <= -least]
    rising = []
    for place, rate in moved.items():
        if freed := next((fall for fall in falling if abs(fall - rate) < rate / 10), None):
            falling.remove(freed)
        elif rate >= least:
            rising.append((place, rate))
    return rising


class Site(NamedTuple):
    place: Place | None
    function: str  # the compiled one, if it has a name
    rate: float


def memray_sites(case: Diagnosis, gap: int) -> Generator[None, None, list[Site]]:
    """Where most of the leak is allocated, on any thread, if memray is installed."""
    if case.gentle or not importlib.util.find_spec("memray"):
        return []
    import memray

    gap = case.fitting(gap, 2)
    with tempfile.TemporaryDirectory(prefix="memleak-", dir=temporary_folder()) as folder:
        path = os.path.join(folder, "trace")
        tracker = memray.Tracker(path, native_traces=True)
        try:
            tracker.__enter__()
        except RuntimeError:  # pytest-memray is tracking already
            return []
        try:
            yield from case.advance(gap)
        finally:
            tracker.__exit__(None, None, None)
        with memray.FileReader(path) as reader:
            records: list[Any] = list(reader.get_leaked_allocation_records())
            sites = [
                _site(record.hybrid_stack_trace(), record.size / gap)
                for record in sorted(records, key=lambda record: -record.size)[:8]
                if record.n_allocations >= max(gap / (case.leak.cycle or 64), 2)
                and case.leak.rate / 5 <= record.size / gap <= 2 * case.leak.rate
            ]
    return sites if sum(site.rate for site in sites) >= case.leak.rate / 2 else []


def _site(stack: list[tuple[str, str, int]], rate: float) -> Site:
    users = ((f, n) for _, f, n in stack if f.endswith(".py") and ownership.is_user_file(f))
    function = stack[0][0].partition("(")[0][:120] if stack else ""
    return Site(next(users, None), "" if function.startswith("<") else function, rate)
