"""The table of searches, and the loop that walks it until the growth is explained.

To add a search, write a function that takes the `Diagnosis` and adds a `Cause` to it, and give it
a row in `SEARCHES`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import signals as s
from ..compat.torch_private import profiler_records
from ..probes.collector import collector_on, thaw
from ..probes.workers import Request, SharedPage
from ..support import debug
from ..support.errors import from_a_signal_handler
from ..support.unpatched import time
from . import evenness, objects, workers
from .by_line import cuda, figures, handles, native, python_heap
from .calls import attribution
from .diagnosis import MIN_COUNTED_SHARE, CannotTell, Diagnosis, FurtherSteps, OutOfBudget
from .heap_diff import post_mortem
from .heap_diff import search as holders
from .survivors import garbage, gradients, references, retained, storages

_MIN_STEPS = 3  # With fewer steps to spare, only the post-mortem is possible.
_OWNERS = (retained.OpaqueObject, references.TakenReference)  # of memory that Python cannot weigh


def always(diagnosis: Diagnosis) -> bool:
    return True


def grows_in_children(diagnosis: Diagnosis) -> bool:
    return diagnosis.leak.is_mostly(workers.rate_in_children(diagnosis.leak))


def is_freed_each_epoch(diagnosis: Diagnosis) -> bool:
    return diagnosis.leak.within_epoch


def bypasses_the_cuda_allocator(diagnosis: Diagnosis) -> bool:
    leak = diagnosis.leak
    return leak.is_mostly(leak.rate_of(s.OUTSIDE.on(leak.signal.device)))


def grows_in_ram_files(diagnosis: Diagnosis) -> bool:
    return diagnosis.leak.rate_of(s.RAM_FILES) > MIN_COUNTED_SHARE * diagnosis.leak.rate


def leaves_handles(diagnosis: Diagnosis) -> bool:
    return any(diagnosis.leak.rate_of(spec) > 0 for spec in s.HANDLES)


def may_keep_batches(diagnosis: Diagnosis) -> bool:
    """Returns True if descriptors grow with shared memory, as when a loader's batches are kept."""
    leak = diagnosis.leak
    return leaves_handles(diagnosis) and leak.is_mostly(leak.rate_of(s.SHARED))


def leaves_unexplained_handles(diagnosis: Diagnosis) -> bool:
    return leaves_handles(diagnosis) and not diagnosis.causes


def collector_is_off(diagnosis: Diagnosis) -> bool:
    return diagnosis.may_experiment and not collector_on()


def passes_through_a_buffer(diagnosis: Diagnosis) -> bool:
    return diagnosis.clues.buffered and diagnosis.short_gap < diagnosis.leak.cycle


def is_live_memory(diagnosis: Diagnosis) -> bool:
    return not diagnosis.leak.fragmented


def has_no_garbage_in_the_way(diagnosis: Diagnosis) -> bool:
    """Returns False if nothing collects garbage, which would then look like retained objects."""
    return is_live_memory(diagnosis) and not diagnosis.garbage_piles_up


def is_live_host_memory(diagnosis: Diagnosis) -> bool:
    return diagnosis.leak.device == "cpu" and is_live_memory(diagnosis)


def is_reserved_ahead(diagnosis: Diagnosis) -> bool:
    return diagnosis.leak.is_reserved_ahead


def has_small_blocks(diagnosis: Diagnosis) -> bool:
    """Returns True if malloc keeps something at each step, in a heap that fragments."""
    leak = diagnosis.leak
    return leak.device == "cpu" and leak.fragmented and leak.rate_of(s.HEAP) > 0


def profiler_is_on(diagnosis: Diagnosis) -> bool:
    return is_live_host_memory(diagnosis) and profiler_records()


def has_no_buffer_in_the_way(diagnosis: Diagnosis) -> bool:
    return is_live_host_memory(diagnosis) and not diagnosis.clues.buffered


def is_not_shown_to_be_even(diagnosis: Diagnosis) -> bool:
    """Returns True unless short stretches of steps were seen to gain at the leak's rate."""
    return not diagnosis.clues.is_even


def has_suspects(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.clues.suspects)


def may_be_unowned(diagnosis: Diagnosis) -> bool:
    """Returns True unless a compiled object was found to be kept, which owns the memory."""
    has_an_owner = any(isinstance(cause, _OWNERS) and not cause.rate for cause in diagnosis.causes)
    return is_live_host_memory(diagnosis) and not has_an_owner


class Search(NamedTuple):
    """A row of the table."""

    name: str  # for the debug log
    run: Callable[[Diagnosis], FurtherSteps | None]  # a generator, if it takes steps
    applies: Callable[[Diagnosis], bool]
    looks_for: str = ""  # for a report that has no cause to name


_A_HOLDER = "a container, tensor or graph that grows"
_A_SURVIVOR = "tensors and objects that compiled code keeps"

