"""Finds the stacks whose native allocations survive, with memray."""

import importlib.util
import logging
import os
import tempfile
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

from ...support import debug
from ...support.unpatched import temporary_folder
from ...tracing import ownership
from ...tracing.ownership import Place
from ..diagnosis import MIN_COUNTED_SHARE, Diagnosis, Leak
from . import allocation_hooks

_MAX_SITES = 8  # Their stacks are slow to read.
_MAX_FUNCTION_LENGTH = 120  # The name of a C++ template can fill a page.
# A leaking site allocates at least once a cycle, or if there is none, once in so many steps.
_MAX_STEPS_BETWEEN = 64


class Site(NamedTuple):
    """A stack from which memory was allocated and not freed."""

    place: Place | None
    function: str  # the compiled one, if it has a name
    rate: float


def find(diagnosis: Diagnosis, leak: Leak) -> Generator[None, None, list[Site]]:
    """Returns where most of a leak is allocated, on any thread, if memray is installed."""
    if not diagnosis.may_experiment or not importlib.util.find_spec("memray"):
        return []
    import memray

    # Its warnings would land in the job's output. Its stubs lack this public function.
    memray.set_log_level(logging.ERROR)  # type: ignore[attr-defined]
    steps = diagnosis.budget.fitting(diagnosis.gap, 2)
    min_allocations = max(
        steps / (leak.cycle or _MAX_STEPS_BETWEEN), steps / 2 * leak.fragmented, 2
    )
    with tempfile.TemporaryDirectory(prefix="memleak-", dir=temporary_folder()) as folder:
        path = os.path.join(folder, "trace")
        tracker = memray.Tracker(path, native_traces=True)
        try:
            tracker.__enter__()
        except RuntimeError as error:  # pytest-memray is tracking already.
            debug.log_suppressed(error)
            return []
        try:
            with allocation_hooks.in_place():
                yield from diagnosis.budget.advance(steps)
        finally:
            tracker.__exit__(None, None, None)
        with memray.FileReader(path) as reader:
            records: list[Any] = [
                record
                for record in reader.get_leaked_allocation_records()
                if record.n_allocations >= min_allocations
                and leak.may_include(record.size / steps, MIN_COUNTED_SHARE / _MAX_SITES)
            ]
            sites = _merged(
                _site(record.hybrid_stack_trace(), record.size / steps)
                for record in sorted(records, key=lambda record: -record.size)[:_MAX_SITES]
            )
    sites = [site for site in sites if leak.may_include(site.rate, MIN_COUNTED_SHARE)]
    return sites if leak.fragmented or leak.is_mostly(sum(site.rate for site in sites)) else []


def _site(stack: list[tuple[str, str, int]], rate: float) -> Site:
    """Describes a stack of functions, files and lines, whose innermost frame comes first."""
    places = ((file, line) for _, file, line in stack if file.endswith(".py"))
    place = next((place for place in places if ownership.is_user_file(place[0])), None)
    function = stack[0][0].partition("(")[0][:_MAX_FUNCTION_LENGTH] if stack else ""
    is_named = not function.startswith("<") and not (stack and stack[0][1].endswith(".py"))
    return Site(place, function if is_named else "", rate)


def _merged(largest_first: Iterable[Site]) -> list[Site]:
    """Returns one site for each line, with the function that allocates most there."""
    by_line: dict[Place | None, Site] = {}
    for site in largest_first:
        first = by_line.get(site.place, site._replace(rate=0))
        by_line[site.place] = first._replace(rate=first.rate + site.rate)
    return sorted(by_line.values(), key=lambda site: -site.rate)
