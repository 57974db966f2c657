"""Merges what each rank measured into one result."""

import glob
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from ..result import Check, Finding, RankResult, Result, severity
from ..support import text
from ..support.keywords import setting
from . import health
from .rank_report import RankReport

# In a large job only the worst ranks, and rank 0, keep their samples.
RANKS_WITH_SAMPLES = 8
# More findings than this would bury the first, which is the most likely.
FINDINGS = 3


def merge(
    base: Result,
    given: Sequence[RankReport | None],
    ignore: Collection[str],
    groups: Iterable[Sequence[RankReport]] | None = None,
) -> Result:
    """Fills `base` from each rank's report, which is None for a rank that gave none.

    The worst rank gives the verdict and the message. The checks that `ignore` names are dropped.
    `groups` are the ranks that belong to one job, if not all do.
    """
    reports = [
        report or RankReport(RankResult(rank, message=f"Rank {rank} measured nothing."))
        for rank, report in enumerate(given)
    ]
    # The first rank to raise is the root cause: the others were only cut short by it.
    worst_first = sorted(reports, key=lambda r: (r.fault or math.inf, severity(r.result)))
    worst = worst_first[0].result
    ranks = [report.result for report in reports]
    with_samples = {0, *(report.result.rank for report in worst_first[:RANKS_WITH_SAMPLES])}
    shown = [report for report in reports if report.result.rank in with_samples]
    forecasts = [rank.forecast for rank in ranks if rank.forecast]
    findings = _findings(worst_first)
    checks = _checks(worst_first, [reports] if groups is None else groups)
    details = _details(worst_first[0], ranks, findings, base.step_is)
    return replace(
        base,
        verdict=worst.verdict,
        confirmed=any(rank.confirmed for rank in ranks if rank.verdict == worst.verdict),
        steps=max(rank.steps for rank in ranks),
        host_mb_per_1k=_highest(rank.host_mb_per_1k for rank in ranks),
        cuda_mb_per_1k=_highest(rank.cuda_mb_per_1k for rank in ranks),
        peak_host_mb=_highest(rank.peak_host_mb for rank in ranks),
        peak_cuda_mb=_highest(rank.peak_cuda_mb for rank in ranks),
        message=worst.message and "\n".join([worst.message, *map(text.printable, details)]),
        ranks=tuple(r if r.rank in with_samples else r.without_samples() for r in ranks),
        findings=findings,
        checks=tuple(check for check in checks if check.name not in ignore),
        phases=tuple(phase for report in shown for phase in report.phases) or base.phases,
        timeline=tuple(track for report in shown for track in report.timeline) or base.timeline,
        forecast=min(forecasts, key=lambda forecast: forecast.steps_left or 0, default=None),
        out_of_memory=worst_first[0].out_of_memory or base.out_of_memory,
    )


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _findings(worst_first: Sequence[RankReport]) -> tuple[Finding, ...]:
    """Returns the first few, of which no two have the same line and holder."""
    leaks = worst_first[0].result.verdict == "leak"
    distinct: dict[object, Finding] = {}
    for report in worst_first:
        if leaks and report.result.verdict == "over_peak":
            continue  # what makes one rank's peak is no cause of another's leak
        for finding in report.findings:
            distinct.setdefault((finding.file, finding.line, finding.holder), finding)
    return tuple(distinct.values())[:FINDINGS]


def _checks(
    worst_first: Sequence[RankReport], groups: Iterable[Sequence[RankReport]]
) -> Iterator[Check]:
    """Yields each check of a rank once, in the worst rank's words, and then those of the groups."""
    by_name = {check.name: check for report in reversed(worst_first) for check in report.checks}
    yield from by_name.values()
    for group in groups:
        yield from health.of_group(group)


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    """Yields the lines that show findings in a message: the place, what is held, and the fix."""
    for finding in findings:
        yield ""
        indent = "  "
        if finding.file:
            yield f"  {finding.file}:{finding.line}   {finding.source}"
            indent = "    "
        share = f" ({finding.share:.0%} of the growth)" if finding.share else ""
        yield f"{indent}{finding.holds}{share}."
        yield from (f"    {sentence}" for sentence in (*finding.evidence, finding.fix) if sentence)
        yield from (f"      {line}" for line in finding.bug_report)


def _details(
    report: RankReport, ranks: Sequence[RankResult], findings: Sequence[Finding], step_is: str
) -> Iterator[str]:
    """Yields the lines that follow the message of the worst rank, whose report is given."""
    worst = report.result
    if step_is:
        yield f"  {text.step_sentence(step_is)}"
    if alike := [r.rank for r in ranks if r.verdict == worst.verdict and r.rank != worst.rank]:
        yield f"  The same verdict on {text.rank_list(alike)}."
    if passed := [r.rank for r in ranks if r.verdict == "pass"]:
        yield f"  Within the budget: {text.rank_list(passed)}."
    yield from (f"  {note}" for note in worst.notes)
    yield from finding_lines(findings)
    if worst.verdict == "leak" and (patterns := _allow_patterns(findings)):
        value = patterns[0] if len(patterns) == 1 else patterns
        yield from ("", f"  To accept this growth and no other: {setting('allow', value)}")
    if report.remarks:
        yield ""
        yield from (f"  {remark}" for remark in report.remarks)


def _allow_patterns(findings: Sequence[Finding]) -> list[str]:
    """Returns patterns that match the holders. Without one, the first finding's source serves."""
    if not findings:
        return []
    first, *others = findings
    names = dict.fromkeys([first.holder or first.source, *(other.holder for other in others)])
    return [glob.escape(name) if "*" in name or "?" in name else name for name in names if name]
