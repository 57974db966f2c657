"""Checks whether the heap still grows as it did in the run, and whether it does so evenly.

This names no cause. It spares the searches that would chase growth which has ended, and says how
many steps the others need.
"""

import gc
import itertools

from ..probes import heap
from ..probes.collector import collector_on
from ..support import debug
from .diagnosis import MIN_COUNTED_SHARE, RATE_TOLERANCE, Diagnosis, FurtherSteps, matches

_READINGS = 4
_STEPS_BETWEEN = 8


def check(diagnosis: Diagnosis) -> FurtherSteps:
    """Reads the live bytes that nothing exempts, over a few short stretches of steps."""
    leak, terms = diagnosis.leak, diagnosis.terms
    steps, readings = diagnosis.budget.fitting(_STEPS_BETWEEN, 3 * _READINGS), []
    for _ in range(_READINGS):
        yield from diagnosis.budget.advance(steps)
        if diagnosis.may_experiment and collector_on():
            gc.collect(1)
        readings.append(heap.live_bytes() - diagnosis.our_live_bytes())
    exempted = sum(cause.rate or 0 for cause in terms.exempted)
    gains = [(after - before) / steps - exempted for before, after in itertools.pairwise(readings)]
    debug.log(f"diagnosis: short stretches gained {gains} bytes a step")
    diagnosis.clues.is_even = all(matches(gain, leak.rate) for gain in gains)
    run_goes_on = terms.steps_in_reach or not diagnosis.may_experiment
    has_ended = not leak.stairs and max(gains) < MIN_COUNTED_SHARE * leak.rate
    if has_ended and run_goes_on and leak.in_our_heap:
        _note_a_pause(diagnosis)


def check_stairs(diagnosis: Diagnosis, gained: int, steps: int) -> None:
    """Notes a pause if steps that should have held two stairs have gained too few bytes."""
    leak = diagnosis.leak
    if not (leak.stairs and leak.in_our_heap and steps >= 2 * leak.cycle > 0):
        return
    has_ended = not diagnosis.causes and gained < (1 - RATE_TOLERANCE) * leak.rate * steps
    if has_ended and diagnosis.terms.steps_in_reach:
        _note_a_pause(diagnosis)


def _note_a_pause(diagnosis: Diagnosis) -> None:
    diagnosis.clues.paused = True
    diagnosis.stop("the growth has paused or ended")
