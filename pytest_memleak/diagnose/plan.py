"""The order of the searches: the likeliest and cheapest first, until the growth is explained."""

import contextlib
import gc
import itertools
import math
from collections.abc import Iterator
from typing import Any

from .. import signals as s
from ..compat.torch_private import loaded
from ..probes import heap
from ..probes.collector import collector_on, thaw
from ..probes.workers import Request, SharedPage
from ..support.codec import encode
from ..support.errors import from_a_signal_handler
from ..support.unpatched import json, time
from ..tracing import threads
from . import (
    cuda,
    garbage,
    handles,
    holders,
    looking,
    native,
    post_mortem,
    retained,
    survivors,
    worker,
)
from .diagnosis import Diagnosis, Growth, Leak, OutOfBudget, Search

_GAP = 16
_WIDER_GAPS = (128, 512)
_LONG_LOOK = 240
_AT_THE_TOP = 0.7  # of two stairs: with less gained, they may have ended
# With fewer steps to spare than this, a search that takes none is used.
_FEWEST_STEPS = 3
_WORKER_BYTES = 500_000_000  # that a worker may leak meanwhile


def diagnose(case: Diagnosis) -> Search:
    if case.steps_left < _FEWEST_STEPS:
        diagnose_at_rest(case, max(int(case.leak.grown / case.leak.rate), 1))
        return
    with _guarded(case), cuda.recorded(case):
        case.thaw()
        for search in _searches(case):
            yield from search
            if case.explained:
                break


def diagnose_at_rest(case: Diagnosis, steps: int, old_ids: object = None) -> None:
    with _guarded(case):
        if not case.gentle:  # it tells new objects from old by a freeze
            with looking.undisturbed():
                post_mortem.find(case, steps, old_ids)
            case.ruled_out.append("at-rest")
        if not any(growth.place for growth in case.growths):
            case.remark("no-room" if case.steps_left < _FEWEST_STEPS else "no-steps")


def in_worker(dataset: Any, request: Request, page: SharedPage) -> Iterator[None]:
    """A DataLoader worker's side, where one fetch is a step."""
    rate, seconds, fetches = request
    leak, steps = Leak(s.LIVE, rate, {s.HEAP: rate}), min(_WORKER_BYTES / rate, fetches)
    case = Diagnosis(leak, seconds, {"dataset": dataset}, steps, gentle=page.gentle)
    case.thaw = case.thaw if page.gentle else thaw
    yield from diagnose(case)
    for growth in case.growths:
        growth.facts["worker"] = loaded().utils.data.get_worker_info().id
    page.post(json.dumps(encode(case.growths[:3])).encode())


@contextlib.contextmanager
def _guarded(case: Diagnosis) -> Iterator[None]:
    """Whatever goes wrong in here becomes one line under the real failure."""
    case.deadline = time.monotonic() + case.seconds
    try:
        yield
    except OutOfBudget as limit:
        case.remark("stopped", limit=str(limit))
    except Exception as error:
        if from_a_signal_handler(error):
            raise
        case.remark("failed", error=f"{error!r:.200}")
    finally:
        looking.forget_types()


