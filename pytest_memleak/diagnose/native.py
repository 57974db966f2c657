"""Find where memory and handles are taken when nothing is seen to hold them."""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import math
import os
import re
import tempfile
import tracemalloc
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any, NamedTuple

from .. import text, torch_private
from ..probes import heap
from ..probes.children import Children
from ..probes.objects import python_objects
from ..probes.process import Process
from ..probes.ram_files import RamFiles
from ..trend.trace import HANDLES
from . import source, tracing
from .case import LEAST_SHARE, Case, Place, Search
from .survivors import Storages, local_tensors

_PROFILER_STARTS = (r"^[^#]*prof\w*\.(start|__enter__)\(", r"^[^#]*\bprofile\(")
_HANDLE_BYTES = 20_000  # about the most that a thread or an open file keeps by itself
_HANDLE_FIXES = {
    "descriptors": "Close each one, or open it once outside the step.",
    "threads": "Join them or shut their pool down, or start them once outside the step.",
    "processes": "Join them, or start them once outside the step.",
}


def by_line(
    case: Case, steps: int, read: Callable[[Place | None, FrameType, object], list[float]]
) -> Generator[None, None, dict[Place, list[float]]]:
    """How far each line moves some counters, per step."""
    totals: dict[Place, list[float]] = {}
    last: list[float] = []

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        now = read(place, frame, returned)
        if place and last:
            sums = totals.get(place) or [0.0] * len(now)
            totals[place] = [s + (a - b) / steps for s, a, b in zip(sums, now, last, strict=True)]
        last[:] = now

    with tracing.lines(observe):
        yield from case.advance(case.steps_left > steps + 1)  # tracing itself allocates at first
        totals.clear()
        yield from case.advance(steps)
    return totals


def handles(case: Case) -> Search:
    growing = [name for name in HANDLES if case.rates.get(name, 0) > 0]
    process = Process(os.getpid())
    children = Children()
    counters: dict[str, Callable[[], int]] = {
        "descriptors": process.descriptors,
        "threads": lambda: process.status().threads,
        "processes": lambda: children.read(0).processes,
    }
    slowest = min(case.rates[name] for name in growing)
    steps = case.fitting(max(math.ceil(2 / slowest), math.ceil(case.cycle or 0), 16), 2)
    groups = len(torch_private.process_groups())
    moved = yield from by_line(case, steps, lambda *_: [counters[name]() for name in growing])
    blamed: dict[Place, list[str]] = collections.defaultdict(list)
    for index, name in enumerate(growing):
        # A line that opens what a later one closes moves the counter too, but not by this much.
        rate = case.rates[name]
        place = min(moved, key=lambda place: abs(moved[place][index] - rate), default=None)
        if place and moved[place][index] >= rate / 3:
            blamed[place].append(name)
    for place, names in blamed.items():
        counts = " and ".join(f"{text.number(case.rates[n] * 1000)} {n}" for n in names)
        kind, fix = "handles", _HANDLE_FIXES[names[0]]
        holds = f"This line leaves {counts} behind per 1,000 steps"
        if len(torch_private.process_groups()) > groups:
            kind, case.settled = "process-group", True
            holds = f"This line makes process groups and destroys none: {counts} per 1,000 steps"
            fix = "Make the group once and reuse it, or call dist.destroy_process_group(group)."
        case.settled |= case.rate < _HANDLE_BYTES * case.rates[names[0]]
        case.add(kind, place, holds, fix)


def ram_files(case: Case) -> Search:
    rate, process = case.rates["ram_files"], Process(os.getpid())
    steps = case.fitting(max(math.ceil(case.cycle or 0) * case.stairs, 16), 2)
    with contextlib.closing(RamFiles(lambda: {process.pid})) as files:
        moved = yield from by_line(case, steps, lambda *_: [files.read(process.descriptors(), ())])
    for place, size in _lasting({place: size for place, (size,) in moved.items()}, rate / 5):
        case.add(
            "ram-file",
            place,
            f"This line leaves {text.size(size)} a step in shared memory or /dev/shm, which is RAM",
            "Unlink each segment or file once it has been read, as closing it frees nothing.",
            rate=size,
        )


