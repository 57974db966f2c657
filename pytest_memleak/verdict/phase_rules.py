"""Finds the leaks of a watched job that the trend over its steps does not show.

Each rule looks at the job's phases in its own way:

- A loop has leaked for as long as it ran, and a clean one has followed.
- A phase beside the training keeps memory again at each of its runs, or its workers do.
- A phase that runs once collects autograd graphs, or more than `max_bounded_mb`.
- We have guessed the step, and the loop that keeps memory takes many such steps for one pass.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .. import signals as s
from ..phase_log import (
    EVAL,
    LEAST_GAIN_BYTES,
    OTHER,
    TRAIN,
    WORKERS,
    Change,
    HolderGain,
    PhaseRecord,
    Run,
)
from ..recording import GUESSED_STEPS
from ..result import SIDES, Finding
from ..settings import DEFAULT_MAX_STEPS, MB
from ..signals import SignalSpec
from ..support import text
from ..support.keywords import named
from . import forecast, messages
from .decide import Shapes, decide
from .fit import FEWEST_SAMPLES
from .rules import Judgement

# Without a holder, or without a second run, a gain must be this large to count.
CLEAR_GAIN_BYTES = 10 * LEAST_GAIN_BYTES
_SHORTEST_LOOP = 100  # steps; a shorter one may only warm something up
_ALIKE = 0.5  # Of two gains with one cause, the smaller is at least this share of the larger.
# If up to six workers cache the shuffled samples that they get, each run gains less than this share
# of the one before. With more workers, that looks like a leak for many runs.
_UNDIMINISHED = 0.85
_EVEN_SHARE = 0.15  # A loop that grows all along makes this share of its gain after halfway.
_NOUNS = {TRAIN: "training", EVAL: "evaluation", OTHER: "loop"}
_NO_HOLDER = (
    "No object that your code can reach was seen to keep it. To find the line, make that loop's "
    "pass the step: `--step {}`, or `memleak.tick()` in a test."
)


class PhaseLeak(NamedTuple):
    """A leak that one of the rules has found."""

    signal: SignalSpec
    rate: float  # bytes for each step of the measurement, for the forecast
    shown_rate: float  # bytes for each of the steps that the message speaks of
    lines: tuple[str, ...]
    findings: tuple[Finding, ...] = ()
    is_confirmed: bool = True
    is_in_doubt: bool = False  # It may be a leak or not.


def name(phase: PhaseRecord) -> str:
    """Names a phase, as in "the evaluation at train.py:40"."""
    return f"the {_NOUNS[phase.kind]}" + (f" at {phase.line}" if phase.line else "")


def first_leak(shapes: Shapes) -> PhaseLeak | None:
    rules = (
        _kept_at_each_run,
        _kept_by_its_workers,
        _collects_too_much,
        _leaked_while_it_ran,
        _diluted_by_the_guess,
    )
    return next((leak for rule in rules for leak in rule(shapes)), None)


def grows_all_along(run: Run, side: str) -> bool:
    """Whether a run's memory rose in its later steps too, and not only as it began."""
    gain = run.gain_in_the_loop(side)
    return (
        gain >= LEAST_GAIN_BYTES and run.latest.on(side) - run.halfway.on(side) > _EVEN_SHARE * gain
    )


def may_be_diluted(shapes: Shapes) -> bool:
    """Whether memory grows within the budget of a guessed step, of which a pass may take many."""
    phase = shapes.recording.phases.last_phase
    if shapes.recording.step_is not in GUESSED_STEPS or not (phase and phase.is_nested):
        return False
    specs = shapes.live_signals
    return any(
        forecast.grows(shapes, one) and shapes.rate(one) <= shapes.budget(one) for one in specs
    )


def beside_the_training(shapes: Shapes) -> Iterator[tuple[PhaseRecord, str]]:
    """Yields each phase that is no training, with each side that has a budget."""
    log = shapes.recording.phases
    for phase in (phase for phase in log.phases if phase.kind != TRAIN and phase.recent):
        yield from ((phase, side) for side in SIDES if shapes.settings.budget_on(side) < math.inf)


def _signal(shapes: Shapes, side: str) -> SignalSpec:
    devices = shapes.live_signals[1:]
    return max(devices, key=shapes.rate) if side == "cuda" and devices else s.LIVE


def _subject(shapes: Shapes, side: str) -> str:
    return f"{'Host' if side == 'host' else 'CUDA'} memory on rank {shapes.recording.setup.rank}"


def _grows_at_each_run(shapes: Shapes, phase: PhaseRecord, side: str, gain: float) -> str:
    subject = _subject(shapes, side)
    return f"{subject} grows by about {text.size(gain)} each time that {name(phase)} runs."


def _counted(change: Change | None) -> list[HolderGain]:
    holders = change.holders if change else ()
    return [holder for holder in holders if not (holder.is_allowed or holder.is_limited)]


