"""What a measurement is told: what it may do, where it runs, and what a step is."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..distributed.link import Link
from ..phases.tracker import PhaseTracker
from ..probes import process
from ..probes.model_state import ModelState
from ..recording import Loop
from ..result import RankResult, Result
from ..settings import Settings
from ..signals import Sample
from ..timeline import Track
from ..verdict.baseline import review

A_CALL = "a call of the given function"

# Is called after each step with the steps so far, the rate so far, and whether sampling is over.
AfterStep = Callable[[int, float, bool], None]


@dataclass(frozen=True)
class Policy:
    """What a measurement may do. It knows nothing else of the way in that has made it."""

    loop: Loop
    may_stop: bool  # It may end the loop before growth endangers the process.
    may_collect: bool  # It may run and freeze the garbage collector.
    may_experiment: bool  # It may call modules on its own, and fork a sealed copy of the process.
    diagnoses_early: bool  # It diagnoses while it samples, as the loop may end at any time.
    ranks_vote: bool  # The ranks agree at each sample, and so take the same number of steps.
    looks_ahead: bool  # It reads from the running code what later steps will do.
    is_a_real_job: bool = False  # Its time counts, so it gets fewer samples and a forecast in time.

    @classmethod
    def for_a_test(cls, loop: Loop, settings: Settings) -> "Policy":
        """Returns the policy for steps in this process, which exist in order to be measured."""
        is_open_ended = loop is Loop.THEIRS and settings.steps is None
        return cls(
            loop,
            may_stop=True,
            may_collect=True,
            may_experiment=not is_open_ended,
            diagnoses_early=is_open_ended,
            ranks_vote=loop is not Loop.THEIRS,
            looks_ahead=settings.look_ahead,
        )

    @classmethod
    def for_a_command(cls, may_stop: bool, settings: Settings) -> "Policy":
        """Returns the policy for a real job, which must behave just as it does alone."""
        return cls(
            Loop.EITHER if may_stop else Loop.THEIRS,
            may_stop=may_stop,
            may_collect=False,
            may_experiment=False,
            diagnoses_early=True,
            ranks_vote=False,
            looks_ahead=may_stop and settings.look_ahead,  # A job that runs to its end shows all.
            is_a_real_job=True,
        )


def _without_a_baseline(result: Result) -> Result:
    return review(None, result)


def _ignore(*_: object) -> None:
    pass


@dataclass
class Context:
    """Where a measurement runs, and who is told of its progress."""

    name: str
    link: Link = field(default_factory=Link)
    fresh: bool = False  # No earlier test has used this process.
    start_bytes: int = field(default_factory=lambda: process.quick_sample()[1])  # resident
    start_live: int = 0  # the live bytes before the test's fixtures were made
    root: Path = field(default_factory=Path.cwd)  # Findings name files relative to this.
    artifacts: Path | None = None  # a folder for what a diagnosis saves
    baseline: RankResult | None = None  # this rank's earlier result, if the two are compared
    is_recorded: bool = False  # The result may become a baseline, which needs the step's own peak.
    is_rank: Callable[[int], bool] = lambda pid: False  # Such a child is measured by itself.
    review: Callable[[Result], Result] = _without_a_baseline  # of the merged result, by rank 0
    # This is entered for as long as the measurement wants steps.
    harness: Callable[[], contextlib.AbstractContextManager[AfterStep | None]] = (
        contextlib.nullcontext
    )
    on_sample: Callable[[int, Sample], None] = _ignore
    on_change: Callable[[], None] = _ignore  # The stage has changed, or growth was judged anew.


@dataclass
class Workload:
    """What is known about a step."""

    step_is: str = ""  # completes "A step is ..."
    roots: Mapping[str, object] = field(default_factory=dict)  # where to look for holders, by name
    epoch: int | None = None  # its length in steps
    model: ModelState = field(default_factory=ModelState)
    communicates: bool = True  # Ranks are expected to use their process group.
    step: Callable[[], object] | None = None  # takes a step, if that can be done by a call
    phases: PhaseTracker | None = None  # of a loop that we do not run
    track: Track | None = None  # its memory by the clock, if no watcher records that from outside
    why_no_steps: str = "the loop never finished a step."
