"""What `conclude` makes of one rank, and `merge` takes from each."""

from dataclasses import dataclass, field

from ..recording import Totals
from ..result import Check, Finding, MemoryFailure, Phase, ProcessTimeline, RankResult


@dataclass(frozen=True)
class RankReport:
    """What one rank hands in, to be merged with the others' into one result."""

    result: RankResult
    findings: tuple[Finding, ...] = ()
    checks: tuple[Check, ...] = ()
    totals: Totals = field(default_factory=Totals)
    remarks: tuple[str, ...] = ()  # what a diagnosis ruled out, or what went wrong
    fault: int | None = None  # if it raised of its own accord: its place among those that did
    phases: tuple[Phase, ...] = ()
    timeline: tuple[ProcessTimeline, ...] = ()  # if the rank has recorded its own
    out_of_memory: MemoryFailure | None = None
