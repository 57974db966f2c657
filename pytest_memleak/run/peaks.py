"""After the measured steps: find the step's own peak, if a comparison or a failure needs it."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path

from .. import signals as s
from ..diagnose import peak
from ..diagnose.rehearsal import in_a_copy
from ..probes import heap
from ..probes.summit import CudaSummit, HostSummit
from ..recording import Ending
from ..report import baseline
from ..result import RankResult, StepPeak
from ..settings import MB
from ..verdict.decide import Decision


def step_peak(
    decision: Decision,
    over: bool,
    earlier: RankResult | None,
    step: Callable[[], object] | None,
    roots: dict[str, object],
    root: Path,
    start_live: int,
) -> Generator[None, None, StepPeak | None]:
    """A run that is `over` its peak budget has failed. `step` is given if a copy may call it."""
    shapes = decision.shapes
    recording, settings, plan = shapes.recording, shapes.settings, shapes.plan
    gpu = next((gpu for gpu in recording.totals.gpus if gpu.peak), None)
    on_host = not gpu or (over and settings.max_peak_cuda_mb is None)
    summit: peak.Summit
    found: StepPeak | None
    if recording.ending is Ending.CAP:
        return None
    if on_host and recording.setup.fresh and HostSummit.works():
        summit = HostSummit()
    elif not on_host and gpu and gpu.family == "cuda" and s.ALLOCATED.on(gpu.number) in shapes:
        summit = CudaSummit(gpu.number)
    else:
        return None
    live = heap.live_bytes() - max(shapes.gross[s.LIVE].drift.rate, 0) * recording.steps
    before = earlier and earlier.step_peak
    suspect = baseline.highest_alike(before) if before and on_host else math.inf
    search = peak.measure(summit, roots, suspect)
    if over or (plan.adaptive and shapes.measured + peak.MOST_STEPS <= plan.most):
        found = yield from search
    elif step and isinstance(summit, HostSummit):  # the user has fixed the number of steps
        seconds = 5 + 4 * peak.MOST_STEPS * (recording.totals.pace or 0)
        found = in_a_copy(StepPeak, lambda: _driven(search, step), seconds, summit.open)
    else:
        return None
    found = found and peak.with_sources(found, root)
    if not (found and on_host):
        return found
    return replace(found, live_mb=round(live / MB, 2), kept_mb=round((live - start_live) / MB, 2))


def _driven(search: Generator[None, None, StepPeak], step: Callable[[], object]) -> StepPeak:
    while True:
        try:
            next(search)
        except StopIteration as end:
            found: StepPeak = end.value
            return found
        step()