def profiler(case: Case) -> Search:
    """torch's profiler keeps every event for as long as it records."""
    for _ in range(case.fitting(32, 4)):
        if not torch_private.profiler_records():
            return
        yield from case.advance(1)
    places = (source.line_that_matches(re.compile(start)) for start in _PROFILER_STARTS)
    case.settled = True
    case.add(
        "profiler",
        next(filter(None, places), None),
        "torch's profiler records at every step, and keeps all its events in native memory",
        "Stop it after a few steps, or give it a `schedule`.",
    )


def python_allocations(case: Case, gap: int) -> Search:
    """What Python's and numpy's allocators handed out and never got back."""
    started = not tracemalloc.is_tracing()
    if started:
        tracemalloc.start(32)
    try:
        yield from case.advance(case.fitting(4, 8))
        before = _traced_by_line()
        gap = case.fitting(gap, 3)
        yield from case.advance(gap)
        grown = _traced_by_line() - before
    finally:
        if started:
            tracemalloc.stop()
    for place, size in grown.most_common(3):
        if max(LEAST_SHARE, 0.3) * case.rate <= size / gap <= 3 * case.rate:
            case.add(
                "python-allocation",
                place,
                f"Python objects allocated here stay alive, {text.size(size / gap)} a step, though "
                "nothing was found to keep them",
                "Look at what they are passed to: an extension may be missing a Py_DECREF.",
                rate=size / gap,
            )


def _traced_by_line() -> collections.Counter[Place]:
    sizes: collections.Counter[Place] = collections.Counter()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        for frame in reversed(statistic.traceback):
            if frame.filename.startswith(os.path.dirname(os.path.dirname(__file__))):
                break  # our own
            if tracing.is_user_file(frame.filename):
                sizes[frame.filename, frame.lineno] += statistic.size
                break
    return sizes


def malloc_lines(case: Case, gap: int) -> Generator[None, None, list[tuple[Place, float]]]:
    """Lines whose net allocation, less the tensors and arrays they make, matches the leak."""
    storages = Storages("cpu")
    process, found = Process(os.getpid()), heap.find_heap()
    in_malloc = case.rates.get("heap", 0) + case.rates.get("objects", 0) > case.rate / 2

    def read(place: Place | None, frame: FrameType, returned: object) -> list[float]:
        if not in_malloc:  # mmap
            status = process.status()
            reserved = (found.read().reserved if found else 0) + python_objects().read().reserved
            return [status.address - reserved + sum(process.shared_segments(status).values())]
        for tensor in local_tensors(frame, returned):
            storages.note(tensor, place)
        held = sum(seen.bytes for seen in storages.alive())
        return [heap.live_bytes() - held - tracemalloc.get_traced_memory()[0]]

    started = not tracemalloc.is_tracing()
    if started:
        tracemalloc.start(1)
    try:
        moved = yield from by_line(case, case.fitting(gap, 2), read)
    finally:
        if started:
            tracemalloc.stop()
    rising = _lasting({place: rate for place, (rate,) in moved.items()}, case.rate / 5)
    rising.sort(key=lambda pair: abs(pair[1] - case.rate))
    for candidates in (rising[:1], rising):  # one line, or several that add up
        if abs(sum(rate for _, rate in candidates) - case.rate) <= case.rate / 4:
            return candidates
    return []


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


def memray_sites(case: Case, gap: int) -> Generator[None, None, list[Site]]:
    """Where most of the leak is allocated, on any thread, if memray is installed."""
    if not importlib.util.find_spec("memray"):
        return []
    import memray

    gap = case.fitting(gap, 2)
    with tempfile.TemporaryDirectory(prefix="memleak-") as folder:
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
                if record.n_allocations >= max(gap / (case.cycle or 64), 2)
                and case.rate / 5 <= record.size / gap <= 2 * case.rate
            ]
    return sites if sum(site.rate for site in sites) >= case.rate / 2 else []


def _site(stack: list[tuple[str, str, int]], rate: float) -> Site:
    users = ((f, n) for _, f, n in stack if f.endswith(".py") and tracing.is_user_file(f))
    function = stack[0][0].partition("(")[0][:120] if stack else ""
    return Site(next(users, None), "" if function.startswith("<") else function, rate)
