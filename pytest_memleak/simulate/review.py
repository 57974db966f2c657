"""Amends a result with what its simulation could not know."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..result import Check, Result
from ..settings import MB, Settings
from ..support import text
from ..tracing import source
from .events import Event, Failure, MadeUp, Missing, Tight, Workspace

_CHECK = "made-up-values"
_MOST_LINES = 4
_SENTENCES = {
    "shape": (
        "A shape at {} depends on values that the simulation did not compute, so the largest "
        "possible one was taken. A real run may need less."
    ),
    "branch": (
        "What the job does next at {} depends on a value that the simulation did not compute. A "
        "real run may take another path."
    ),
    "kernel": (
        "Native code read a result back from the GPU, as a sparse operator does, and was given "
        "zeros. A real run may need more."
    ),
    "library branch": "A library that is called at {} branched on a made-up value.",
    "read": (
        "The values that were read from the GPU at {} are made up. That matters only if they "
        "decide what the job allocates."
    ),
}


def review(result: Result, events: Sequence[Event], settings: Settings, root: Path) -> Result:
    """Returns the result marked as simulated, and failed if the simulation cannot vouch for it."""
    if result.simulated or not (model := settings.simulated_model):
        return result
    result = replace(result, simulated=model)
    if result.verdict == "skipped":
        return result
    if failures := list(_failures(events)):
        earlier = ["", result.message] if result.message else []
        result = result.failed_as("error", "\n".join(["\n  ".join(failures), *earlier]))
    elif result.passed and (doubt := next(_doubts(result, events, settings), None)):
        result = result.failed_as("inconclusive", doubt)
    uses = dict(_made_up(events, root))
    warning = " ".join(uses.pop(use) for use in ("shape", "branch", "kernel") if use in uses)
    if warning and _CHECK not in settings.ignore:
        result = replace(result, checks=(*result.checks, Check(_CHECK, warning)))
    notes = [*uses.values(), *_notes(result, events)]
    if result.ranks:
        first, *others = result.ranks
        result = replace(result, ranks=(replace(first, notes=(*first.notes, *notes)), *others))
    if not result.message:
        return result
    headline, *lines = result.message.split("\n")
    ending = [f"  {sentence}" for sentence in (warning, *notes) if sentence]
    lines += ["", *ending] if ending else []
    return replace(result, message="\n".join([headline + text.simulated(model), *lines]))


def _failures(events: Sequence[Event]) -> Iterator[str]:
    if calls := [event.call for event in events if isinstance(event, Missing)]:
        yield (
            f"The job called {'; '.join(calls[:_MOST_LINES])}, which the simulated GPU does not "
            "provide. So its memory is not known; measure it on a real GPU."
        )
    yield from (text.printable(event.message) for event in events if isinstance(event, Failure))


def _workspace(events: Sequence[Event]) -> Workspace | None:
    workspaces = (event for event in events if isinstance(event, Workspace))
    return max(workspaces, key=lambda event: event.bytes, default=None)


def _doubts(result: Result, events: Sequence[Event], settings: Settings) -> Iterator[str]:
    """Yields each limit that the job has kept to by less than the simulation may be off."""
    peak, workspace = (result.peak_cuda_mb or 0) * MB, _workspace(events)
    for tight in (event for event in events if isinstance(event, Tight)):
        yield (
            f"Inconclusive. The job fits GPU {tight.gpu}, but with less than "
            f"{text.size(tight.margin)} to spare.\n  Its tensors peak at {text.size(peak)}. A real "
            "card's capacity, its context and the libraries' buffers can differ from our estimates "
            "by that margin.\n  Leave more room, or try it on a real GPU."
        )
    budget = settings.max_peak_cuda_mb
    if workspace and budget is not None and peak + workspace.bytes > budget * MB:
        yield (
            f"Inconclusive. CUDA memory peaks at {text.size(peak)}, which is within the margin of "
            f"the budget of {text.size(budget * MB)}.\n  With `max_peak_cuda_mb` at "
            f"{(peak + workspace.bytes) / MB + 0.5:.0f} or more, it would pass."
        )


def _made_up(events: Sequence[Event], root: Path) -> Iterator[tuple[str, str]]:
    """Yields a sentence for each use that has occurred. A line counts for its weightiest use."""
    made_up, named = [event for event in events if isinstance(event, MadeUp)], set[object]()
    for use, sentence in _SENTENCES.items():
        places = [(one.file, one.line) for one in made_up if one.use == use]
        places = [place for place in places if place not in named or use == "kernel"]
        named.update(places)
        shown = [
            f"{source.shown_name(file, root)}:{line}" if file else "the backward pass"
            for file, line in places[:_MOST_LINES]
        ]
        if len(places) > _MOST_LINES:
            shown.append(text.plural(len(places) - _MOST_LINES, "more line"))
        if shown:
            yield use, text.printable(sentence.format(", ".join(shown)))


def _notes(result: Result, events: Sequence[Event]) -> Iterator[str]:
    if (workspace := _workspace(events)) and workspace.bytes >= MB:
        yield (
            f"The workspace of {workspace.library} is an estimate, so a real peak may be up to "
            f"{text.size(workspace.bytes)} higher."
        )
    if result.passed and result.peak_cuda_mb is None:
        yield "The job put nothing on the simulated GPU."