def _is_over_the_budget(shapes: Shapes, side: str, gain: float, steps: int) -> bool:
    """However long a run is, it has the budget of `DEFAULT_MAX_STEPS` at most."""
    budget = shapes.settings.budget_on(side) * min(steps, DEFAULT_MAX_STEPS)
    return gain > max(budget, LEAST_GAIN_BYTES / 2)


def _kept_at_each_run(shapes: Shapes) -> Iterator[PhaseLeak]:
    for phase, side in beside_the_training(shapes):
        # The last run may have been cut off, or have had no inventory.
        for last in range(len(phase.recent) - 1, 0, -1):
            earlier, run = phase.recent[last - 1 : last + 1]
            left = earlier.left_at(run, side)
            if left < LEAST_GAIN_BYTES:
                break
            if leak := _second_gain(shapes, phase, side, left, earlier, run):
                yield leak
                break
            if run.exit and run.steps >= earlier.steps and run.gain(side) < _ALIKE * left:
                break


def _second_gain(
    shapes: Shapes, phase: PhaseRecord, side: str, left: float, earlier: Run, run: Run
) -> PhaseLeak | None:
    """Returns a leak if `run` has kept memory too, after the `earlier` run had `left` some."""
    if not (change := run.changes.get(side)):
        return None
    holders = [
        holder
        for holder in _counted(change)
        if _is_over_the_budget(
            shapes, side, holder.bytes, min(run.steps, holder.items or run.steps)
        )
    ]
    gain = sum(holder.bytes for holder in holders)
    if not holders:
        gain = _gain_without_a_holder(earlier, run, side)
        if gain < CLEAR_GAIN_BYTES or not _ALIKE * left <= gain <= left / _ALIKE:
            return None
        if not _is_over_the_budget(shapes, side, gain, run.steps):
            return None
    # The last inventory may have come before the run's end, and the run may have been cut off.
    whole = max(run.gain(side) / max(change.gain, gain), 1) * earlier.steps / max(run.steps, 1)
    gain = max(gain, min(left, gain * whole))
    rate = gain / max(run.first_step - earlier.first_step, 1)
    lines = [
        _grows_at_each_run(shapes, phase, side, gain),
        f"It ran {phase.runs:,} times, and has kept {text.size(phase.kept(side))}.",
    ]
    if not holders:
        lines.append(_NO_HOLDER.format(phase.line))
    findings = tuple(holder.finding for holder in holders)
    is_confirmed = bool(holders) or earlier is not phase.recent[0]
    return PhaseLeak(_signal(shapes, side), rate, rate, tuple(lines), findings, is_confirmed)


def _gain_without_a_holder(earlier: Run, run: Run, side: str) -> float:
    """Returns what `run` has kept that no holder explains.

    The results that it collects are left out, since they may replace those of the run before.
    """
    change, before = run.changes[side], earlier.changes.get(side)
    gain = change.kept - sum(holder.bytes for holder in change.holders)
    if run.is_read_after_its_loop(side):
        return min(gain, run.gain(side))
    # The list of a running comprehension is out of reach too, but only until that has ended.
    if run.exit is None or (before and before.out_of_reach < _ALIKE * before.gain):
        return 0
    return min(gain, change.out_of_reach)


def _kept_by_its_workers(shapes: Shapes) -> Iterator[PhaseLeak]:
    """Finds persistent workers that gain as much in the last run as in those before."""
    if shapes.has_exemption(s.CHILDREN):  # These workers may have the same accepted growth.
        return
    for phase, side in beside_the_training(shapes):
        if side != "host" or len(phase.recent) == 1:
            continue
        earlier, run = phase.recent[-2:]
        # Only readings within the loop count. By its exit, the training's workers fetch again.
        left = min(earlier.left_at(run, WORKERS), earlier.gain_in_the_loop(WORKERS))
        *before, gain = (one.gain_in_the_loop(WORKERS) for one in phase.recent)
        if left < CLEAR_GAIN_BYTES or not _UNDIMINISHED * max(before) <= gain <= left / _ALIKE:
            continue
        if _is_over_the_budget(shapes, side, gain, run.steps):
            rate = gain / max(run.first_step - earlier.first_step, 1)
            lines = (
                _grows_at_each_run(shapes, phase, side, gain),
                f"It ran {phase.runs:,} times, and its DataLoader workers have kept "
                f"{text.size(phase.kept(WORKERS))}.",
                "To find the line, run it once with `num_workers=0`.",
            )
            yield PhaseLeak(s.LIVE, rate, rate, lines, is_confirmed=earlier is not phase.recent[0])


