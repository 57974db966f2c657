"""After the measured steps: find the step's own peak, if a comparison or a failure needs it."""

import contextlib
import math
from collections.abc import Generator, Mapping
from dataclasses import replace
from pathlib import Path

from .. import signals as s
from ..diagnose import peak
from ..diagnose.sandbox import in_a_copy
from ..probes import heap
from ..probes.peak_readers import CudaPeakReader, HostPeakReader
from ..recording import Ending
from ..result import RankResult, StepPeak
from ..settings import MB
from ..verdict import baseline
from ..verdict.decide import Decision

_OF_THE_RUN = 1 / 8  # a longer period would take too many further steps


def step_peak(
    decision: Decision,
    over: bool,
    earlier: RankResult | None,
    alone: bool,
    roots: Mapping[str, object],
    root: Path,
    start_live: int,
    afterwards: contextlib.ExitStack,
) -> Generator[None, None, StepPeak | None]:
    """A run that is `over` its peak budget has failed. One that is `alone` may be forked."""
    shapes = decision.shapes
    recording, settings, schedule = shapes.recording, shapes.settings, shapes.schedule
    gpu = next((gpu for gpu in recording.totals.gpus if gpu.peak), None)
    on_host = not gpu or (over and settings.max_peak_cuda_mb is None)
    reader: peak.PeakReader
    found: StepPeak | None
    if recording.ending is Ending.CAP:
        return None
    if on_host and recording.setup.fresh and HostPeakReader.works():
        reader = HostPeakReader()
    elif not on_host and gpu and gpu.family == "cuda" and s.ALLOCATED.on(gpu.number) in shapes:
        reader = CudaPeakReader(gpu.number)
    else:
        return None
    live = heap.live_bytes() - max(shapes.gross[s.LIVE].drift.rate, 0) * recording.steps
    before = earlier and earlier.step_peak
    suspect = baseline.highest_alike(before) if before and on_host else math.inf
    periods = (schedule.period, *(e.period for e in recording.events if not e.seconds))
    period = max((p for p in periods if p and p <= _OF_THE_RUN * recording.steps), default=1)
    found, search = None, peak.measure(reader, roots, suspect, period)
    most = peak.most_steps(period, may_rise=suspect < math.inf)
    if (
        alone and not over and isinstance(reader, HostPeakReader)
    ):  # so that a pass takes no more steps
        seconds = 5 + 4 * most * (recording.totals.pace or 0)
        found = yield from in_a_copy(StepPeak, search, seconds, reader.open, afterwards)
    if not found and (over or (schedule.adaptive and shapes.measured + most <= schedule.max_steps)):
        found = yield from search
    found = found and peak.with_sources(found, root)
    if not (found and on_host):
        return found
    idle = float(shapes[s.FREE_HEAP].y.max()) if s.FREE_HEAP in shapes else 0
    live_mb, kept_mb, idle_mb = (round(count / MB, 2) for count in (live, live - start_live, idle))
    return replace(found, live_mb=live_mb, kept_mb=kept_mb, idle_mb=idle_mb)