SEARCHES = (
    # The signal that grows says where to look.
    Search("workers", workers.find, grows_in_children, "a cause inside the DataLoader workers"),
    Search("other children", workers.leave_children, grows_in_children),
    Search("holders within an epoch", holders.within_an_epoch, is_freed_each_epoch),
    Search("CUDA driver", cuda.find_in_the_driver, bypasses_the_cuda_allocator),
    Search("RAM files", handles.find_ram_files, grows_in_ram_files),
    Search("holders of batches", holders.of_batches, may_keep_batches),
    Search("handles", handles.find, leaves_unexplained_handles),
    Search("garbage", garbage.find, collector_is_off, "uncollected garbage"),
    Search("figures", figures.find, figures.are_piling_up),
    # Most leaks are held by an object that the user's code can reach.
    Search("holders", holders.over_a_short_gap, always, _A_HOLDER),
    Search("holders over a cycle", holders.over_a_cycle, passes_through_a_buffer),
    Search("profiler", native.find_profiler, profiler_is_on),
    Search("evenness", evenness.check, has_no_buffer_in_the_way),
    Search("gradients", gradients.find, gradients.may_exist),
    Search("holders over long gaps", holders.over_long_gaps, is_not_shown_to_be_even),
    # Compiled code keeps Python's objects.
    Search("surviving tensors", storages.find, is_live_memory, _A_SURVIVOR),
    Search("holders in old items", holders.in_old_items, has_suspects),
    Search("references", references.find, has_no_garbage_in_the_way, _A_SURVIVOR),
    Search("retained objects", retained.find, has_no_garbage_in_the_way, _A_SURVIVOR),
    Search("suspected tensors", Diagnosis.accept_suspects, has_suspects),
    # No owner shows, so only the line that allocates can be named.
    Search(
        "Python's heap", python_heap.find, may_be_unowned, "Python objects held by an extension"
    ),
    Search("reserved blocks", native.find_in_reserved_blocks, is_reserved_ahead),
    Search("small blocks", native.find_small_blocks, has_small_blocks),
    Search("malloc", native.find, may_be_unowned, "a single line or module that leaks natively"),
    Search("holders over untried gaps", holders.over_untried_gaps, always),
)


def diagnose(diagnosis: Diagnosis) -> FurtherSteps:
    """Runs each search that applies, until the growth is explained or the budget is spent."""
    leak = diagnosis.leak
    debug.log(f"diagnosis: begins for {leak}, with {diagnosis.budget}")
    if diagnosis.budget.steps_left < _MIN_STEPS:
        diagnose_without_steps(diagnosis, max(int(leak.grown / leak.rate), 1))
        return
    with _guarded(diagnosis), cuda.allocations_recorded(diagnosis):
        diagnosis.thaw()
        try:
            for search in SEARCHES:
                if search.applies(diagnosis):
                    with _logged(search.name, search.looks_for, diagnosis):
                        if (steps := search.run(diagnosis)) is not None:
                            yield from steps
                if diagnosis.explained or diagnosis.stopped:
                    break
        finally:
            diagnosis.accept_suspects()
        yield from attribution.attribute(diagnosis)


def diagnose_without_steps(
    diagnosis: Diagnosis, steps: int, old_ids: post_mortem.Ids | None = None
) -> None:
    """Looks for what has grown over the `steps` that the run has taken."""
    with _guarded(diagnosis):
        if diagnosis.may_experiment:  # It tells new objects from old by our freeze of the old.
            looks_for = "a container or graph that your code can reach"
            with _logged("post-mortem", looks_for, diagnosis), objects.undisturbed():
                post_mortem.find(diagnosis, steps, old_ids)
        if not diagnosis.has_a_line:
            diagnosis.remarks.append(
                "No steps could be traced, as they would take too much memory."
                if diagnosis.budget.steps_left < _MIN_STEPS
                else "No steps were left to trace. In a longer loop the line can be found."
            )


def in_worker(dataset: Any, request: Request, page: SharedPage) -> Iterator[None]:
    """Diagnoses a DataLoader worker from within, where one fetch is a step."""
    diagnosis = workers.requested_diagnosis(dataset, request, may_experiment=page.may_collect)
    if diagnosis.may_experiment:
        diagnosis.thaw = thaw
    yield from diagnose(diagnosis)
    workers.answer(page, diagnosis.causes)


@contextlib.contextmanager
def _guarded(diagnosis: Diagnosis) -> Iterator[None]:
    """Starts the clock, and turns whatever goes wrong into one line under the real failure."""
    diagnosis.budget.start_clock()
    try:
        yield
    except OutOfBudget as reason:
        diagnosis.remarks.append(f"The diagnosis stopped because {reason}.")
    except Exception as error:
        if from_a_signal_handler(error):
            raise
        debug.log_suppressed(error)
        diagnosis.remarks.append(f"The diagnosis itself failed: {error!r:.200}")
    finally:
        objects.forget_types()


@contextlib.contextmanager
def _logged(name: str, looks_for: str, diagnosis: Diagnosis) -> Iterator[None]:
    """Notes what one search has ruled out, and logs what it cost and found."""
    began, steps_before = time.monotonic(), diagnosis.budget.steps_taken
    known, outcome = len(diagnosis.causes), "ran"
    try:
        yield
    except CannotTell as reason:
        outcome = f"could not tell, as {reason},"
    except BaseException as error:
        outcome = f"was ended by {error!r:.200}"
        raise
    else:
        if looks_for:
            diagnosis.ruled_out.append(looks_for)
            outcome = f"looked for {looks_for}"
    finally:
        if debug.is_on():
            steps, seconds = diagnosis.budget.steps_taken - steps_before, time.monotonic() - began
            debug.log(
                f"diagnosis: search {name!r} {outcome} in {steps} steps and {seconds:.2f} s, "
                f"and found {diagnosis.causes[known:] or 'nothing'}"
            )
