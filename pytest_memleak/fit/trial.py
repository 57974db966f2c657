"""Runs the command with one number, for long enough to see its peak."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..command.journal import RankState
from ..command.processes import SignalRelay
from ..command.watcher import Command, Watcher
from ..phase_log import EVAL, OTHER, TRAIN
from ..recording import BY_OPTIMIZER
from ..result import Result
from ..settings import MB
from ..support import gpu_models, text
from ..support.errors import MemleakError
from ..support.unpatched import time

PLACEHOLDER = "{}"

# The optimizer's state is made in the first step, and meets the activations in the second.
_FEWEST_STEPS = 3
_STEPS = 32  # for batches whose lengths vary
_LONGEST_WAIT = 10  # times a trial's seconds, for an optimizer's first steps
_SHOWN_LINES = 30  # of the output of a job that has failed


class Outcome(NamedTuple):
    """What one trial has shown. Sizes are in MB."""

    peak: float | None  # None if it did not fit
    words: str
    limit: float = math.inf
    is_complete: bool = True  # The job has ended, or has evaluated after some training.
    steps: int = 0


def run(command: Command, number: int, seconds: float, signals: SignalRelay) -> Outcome:
    """Ends the job after an evaluation, or `seconds` after its first step.

    It raises MemleakError if the job fails for another reason than memory.
    """
    words = [word.replace(PLACEHOLDER, str(number)) for word in command.words]
    end = _End(seconds)
    with tempfile.TemporaryFile() as output:
        with Watcher.prepared(replace(command, words=words, is_a_trial=True)) as watcher:
            watcher.run(signals.pass_on, until=end.has_come, output=output.fileno())
            if signals.last:
                raise SystemExit(text.SHELL_SIGNAL_BASE + signals.last)
            result = watcher.result()
            outcome = _outcome(result, watcher, command)
        if isinstance(outcome, Outcome):
            is_complete = outcome.peak is None or not end.was_for_time
            return outcome._replace(is_complete=is_complete, steps=result.steps)
        output.seek(0)
        said = output.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:]
    lines = [*outcome.splitlines(), *(["", "The end of its output:", *said] if said else [])]
    quoted = "\n".join(f"| {text.printable(line)}" for line in lines)
    raise MemleakError(
        f"the trial with {number:,} failed for another reason than memory:\n{quoted}"
    )


def _outcome(result: Result, watcher: Watcher, command: Command) -> Outcome | str:
    """Returns the message of a trial that has neither fitted nor run out of memory."""
    settings, failure = command.settings, result.out_of_memory
    review = watcher.review_as_a_pass(result)
    if review.verdict == "error":
        return review.message
    on_a_gpu = result.peak_cuda_mb is not None
    if failure and (failure.side == "cuda" or not settings.simulate):
        where = f" at {text.printable(failure.file)}:{failure.line}" if failure.file else ""
        return Outcome(None, f"runs out of memory{where}")
    if watcher.has_failed or not result.steps:
        return result.message
    host_limit = min(settings.max_peak_host_mb or math.inf, settings.host_limit_mb or math.inf)
    if not on_a_gpu and host_limit == math.inf:
        raise MemleakError(
            "the job put nothing on a GPU, so there is no limit to fit; give --simulate and let it "
            "use CUDA, or give --set max_peak_host_mb=MB"
        )
    peak, limit = result.peak_cuda_mb or 0, _gpu_limit(watcher.states, command)
    if not on_a_gpu or (result.peak_host_mb or 0) > host_limit:
        peak, limit = result.peak_host_mb or 0, host_limit
    peaks = f"peaks at {text.size(peak * MB)}"
    if result.verdict == "over_peak" or peak > min(limit, settings.max_peak_cuda_mb or math.inf):
        is_a_budget = limit in (settings.max_peak_cuda_mb, settings.max_peak_host_mb)
        bound = "budget" if is_a_budget else "limit"
        return Outcome(None, f"{peaks}, which is over the {bound}", limit)
    if not review.passed:
        return Outcome(None, f"{peaks}, which is within the simulation's margin", limit)
    return Outcome(peak, f"fits, and {peaks}", limit)


def _gpu_limit(states: Sequence[RankState], command: Command) -> float:
    settings = command.settings
    totals = [gpu.total for state in states for gpu in state.recording.totals.gpus]
    if model := settings.simulated_model:
        totals = [gpu_models.known()[model].usable]
    return min(min(totals, default=math.inf) / MB, settings.max_peak_cuda_mb or math.inf)


class _End:
    """Says when a job that is still running has shown its peak."""

    def __init__(self, seconds: float) -> None:
        self.was_for_time = False
        self._seconds, self._began = seconds, math.inf

    def has_come(self, states: Sequence[RankState]) -> bool:
        stepping = [state for state in states if state.recording.phases.phases and not state.exited]
        if not stepping:
            return False
        self._began = min(self._began, time.monotonic())
        if all(map(_has_shown_all, stepping)) and any(map(_has_evaluated, stepping)):
            return True
        wait = 1 if all(map(_has_warmed_up, stepping)) else _LONGEST_WAIT
        self.was_for_time = time.monotonic() > self._began + wait * self._seconds
        return self.was_for_time


def _has_shown_all(state: RankState) -> bool:
    """Whether it is training, and so not in the middle of an evaluation, after enough steps."""
    phase = state.recording.phases.last_phase
    return phase is not None and phase.kind == TRAIN and _training_steps(state) >= _STEPS


def _has_evaluated(state: RankState) -> bool:
    """An evaluation before the first step lacks the optimizer's state, so it does not count."""
    phases = state.recording.phases.phases
    began = min(
        (phase.spans[0][0] for phase in phases if phase.kind == TRAIN and phase.spans),
        default=math.inf,
    )
    return any(
        phase.kind == EVAL and phase.spans and phase.spans[-1][0] > began for phase in phases
    )


def _has_warmed_up(state: RankState) -> bool:
    recording = state.recording
    if recording.step_is == BY_OPTIMIZER:
        return _training_steps(state) >= _FEWEST_STEPS
    # Otherwise it may be accumulating gradients for its first step.
    return not any(phase.kind == OTHER for phase in recording.phases.phases)


def _training_steps(state: RankState) -> int:
    return sum(phase.steps for phase in state.recording.phases.phases if phase.kind == TRAIN)
