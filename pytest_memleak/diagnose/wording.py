"""Turns a diagnosis into the findings and remarks of a report.

Each cause words itself. What is added here depends on the leak, or on the other causes.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..recording import Explanation
from ..result import Finding
from ..support import text
from ..support.keywords import named
from ..tracing import source
from ..tracing.ownership import Place
from . import syntax_search
from .calls import advice
from .causes import Call, Cause, HeldGrowth
from .diagnosis import MAX_SHARE, Diagnosis, Leak, Terms
from .heap_diff.holder_causes import Container

_COUNT = re.compile(r"` holds [\d,]+ (?:item|hook)s?")  # as a container's cause words it


def explanation(diagnosis: Diagnosis, root: Path, rank: int) -> Explanation:
    """Returns what has been found so far. Files under `root` are named relative to it."""
    findings, doubt = [], ""
    blames_a_library = any(advice.bug_report(one) for one in diagnosis.causes if not one.holder)
    for cause in diagnosis.causes:
        finding = _finding(cause, diagnosis, root, rank)
        findings.append(finding if cause.holder else replace(finding, fix=doubt + finding.fix))
        # A holder that seems light may keep more than Python could weigh.
        if isinstance(cause, HeldGrowth) and (cause.rate is None or blames_a_library):
            doubt = text.printable(f"`{cause.holder}` may be what keeps it. If not: ")
    remarks = list(diagnosis.remarks)
    if diagnosis.ruled_out and not diagnosis.causes:
        looked_for = "; ".join(dict.fromkeys(diagnosis.ruled_out))
        remarks.insert(0, f"No cause was found. These were looked for: {looked_for}.")
    return Explanation(
        tuple(findings),
        tuple(remarks),
        is_current=not diagnosis.clues.paused,
        within_epoch=diagnosis.leak.within_epoch,
        bounded_at=_bounded_at(diagnosis),
    )


def with_counts(explanation: Explanation, counts: Mapping[str, int]) -> Explanation:
    """Returns the explanation with the present numbers of items of its holders."""
    findings = []
    for finding in explanation.findings:
        if count := counts.get(finding.holder or ""):
            noun = "hook" if finding.kind == "hooks" else "item"
            holds = _COUNT.sub(f"` holds {text.plural(count, noun)}", finding.holds, 1)
            finding = replace(finding, holds=holds)
        findings.append(finding)
    return replace(explanation, findings=tuple(findings))


def _finding(cause: Cause, diagnosis: Diagnosis, root: Path, rank: int) -> Finding:
    leak = diagnosis.leak
    # Where new items lead to old ones, a walk charges them with both.
    if (cause.rate or 0) > MAX_SHARE * leak.rate and not leak.fragmented:
        cause = replace(cause, rate=leak.rate)
    kind, holds, fix = cause.kind, cause.description(), cause.advice()
    call, fix = cause.call or Call(None), advice.for_a_library(cause) or fix
    if cause.worker is not None:
        holds = f"In DataLoader worker {cause.worker}: {holds}"
    if isinstance(cause, HeldGrowth):
        fix = _advice_on_its_bound(cause, diagnosis.terms) or fix
        if leak.fragmented:
            kind = "fragmentation"
            holds += ": small allocations, each of which can pin the free space around it"
            fix = "Write them into one tensor allocated beforehand, or keep plain Python numbers."
    return Finding(
        kind=kind,
        file=source.shown_name(cause.place[0], root) if cause.place else None,
        line=cause.place[1] if cause.place else None,
        source=cause.source_line,
        holder=text.printable(cause.holder) if cause.holder else None,
        holds=text.printable(holds),
        fix=text.printable(fix),
        share=_share(cause, leak),
        rank=rank,
        package=call.package,
        version=call.version,
        call=call.name,
        evidence=tuple(map(text.printable, _evidence(cause, diagnosis.terms, root))),
        bug_report=tuple(map(text.printable, advice.bug_report(cause))),
    )


def _evidence(cause: Cause, terms: Terms, root: Path) -> Iterator[str]:
    if cause.call:
        yield f"{advice.whose(cause.call)}."
    if cause.made_at and cause.made_at != cause.place:
        made = source.shown_line(cause.made_at, root)
        yield f"The object was made at {made} ({made.source})."
    if place := _unreached_limit(cause, terms):
        limit = source.shown_line(place, root)
        yield (
            f"{limit} ({limit.source}) may end this growth later. To see whether it does, let the "
            "loop run well past that limit, or make the limit smaller."
        )


def _unreached_limit(cause: Cause, terms: Terms) -> Place | None:
    """Returns a line that may limit a container, if the run cannot be extended to reach it."""
    if not isinstance(cause, Container) or not (cause.place and cause.items):
        return None
    if terms.steps_in_reach or cause.bound or cause.holder in terms.overran:
        return None
    limits = syntax_search.length_limits(cause.name, cause.place)
    return next(
        (one.place for one in limits if one.length is None or one.length > cause.items), None
    )


def _bounded_at(diagnosis: Diagnosis) -> float | None:
    size = 0.0
    for cause in diagnosis.causes:
        bound = cause.bound if isinstance(cause, HeldGrowth) else None
        if not bound or bound.frees_memory is False or cause.holder in diagnosis.terms.overran:
            return None
        size += bound.size
    return size or None


def _share(cause: Cause, leak: Leak) -> float | None:
    if cause.rate is None or leak.fragmented:
        return None
    return round(min(cause.rate / leak.rate, 1.0), 2)


def _advice_on_its_bound(cause: HeldGrowth, terms: Terms) -> str | None:
    """Returns why a holder's limit does not exempt it, if it has one."""
    bound = cause.bound
    if not bound or cause.holder in terms.overran:
        return None
    if bound.frees_memory is False:
        return (
            f"Filled up to its limit, {bound.limit}, it went on growing: let go of old items there."
        )
    if bound.size > terms.max_bytes:
        return advice_on_a_high_limit(bound.limit, bound.size)
    return None


def advice_on_a_high_limit(limit: str, size: float) -> str:
    return (
        f"Its limit, {limit}, lets it reach about {text.size(size)}. Lower that, "
        f"or raise {named('max_bounded_mb')} if you have the memory."
    )
