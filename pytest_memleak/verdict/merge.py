"""Merge what each rank measured into one result."""

import glob
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from ..result import Finding, RankResult, Result, severity
from ..support import text
from . import health
from .health import RankReport

# In a large job only the worst ranks, and rank 0, keep their samples.
RANKS_WITH_SAMPLES = 8
FINDINGS = 3


def merge(
    base: Result,
    given: Sequence[RankReport | None],
    ignore: Collection[str],
    groups: Iterable[Sequence[RankReport]] | None = None,
) -> Result:
    """`groups` are the ranks that belong together, if not all do."""
    reports = [
        report or RankReport(RankResult(rank, message=f"Rank {rank} measured nothing."))
        for rank, report in enumerate(given)
    ]
    # The first rank to raise is the root cause: the others were only cut short by it.
    worst_first = sorted(reports, key=lambda r: (r.fault or math.inf, severity(r.result)))
    worst = worst_first[0].result
    ranks = [report.result for report in reports]
    with_samples = {0, *(report.result.rank for report in worst_first[:RANKS_WITH_SAMPLES])}
    checks = {c.name: c for report in reversed(worst_first) for c in report.checks}
    together = [
        c for group in ([reports] if groups is None else groups) for c in health.of_group(group)
    ]
    # What makes one rank's peak is no cause of another's leak.
    telling = (r for r in worst_first if r.result.verdict != "over_peak" or worst.verdict != "leak")
    findings = _distinct(f for report in telling for f in report.findings)
    alike = [r for r in ranks if r.verdict == worst.verdict]
    details = _details(worst_first[0], alike, ranks, findings, base.step_is)
    return replace(
        base,
        verdict=worst.verdict,
        confirmed=any(rank.confirmed for rank in alike),
        steps=max(rank.steps for rank in ranks),
        host_mb_per_1k=_highest(rank.host_mb_per_1k for rank in ranks),
        cuda_mb_per_1k=_highest(rank.cuda_mb_per_1k for rank in ranks),
        peak_host_mb=_highest(rank.peak_host_mb for rank in ranks),
        peak_cuda_mb=_highest(rank.peak_cuda_mb for rank in ranks),
        message=worst.message and "\n".join([worst.message, *map(text.printable, details)]),
        ranks=tuple(r if r.rank in with_samples else _without_samples(r) for r in ranks),
        findings=findings,
        checks=tuple(c for c in (*checks.values(), *together) if c.name not in ignore),
    )


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _without_samples(rank: RankResult) -> RankResult:
    kept = (s for s in rank.signals if s.name in (rank.host_signal, rank.cuda_signal))
    return replace(rank, signals=tuple(replace(s, steps=(), values=()) for s in kept))


def _distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.file, finding.line, finding.holder), finding)
    return tuple(first.values())[:FINDINGS]


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        yield ""
        indent = "  "
        if finding.file:
            yield f"  {finding.file}:{finding.line}   {finding.source}"
            indent = "    "
        share = f" ({finding.share:.0%} of the growth)" if finding.share else ""
        yield f"{indent}{finding.holds}{share}."
        yield f"    {finding.fix}"


def _details(
    worst: RankReport,
    alike: Sequence[RankResult],
    ranks: Sequence[RankResult],
    findings: Sequence[Finding],
    step_is: str,
) -> Iterator[str]:
    if step_is:
        yield f"  {text.step_sentence(step_is)}"
    if others := [rank.rank for rank in alike if rank.rank != worst.result.rank]:
        yield f"  The same verdict on {text.rank_list(others)}."
    if passed := [rank.rank for rank in ranks if rank.verdict == "pass"]:
        yield f"  Within the budget: {text.rank_list(passed)}."
    yield from (f"  {note}" for note in worst.result.notes)
    yield from finding_lines(findings)
    named = [f.holder or f.source for f in findings[:1]] + [f.holder for f in findings[1:]]
    if (patterns := [*filter(None, dict.fromkeys(named))]) and worst.result.verdict == "leak":
        patterns = [glob.escape(name) if {"*", "?"} & {*name} else name for name in patterns]
        pasted = patterns if patterns[1:] else patterns[0]
        yield from ("", f"  To accept this growth and no other: allow={pasted!r}")
    if worst.diagnosis:
        yield ""
        yield from (f"  {note}" for note in worst.diagnosis)
