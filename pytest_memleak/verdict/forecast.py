"""Says when growing memory will reach its limit, and whether the job will have ended by then.

The system kills a job for its resident memory, which may grow far faster than its live bytes, or
far slower. So the host's forecast is made from that, for all of the job's processes on the machine.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from .. import signals as s
from ..recording import UNLIMITED
from ..result import Forecast, RankResult
from ..settings import MB
from ..signals import SignalSpec
from ..support import text
from .decide import Decision, Shapes
from .rules import Judgement
from .shape import STRAIGHT

# Resident memory moves by less than this while malloc finds its size.
_CLEAR_GROWTH_BYTES = 4_000_000
# In any process, the allocators' own caches gain up to this many bytes a step for a while.
LEVEL_RATE = 150
# If this share of the growth has become resident, the rest is taken to follow.
_ALL_WRITTEN = 2 / 3
_FAR_FASTER = 2  # Resident memory is mentioned if it grows this many times as fast as live bytes.


def grows(shapes: Shapes, spec: SignalSpec) -> bool:
    """Whether a signal is shown to grow, however slowly."""
    shape = shapes.gross[spec] if _is_allowed(shapes, spec) else shapes[spec]
    return shape.steady and shape.drift.low > LEVEL_RATE


def gains_resident_memory(decision: Decision) -> bool:
    """Whether a rank takes ever more of the machine, be that a leak or not."""
    _, signal, shapes = decision
    if decision.judgement is Judgement.TOO_FEW:
        return False
    leaks = decision.leaks and signal.is_host_memory
    return leaks or _has_a_resident_trend(shapes) or grows(shapes, s.LIVE)


def resident_rate(shapes: Shapes) -> float:
    """Returns the resident bytes that a rank and its children gain in a step."""
    rate = (lambda spec: shapes.gross_rates.get(spec, 0)) if _is_allowed(shapes) else shapes.rate
    others = (s.CHILDREN, s.SHARED, s.RAM_FILES)
    own_live = rate(s.LIVE) - sum(map(rate, others))
    own = rate(s.RESIDENT)
    if own * shapes[s.RESIDENT].span < _CLEAR_GROWTH_BYTES or not _has_a_resident_trend(shapes):
        own = own_live
    elif own < own_live:  # A leak fills malloc's free heap first, and then takes new pages.
        own = min(own - min(rate(s.FREE_HEAP), 0), own_live)
        own = own_live if own >= _ALL_WRITTEN * own_live else own
    children = rate(s.CHILDREN)
    if s.CHILDREN_RESIDENT in shapes and shapes[s.CHILDREN_RESIDENT].steady:
        children = max(children, rate(s.CHILDREN_RESIDENT))
    return max(own + children + rate(s.SHARED) + rate(s.RAM_FILES), 0)


def added(
    result: RankResult, shapes: Shapes, spec: SignalSpec, rate: float | None = None
) -> RankResult:
    """Returns the result with the forecast for a signal. `rate` replaces the fitted one."""
    room, totals = shapes.room(spec), shapes.recording.totals
    bend = shapes.gross[s.LIVE.on(spec.device)].bend if rate is None else STRAIGHT
    if rate is None:
        rate = resident_rate(shapes) if spec.is_host_memory else shapes.gross_rates[spec]
        rate += bend.size * (shapes.x[-1] - bend.step) if spec not in s.HANDLES else 0
    if spec.is_host_memory:
        rate += totals.others_rate + totals.unseen_ranks * rate
    limit_mb = None if spec in s.HANDLES else round(room.limit / MB, 3)
    if room.limit >= UNLIMITED or rate <= 0:
        return replace(result, limit_mb=limit_mb)
    # The room is filled by `rate * steps + bend.size * steps**2 / 2`.
    free = max(room.free, 0)
    steps = int(2 * free / (rate + math.sqrt(rate**2 + 2 * bend.size * free)))
    seconds = round(steps * totals.pace, 1) if totals.pace else None
    return replace(
        result,
        limit_mb=limit_mb,
        steps_to_limit=shapes.recording.steps + steps,
        forecast=None if limit_mb is None else Forecast(spec.side, limit_mb, steps, seconds),
    )


def total_steps(shapes: Shapes) -> int | None:
    """Returns the job's length, if the user gave it, or if its loops show more steps to come."""
    shown = shapes.recording.phases.total_steps
    is_ahead = shown is not None and shown > shapes.recording.steps + 1
    return shapes.settings.total_steps or (shown if is_ahead else None)


def cuts_the_job_short(result: RankResult, shapes: Shapes) -> bool:
    """Whether the limit comes before the length that the user has given."""
    total = shapes.settings.total_steps
    return bool(total and result.steps_to_limit is not None and result.steps_to_limit < total)


def sentences(result: RankResult, shapes: Shapes, spec: SignalSpec) -> Iterator[str]:
    """Words the forecast that `added` has put into the result."""
    if (last_step := result.steps_to_limit) is None:
        return
    totals, limit = shapes.recording.totals, shapes.room(spec).limit
    bound = f"limit of {limit:,}" if spec in s.HANDLES else f"{text.size(limit)} limit"
    yield f"At this rate the {bound} is reached after about {text.about(last_step)} steps."
    if spec.is_host_memory:
        yield from _what_it_counts(shapes, spec)
    if totals.step_seconds:
        seconds = (last_step - shapes.recording.steps) * totals.step_seconds
        yield f"At this pace that is in about {text.duration(seconds)}."
    if total := total_steps(shapes):
        outcome = "will not finish" if last_step < total else "finishes before that"
        yield f"The job has {total:,} steps, so it {outcome}."


def _what_it_counts(shapes: Shapes, spec: SignalSpec) -> Iterator[str]:
    totals, live, resident = shapes.recording.totals, shapes.rate(s.LIVE), resident_rate(shapes)
    if spec == s.LIVE and resident > _FAR_FASTER * live > 0:
        yield (
            f"That is by resident memory, which grows {text.rate(resident)}, "
            f"{resident / live:.0f} times as fast."
        )
        if shapes.fragmented:
            yield (
                "This is fragmentation: the kept blocks pin free heap between them. Its pace is "
                "uneven, so the limit may come several times sooner or later."
            )
    if totals.others_rate:
        yield (
            f"That counts the {text.rate(totals.others_rate)} of the job's other processes on this "
            "machine."
        )
    if totals.unseen_ranks:
        others = text.plural(totals.unseen_ranks, "other rank")
        yield f"That assumes the same rate for the {others} on this machine."


def _has_a_resident_trend(shapes: Shapes) -> bool:
    resident = shapes[s.RESIDENT]
    is_clear = resident.steady and resident.growth >= _CLEAR_GROWTH_BYTES
    return is_clear and not shapes.heap_has_only_jumped


def _is_allowed(shapes: Shapes, spec: SignalSpec = s.LIVE) -> bool:
    """Whether growth was subtracted that has no bound, and so still fills the machine."""
    return any(e.size is None and e.device == spec.device for e in shapes.recording.exemptions)
