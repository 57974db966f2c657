"""Fails a job whose memory has a bound, but one above what its machine has."""

from dataclasses import replace

from .. import signals as s
from ..recording import Loop
from ..result import Finding, RankResult
from ..settings import MB
from ..signals import SignalSpec
from ..support import text
from ..support.keywords import named
from . import forecast
from .decide import Shapes

_CLEAR_GROWTH_BYTES = 8_000_000  # Resident memory gains less than this for other reasons.
_NEW_ADDRESS_SHARE = 0.25  # With less new address space than this, old pages are being written to.


def exceeded(result: RankResult, shapes: Shapes) -> RankResult | None:
    """Returns `over_peak` if the job's processes together have had more than `host_limit_mb`."""
    limit, recording = shapes.settings.host_limit_mb, shapes.recording
    own = (result.peak_host_mb or 0) * MB
    peak = max(recording.totals.job_peak or own * recording.setup.local_ranks, own)
    if limit is None or peak <= limit * MB:
        return None
    lines = [
        f"The job's processes on this machine peak at {text.size(peak)} together. "
        f"`host_limit_mb` is {text.number(limit)}."
    ]
    if result.breakdown_mb and result.peak_cuda_mb is None:
        parts = (f"{name} {text.size(mb * MB)}" for name, mb in result.breakdown_mb.items() if mb)
        lines.append(f"Of that, rank {result.rank} has: {', '.join(parts)}.")
    return replace(result, verdict="over_peak", confirmed=True, message="\n  ".join(lines))


def bound_will_not_fit(result: RankResult, shapes: Shapes, spec: SignalSpec) -> RankResult | None:
    """Returns `over_peak` for a watched job whose growth has a bound, but one above its limit."""
    explanation, room = shapes.recording.explanation, shapes.room(spec)
    size = explanation.bounded_at if explanation.is_current else None
    if shapes.recording.setup.loop is not Loop.THEIRS or size is None:
        return None
    if size - (shapes[spec].y[-1] - shapes[spec].y[1]) <= room.free:
        return None
    holders = " and ".join(f"`{one.holder}`" for one in explanation.findings if one.holder)
    lines = [
        f"{'Host' if spec.device is None else 'CUDA'} memory on rank {result.rank} will not fit. "
        f"The growth of {holders} has a bound, but at about {text.size(size)}.",
        f"It grows {text.rate(shapes.rate(spec))}, and {text.size(max(room.free, 0))} is free.",
        *forecast.sentences(result, shapes, spec),
    ]
    return replace(result, verdict="over_peak", message="\n  ".join(lines))


def buffer_will_not_fit(
    result: RankResult, shapes: Shapes
) -> tuple[RankResult, tuple[Finding, ...]] | None:
    """Returns `over_peak` if memory that is allocated will outgrow the machine as it is used."""
    recording, resident = shapes.recording, shapes[s.RESIDENT]
    buffers = [one for one in recording.phases.buffers if one.resident < one.size]
    is_filling = resident.steady and shapes[s.ADDRESS].growth < _NEW_ADDRESS_SHARE * resident.growth
    if not (is_filling and (buffers or resident.growth >= _CLEAR_GROWTH_BYTES)):
        return None
    to_come = shapes[s.LIVE].y[-1] - resident.y[-1]
    if buffers:
        to_come = min(sum(one.size - one.resident for one in buffers), to_come)
    to_come *= (
        1 + recording.totals.unseen_ranks + recording.totals.others_rate / resident.drift.rate
    )
    room = shapes.room(s.RESIDENT)
    failed = forecast.added(result, shapes, s.RESIDENT)
    ends_in_time = shapes.settings.total_steps and not forecast.cuts_the_job_short(failed, shapes)
    if to_come <= room.free or ends_in_time:
        return None
    what = " and ".join(f"`{one.finding.holder}`" for one in buffers[:2]) or "memory that it has"
    lines = [
        f"Host memory on rank {result.rank} will not fit. This is no leak: the job is writing to "
        f"{what} for the first time, and only then does the system provide the pages.",
        f"Resident memory grows {text.rate(resident.drift.rate)}. {text.size(to_come)} is still to "
        f"come, and {text.size(max(room.free, 0))} is free.",
        *forecast.sentences(failed, shapes, s.RESIDENT),
        f"If the job ends before that, or runs on a larger machine, set {named('total_steps')} or "
        f"{named('host_limit_mb')}.",
    ]
    failed = replace(failed, verdict="over_peak", confirmed=True, message="\n  ".join(lines))
    return failed, tuple(one.finding for one in buffers)