def _searches(case: Diagnosis) -> Iterator[Search]:
    leak = case.leak
    in_children = max(leak.rate_of(s.CHILDREN), leak.rate * (leak.signal == s.CHILDREN_RESIDENT))
    if in_children > leak.rate / 2:
        yield worker.find(case, in_children)
        if not case.growths:
            case.remark("other-child")
        if in_children > 0.8 * leak.rate:
            return
    if leak.within_epoch:  # a look that spans the end of an epoch finds nothing
        gap = min(max(int(leak.cycle / 8), 1), _GAP)
        yield from (holders.find(case, case.fitting(gap, 4), thorough=False) for _ in range(3))
        return
    if (outside := leak.rate_of(s.OUTSIDE.on(leak.signal.device))) > leak.rate / 2:
        yield cuda.outside(case, outside)
    if leak.rate_of(s.RAM_FILES) > leak.rate / 5:
        yield native.ram_files(case)
    if any(leak.rate_of(spec) > 0 for spec in s.HANDLES):
        yield _handles(case)
    if not collector_on() and not case.gentle:
        yield garbage.find(case)
        case.ruled_out.append("garbage")
    # Stairs show only in a gap that holds one.
    gap = math.ceil(leak.cycle) if leak.cycle and leak.stairs else _GAP
    live, began = heap.live_bytes(), case.steps_taken
    yield holders.find(case, case.fitting(gap, 4), thorough=False)
    steps = case.steps_taken - began
    if leak.stairs and leak.in_our_heap and case.terms.reachable and steps >= 2 * leak.cycle > 0:
        case.paused = (
            not case.growths and heap.live_bytes() - live < _AT_THE_TOP * leak.rate * steps
        )
        if case.paused:
            return
    if case.buffered and gap < leak.cycle and case.affords(2 * math.ceil(leak.cycle)):
        yield holders.find(case, math.ceil(leak.cycle), thorough=False)  # where it is emptied into
    case.ruled_out.append("holders")
    on_heap = leak.device == "cpu" and not leak.fragmented
    if on_heap:
        yield native.profiler(case)
    # A leak that comes every so many steps, or passes through a buffer, misleads a short look.
    gains: list[float] = []
    if on_heap and not case.buffered:
        yield _gains_in_short_stretches(case, gains)
    if (
        (case.gentle or case.terms.reachable)
        and gains
        and not leak.stairs
        and max(gains) < leak.rate / 5
    ):
        case.paused = leak.in_our_heap
        if case.paused:
            return
    even = bool(gains) and all(0.5 < gain / leak.rate < 1.5 for gain in gains)
    wider = {gap: holders.find(case, gap, thorough=gap == _WIDER_GAPS[0]) for gap in _WIDER_GAPS}
    yield from (wider.pop(width) for width in _WIDER_GAPS if not even and case.affords(2 * width))
    if not even and gap < _LONG_LOOK and case.affords(4 * _LONG_LOOK):
        gap *= math.ceil(_LONG_LOOK / gap)
    if not leak.fragmented:
        yield _out_of_reach(case, gap)
        case.ruled_out.append("survivors")
    if on_heap and not any(growth.cause == "retained-opaque" for growth in case.growths):
        yield native.python_allocations(case, max(gap, 32))
        yield _native(case, gap)
        case.ruled_out.append("native")
    yield from (search for width, search in wider.items() if case.steps_left >= 3 * width)


def _out_of_reach(case: Diagnosis, gap: int) -> Search:
    """A tensor that outlives its step is better explained by an object that does."""
    weak: list[Growth] = []
    try:
        yield from survivors.find(case, gap, weak)
        if weak and not case.explained:  # it may be inside an old item of a long container
            yield from holders.find(case, case.fitting(gap, 4), thorough=True, libraries=False)
        if not case.explained:
            yield from retained.find(case, gap)
    finally:
        for growth in weak if not case.explained else ():
            case.found(growth.cause, growth.place, growth.rate, **growth.facts)


def _gains_in_short_stretches(case: Diagnosis, gains: list[float]) -> Search:
    """Of live bytes that nothing excuses, per step."""
    steps, readings = case.fitting(8, 12), []
    for _ in range(4):
        yield from case.advance(steps)
        if collector_on() and not case.gentle:
            gc.collect(1)
        readings.append(heap.live_bytes())
    exempted = sum(growth.rate or 0 for growth in case.exempted)
    gains += ((after - before) / steps - exempted for before, after in itertools.pairwise(readings))


def _handles(case: Diagnosis) -> Search:
    """Kept batches hold descriptors too, and for them the holder says more than the line."""
    if case.leak.rate_of(s.SHARED) > case.leak.rate / 2:
        yield from holders.find(case, case.fitting(_GAP, 6), thorough=False)
    if not case.growths:
        yield from handles.find(case)


def _native(case: Diagnosis, gap: int) -> Search:
    (lines, is_native), leakers = (yield from native.malloc_lines(case, gap)), []
    if loaded() and not case.gentle:  # a loop that is only watched is never forked
        from . import modules

        leakers = yield from modules.find(case)
    sites = yield from native.memray_sites(case, gap)
    function = sites[0].function if sites else ""
    # Another thread's allocations are charged to whichever line is running here.
    if not lines or threads.other_threads():
        lines = [(site.place, site.rate) for site in sites if site.place] or lines
    for name, weight, _, place in leakers[:1]:
        rate = sum(leaker.bytes_per_call * leaker.calls for leaker in leakers)
        others, place = (
            [leaker.name for leaker in leakers[1:4]],
            lines.pop(0)[0] if lines else place,
        )
        case.found("module", place, rate, name, per_call=weight, others=others, function=function)
    if loaded() and loaded().cuda.is_initialized() and loaded().backends.cudnn.enabled:
        case.remark("cudnn")
    for line, rate in lines:
        case.found(
            "native" if is_native or function else "allocation", line, rate, function=function
        )
