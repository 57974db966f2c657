"""The order of the searches: the likeliest and cheapest first, until the growth is explained."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
from collections.abc import Iterator

from .. import text
from ..meter.collector import collector_on
from ..probes import heap
from ..trend.trace import HANDLES
from ..unpatched import time
from . import at_rest, cuda, garbage, holders, modules, native, survivors, tracing, worker
from .case import Case, OutOfBudget, Search

_GAP = 16
_WIDER_GAPS = (128, 512)
_LONG_LOOK = 240
# With fewer steps to spare than this, a search that takes none is used.
_FEWEST_STEPS = 3
_NATIVE_FIX = (
    "Free it in the extension, or update that; until then, call it in a process that you restart."
)


def diagnose(case: Case) -> Search:
    if case.steps_left < _FEWEST_STEPS:
        diagnose_at_rest(case, max(int(case.grown / case.rate), 1))
        return
    with _guarded(case), cuda.recorded(case):
        case.thaw()
        for search in _searches(case):
            yield from search
            if case.explained:
                break


def diagnose_at_rest(case: Case, steps: int) -> None:
    with _guarded(case):
        at_rest.find(case, steps)
        case.ruled_out.append("a container or graph that your code can reach")
        if not any(finding.file for finding in case.findings):
            case.notes.append(
                "No steps could be traced, as they would take too much memory."
                if case.steps_left < _FEWEST_STEPS
                else "No steps were left to trace. With memleak(step), or watch(stop=True) on a "
                "loop that runs longer, the line can be found."
            )


@contextlib.contextmanager
def _guarded(case: Case) -> Iterator[None]:
    """Whatever goes wrong in here becomes one line under the real failure."""
    case.deadline = time.monotonic() + case.seconds
    try:
        yield
    except OutOfBudget as limit:
        case.notes.append(f"The diagnosis stopped because {limit}.")
    except Exception as error:
        case.notes.append(f"The diagnosis itself failed: {error!r:.200}")
    if not case.findings and case.ruled_out:
        case.notes.insert(0, f"No cause was found. Ruled out: {'; '.join(case.ruled_out)}.")


def _searches(case: Case) -> Iterator[Search]:
    rates = case.rates
    in_children = max(
        rates.get("children", 0), rates.get(case.signal, 0) * ("children" in case.signal)
    )
    if in_children > case.rate / 2:
        yield worker.find(case, in_children)
        if in_children > 0.8 * case.rate:
            return
    if case.within_epoch:  # a look that spans the end of an epoch finds nothing
        gap = min(max(int((case.cycle or 0) / 8), 1), _GAP)
        yield from (holders.find(case, case.fitting(gap, 4), thorough=False) for _ in range(3))
        return
    if rates.get("ram_files", 0) > case.rate / 5:
        yield native.ram_files(case)
    if any(rates.get(name, 0) > 0 for name in HANDLES):
        yield _handles(case)
    if not collector_on():
        yield garbage.find(case)
        case.ruled_out.append("uncollected garbage")
    # Stairs show only in a gap that holds one.
    gap = math.ceil(case.cycle) if case.cycle and case.stairs else _GAP
    yield holders.find(case, case.fitting(gap, 4), thorough=False)
    case.ruled_out.append("a container, tensor or graph that grows")
    on_heap = case.device == "cpu" and not case.fragmented
    if on_heap:
        yield native.profiler(case)
    # A leak that comes every so many steps, or passes through a buffer, misleads a short look.
    wider = {gap: holders.find(case, gap, thorough=gap == _WIDER_GAPS[0]) for gap in _WIDER_GAPS}
    if on_heap and not case.buffered:
        yield _feel_pulse(case)
    for width in _WIDER_GAPS:
        if not case.even and case.affords(2 * width):
            yield wider.pop(width)
    if not case.even and gap < _LONG_LOOK and case.affords(4 * _LONG_LOOK):
        gap *= math.ceil(_LONG_LOOK / gap)
    if not case.fragmented:
        yield survivors.find(case, gap)
        case.ruled_out.append("tensors held only by C++")
    if on_heap:
        yield native.python_allocations(case, max(gap, 32))
        case.ruled_out.append("Python objects held by an extension")
        yield _native(case, gap)
        case.ruled_out.append("a single line or module that leaks natively")
    for width, search in wider.items():
        if case.steps_left >= 3 * width:
            yield search


def _feel_pulse(case: Case) -> Search:
    """See whether live bytes grow at their rate in each of three short stretches."""
    steps, readings = case.fitting(8, 12), []
    for _ in range(4):
        yield from case.advance(steps)
        if collector_on():
            gc.collect(1)
        readings.append(heap.live_bytes())
    gains = (after - before for before, after in itertools.pairwise(readings))
    case.even = all(0.5 < gain / steps / case.rate < 1.5 for gain in gains)


def _handles(case: Case) -> Search:
    """Kept batches hold descriptors too, and for them the holder says more than the line."""
    if case.rates.get("shared", 0) > case.rate / 2:
        yield from holders.find(case, case.fitting(_GAP, 6), thorough=False)
    if not case.findings:
        yield from native.handles(case)


def _native(case: Case, gap: int) -> Search:
    lines = yield from native.malloc_lines(case, gap)
    leakers = yield from modules.find(case)
    sites = yield from native.memray_sites(case, gap)
    detail = f", in {sites[0].function}()" if sites and sites[0].function else ""
    # Another thread's allocations are charged to whichever line is running here.
    if not lines or tracing.other_threads():
        lines = [(site.place, site.rate) for site in sites if site.place] or lines
    if leakers:
        name, weight, _, place = leakers[0]
        others = "its children and siblings don't"
        if len(leakers) > 1:
            others = f"so do {', '.join(f'`{leaker.name}`' for leaker in leakers[1:4])}"
        case.add(
            "module",
            lines.pop(0)[0] if lines else place,
            f"`{name}` leaks {text.size(weight)} a call; {others}. The memory is native{detail}",
            _NATIVE_FIX,
            holder=name,
            rate=sum(leaker.bytes_per_call * leaker.calls for leaker in leakers),
        )
    for place, rate in lines:
        holds = f"Native memory allocated here{detail} is never freed: {text.size(rate)} a step"
        case.add("native", place, holds, _NATIVE_FIX, rate=rate)