def _collects_too_much(shapes: Shapes) -> Iterator[PhaseLeak]:
    most = shapes.settings.max_bounded_mb * MB
    for phase, side in beside_the_training(shapes):
        run = phase.recent[0]
        if phase.runs > 1 or not grows_all_along(run, side):
            continue
        change = run.changes.get(side)
        allowed = sum(h.total for h in (change.holders if change else ()) if h.is_allowed)
        gain, holders = run.gain_in_the_loop(side) - allowed, _counted(change)
        if not _is_over_the_budget(shapes, side, gain, run.steps):
            continue
        if any(holder.has_graph for holder in holders):
            why = "It keeps autograd graphs, which no result needs."
        elif gain > most:
            why = (
                f"A loop that runs once may collect up to {text.size(most)}. If you have the "
                f"memory, raise {named('max_bounded_mb')}."
            )
        else:
            continue
        rate = gain / max(run.steps_read - 1, 1)
        head = (
            f"{_subject(shapes, side)} grows {text.rate(rate)} of {name(phase)}: "
            f"{text.size(gain)} in {run.steps_read:,} steps."
        )
        lines = (head, why, *(() if holders else (_NO_HOLDER.format(phase.line),)))
        yield PhaseLeak(_signal(shapes, side), 0, rate, lines, tuple(h.finding for h in holders))


def _leaked_while_it_ran(shapes: Shapes) -> Iterator[PhaseLeak]:
    """Judges the last fold of each loop by itself. An earlier one may have filled a cache."""
    recording = shapes.recording
    long_enough = {
        phase.loop: phase
        for phase in recording.phases.phases
        if phase.recent and phase.recent[-1].last_step - phase.first_step >= _SHORTEST_LOOP
    }
    has_a_training = any(phase.kind == TRAIN for phase in recording.phases.phases)
    for phase in long_enough.values():
        first, last = phase.first_step, phase.recent[-1].last_step
        is_all = last - first >= recording.steps - _SHORTEST_LOOP / 4
        if is_all or (has_a_training and phase.kind != TRAIN) or recording.exemptions:
            continue
        part = recording.between(first, last)
        if len(part.table[0]) <= FEWEST_SAMPLES + 1:
            continue
        judgement, spec, own = decide(part, shapes.settings)
        if judgement is Judgement.OVER and spec not in s.HANDLES and own[spec].steady:
            gained = own[spec].y[-1] - own[spec].y[1]
            if gained < LEAST_GAIN_BYTES:
                continue
            lines = (
                messages.headline(own, spec),
                f"That is in {name(phase)}, which gained {text.size(gained)} from step {first:,} "
                f"to step {last:,}. It grew for as long as it ran.",
            )
            yield PhaseLeak(spec, 0, own.rate(spec), lines)


def _diluted_by_the_guess(shapes: Shapes) -> Iterator[PhaseLeak]:
    recording = shapes.recording
    if recording.step_is not in GUESSED_STEPS or recording.exemptions:
        return
    for side in SIDES:
        spec, changes = _signal(shapes, side), recording.phases.changes_on(side)[-2:]
        shape = shapes[spec]
        if not changes or shape.above_its_high(shape.x[-1] - shape.span / 2) < LEAST_GAIN_BYTES / 2:
            continue
        again = {holder.finding.holder for holder in changes[0].holders}
        holders = [
            holder
            for holder in _counted(changes[-1])
            if holder.finding.holder in again and holder.total >= 3 * LEAST_GAIN_BYTES
        ]
        steps = changes[-1].steps[1] - changes[-1].steps[0]
        if holders and 0 < holders[0].items < steps / 2:
            each = holders[0].bytes / holders[0].items
            if each > shapes.settings.budget_on(side):
                lines = (
                    f"{_subject(shapes, side)} grows {text.rate(each)} of the loop that keeps it. "
                    f"The budget is {shapes.settings.budget_on(side) / 1000:g}.",
                    f"That loop keeps {text.size(each)} once in about "
                    f"{text.about(steps / holders[0].items)} calls of a module, as when a call "
                    f"makes one token. It has kept {text.size(shape.y[-1] - shape.y[1])}.",
                )
                yield PhaseLeak(spec, holders[0].bytes / steps, each, lines, (holders[0].finding,))
        elif not changes[-1].holders and shape.growth >= CLEAR_GAIN_BYTES:
            yield from _in_doubt(shapes, side)


def _in_doubt(shapes: Shapes, side: str) -> Iterator[PhaseLeak]:
    """Without a holder, it is not known how many guessed steps one pass of the loop takes."""
    spec = _signal(shapes, side)
    if may_be_diluted(shapes) and shapes.settings.budget_on(side) < math.inf:
        shape, rate = shapes[spec], shapes.rate(spec)
        lines = (
            f"Inconclusive. {_subject(shapes, side)} has grown steadily by "
            f"{text.size(shape.y[-1] - shape.y[1])}. That is within the budget for each call of a "
            "module, but one pass of the job's loop may make many calls.",
            "Say what a step is with --step MODULE:FUNCTION or --step FILE.py:LINE.",
        )
        yield PhaseLeak(spec, rate, rate, lines, is_confirmed=False, is_in_doubt=True)
