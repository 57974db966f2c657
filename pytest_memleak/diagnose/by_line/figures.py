"""Finds the line that opens matplotlib's figures and never closes them.

A figure has thousands of objects and is slow to make, so the other searches would run out of time.
"""

import gc
import sys
from dataclasses import dataclass

from ...probes import heap
from .. import sandbox
from ..causes import HeldGrowth
from ..diagnosis import MIN_SHARE, Diagnosis, FurtherSteps
from .counters import lasting, rates_by_line

_PYPLOT, _HOLDER = "matplotlib.pyplot", "matplotlib._pylab_helpers.Gcf.figs"
_MIN_FIGURES = 3
_STEPS = 2  # unless they are opened only now and then


@dataclass(frozen=True, kw_only=True)
class OpenFigures(HeldGrowth):
    """Figures that pyplot keeps until they are closed."""

    kind = "figures"

    figures: int

    def description(self) -> str:
        amount = f": {self.per_step}" if self.rate else ""
        return f"This line opens figures that pyplot keeps, {self.figures:,} so far{amount}"

    def advice(self) -> str:
        return "Call plt.close(figure) once you have saved or logged each one."


def count() -> int:
    """Returns how many figures are open."""
    numbers = getattr(sys.modules.get(_PYPLOT), "get_fignums", list)
    return len(numbers())


def are_piling_up(diagnosis: Diagnosis) -> bool:
    return diagnosis.leak.device == "cpu" and count() >= _MIN_FIGURES


def find(diagnosis: Diagnosis) -> FurtherSteps:
    budget, leak, before = diagnosis.budget, diagnosis.leak, count()
    steps = budget.fitting(diagnosis.short_gap if leak.stairs else _STEPS, 4)
    lines = lasting((yield from rates_by_line(budget, steps, lambda *_: count())), 0.5 / steps)
    if not lines or count() <= before:
        return
    each = sandbox.result_in_a_copy(diagnosis, float, _bytes_of_a_figure)
    rate = each and each * sum(lines.values())
    if rate is None or rate >= MIN_SHARE * leak.rate:
        place = max(lines, key=lines.__getitem__)
        diagnosis.add(
            OpenFigures(
                place=place, rate=rate, explains_all=rate is None, holder=_HOLDER, figures=count()
            )
        )


def _bytes_of_a_figure() -> float:
    """Closes them all. It runs only in a copy."""
    gc.unfreeze()
    gc.collect()
    figures, before = count(), heap.live_bytes()
    sys.modules[_PYPLOT].close("all")
    gc.collect()
    return (before - heap.live_bytes()) / figures
