"""Recognises a rise of memory that is no leak, from what the inventories of a watched job show.

Memory rises in a healthy job when a fold leaves garbage, a trial has a larger model, or a stage of
progressive resizing has larger batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..phase_log import LEAST_GAIN_BYTES, TRAIN, Change, PhaseLog
from ..result import SIDES, RankResult
from ..settings import Settings
from ..support import text
from .shape import Moves, Shape

_WEIGHING_ERROR = 0.15  # of an inventory, as a share of what it weighs
# What is excused must be this share of a signal's growth, and what came after the last inventory
# at most this share of what is excused.
_ACCOUNTS_FOR_SHARE = 0.25
_MOST_FOLDS = 12  # Resident memory that rises with more of them than this will go on.
_MOST_RESIZINGS = 8  # Values that grow more often than this within one training will go on.
_BATCHES_OF_A_WORKER = 4  # It prefetches two, and has the samples and the copy of a third.
# After a phase has freed its results, malloc may keep this many times their size for the next run.
_HOLES_OF_A_PHASE = 3


def is_freed_by_a_phase(log: PhaseLog, resident: Shape) -> bool:
    """Returns True if a rise of free heap is no more than the results of a phase leave behind."""
    runs = [run for phase in log.phases if phase.kind != TRAIN for run in phase.recent]
    largest = max((run.gain_in_the_loop("host") for run in runs), default=0)
    return bool(resident.growth <= _HOLES_OF_A_PHASE * largest)


def applies(
    log: PhaseLog, side: str, shape: Shape, live: Shape, budget: float, is_over: bool, workers: int
) -> bool:
    """Returns True if the job has kept no more than its budget, though `shape` says otherwise.

    `live` has the live bytes of the same side, and may be `shape` itself.
    """
    changes = [change for change in log.changes_on(side) if change.steps[1] > shape.start]
    if not log.is_complete or _has_a_growing_holder(changes, budget):
        return False
    window = shape.x >= shape.start
    is_steady = rises_steadily(Moves.of(live.x[window], live.y[window]), budget)
    goes_on = log.trainings <= 1 and sum(c.replaced > 0 for c in changes) > _MOST_RESIZINGS
    copies = 0 if is_steady or goes_on else 1 + _BATCHES_OF_A_WORKER * workers
    parts = [c.garbage + c.replaced * copies for c in changes]
    excused = sum(map(abs, parts))
    kept = sum(change.gain for change in changes) - sum(parts)
    steps = sum(change.steps[1] - change.steps[0] for change in changes)
    if kept > budget * steps + _WEIGHING_ERROR * excused:
        return False
    # Folds differ, and each new model finds the allocator's free space in other pieces.
    follows_the_folds = not is_over or (shape is not live and log.trainings <= _MOST_FOLDS)
    if log.trainings > 1 and follows_the_folds and not is_steady:
        return True
    if excused < max(LEAST_GAIN_BYTES, _ACCOUNTS_FOR_SHARE * shape.growth):
        return False
    since = changes[-1].steps[1]
    later = shape.y[-1] - shape.y[min(int(np.searchsorted(shape.x, since)), len(shape.x) - 1)]
    return bool(later <= max(budget * (shape.x[-1] - since), excused))


def rises_steadily(moves: Moves, budget: float) -> bool:
    """Returns True if memory rises between samples too often for that to be noise.

    Noise, such as a loader's prefetching, makes at most half of the moves exceed the budget. The
    count must be two standard deviations above that half.
    """
    count = len(moves.slopes)
    return bool(count and (moves.slopes > budget).sum() >= min(count / 2 + count**0.5, count))


def with_the_kept_rates(result: RankResult, log: PhaseLog, settings: Settings) -> RankResult:
    """Reports what the job kept, where the fitted rate is mostly that of what is excused."""
    rates = {}
    for side in SIDES:
        changes, rate = log.changes_on(side), result.rate_on(side)
        steps = sum(change.steps[1] - change.steps[0] for change in changes)
        if steps and rate and abs(rate) * 1000 > settings.budget_on(side):
            rate = round(sum(change.kept for change in changes) / steps / 1000, 4)
        rates[side] = rate
    return replace(result, host_mb_per_1k=rates["host"], cuda_mb_per_1k=rates["cuda"])


def notes(log: PhaseLog) -> Iterator[str]:
    """Says of a job that passed how much of its rise was garbage, or larger values."""
    garbage = max(_most(log.changes_on(side), "garbage") for side in SIDES)
    if garbage >= LEAST_GAIN_BYTES:
        yield (
            f"Garbage in reference cycles reached at least {text.size(garbage)}. The collector "
            "will free it, so it is not counted; `gc.collect()` would free it sooner."
        )
    replaced = max(_most(log.changes_on(side), "replaced") for side in SIDES)
    if replaced >= LEAST_GAIN_BYTES:
        yield (
            f"Memory rose by {text.size(replaced)} where variables were given larger values, such "
            "as batches or models. Their old values were let go, so that is not counted."
        )


def _most(changes: Sequence[Change], part: str) -> float:
    return float(np.cumsum([0, *(getattr(change, part) for change in changes)]).max())


def _has_a_growing_holder(changes: Sequence[Change], budget: float) -> bool:
    """Whether one object has gained over the budget in each of the last two changes."""
    names = [
        {
            holder.finding.holder
            for holder in change.holders
            if holder.bytes > budget * (change.steps[1] - change.steps[0]) and not holder.is_allowed
        }
        for change in changes[-2:]
    ]
    return bool(names and set.intersection(*names))
