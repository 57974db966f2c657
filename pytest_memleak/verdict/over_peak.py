"""Words the failure of a peak that is over its budget."""

from collections.abc import Iterator

from ..recording import ModelSizes
from ..result import RankResult
from ..settings import MB
from ..support import text
from . import remedies
from .decide import Shapes

_USUAL_SHARE = 0.9  # A step that reaches this share of the peak is taken to be what makes it.


def message(result: RankResult, shapes: Shapes) -> str | None:
    """Returns None if both peaks are within their budgets."""
    settings = shapes.settings
    for side, peak, budget in (
        ("CUDA", result.peak_cuda_mb, settings.max_peak_cuda_mb),
        ("Host", result.peak_host_mb, settings.max_peak_host_mb),
    ):
        if peak is not None and budget is not None and peak > budget:
            headline = (
                f"{side} memory on rank {result.rank} peaks at {text.number(peak)} MB. "
                f"The budget is {text.number(budget)}."
            )
            return "\n  ".join([headline, *_details(shapes, side.lower(), peak * MB, budget * MB)])
    return None


def _details(shapes: Shapes, side: str, size: float, limit: float) -> Iterator[str]:
    recording, on_host = shapes.recording, side == "host"
    model, step = recording.totals.model, recording.step_peak
    model = model if model.is_on_the_host == on_host else ModelSizes()
    start = recording.setup.start_bytes * on_host
    peak = remedies.Peak(size, model, model.gradients, start=start, is_on_a_gpu=not on_host)
    if step and step.side == side and (curve := step.curve) and curve.points():
        top = max(curve.points(), key=sum)
        if not on_host and (usual := (curve.start_mb + sum(top)) * MB) < _USUAL_SHARE * size:
            yield (
                f"The step that was traced needs only {text.size(usual)}. So look at what is rare, "
                "such as building the model, an evaluation or the longest batch."
            )
            model = ModelSizes()
        peak = peak._replace(
            model=model,
            gradients=min(top[0] * MB, model.gradients),
            is_in_the_optimizer=curve.peaks_in_the_optimizer,
        )
    if model.parameters:
        yield f"Of the peak: {remedies.parts(peak)}."
    yield from remedies.advice(peak, limit, recording.setup.world_size)
