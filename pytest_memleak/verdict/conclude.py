"""Makes one rank's report of its recording. Every way in, and a killed job, ends here."""

from dataclasses import replace

from ..recording import Ending, Recording
from ..result import RankResult
from ..settings import Settings
from ..support import debug
from . import (
    health,
    host_limit,
    ongoing,
    out_of_memory,
    peak_findings,
    phase_report,
    phase_rules,
    summary,
)
from .decide import Decision, decide, late_growth
from .rank_report import RankReport
from .rules import Judgement

_NO_DIAGNOSIS = "No diagnosis of this growth was finished."


def conclude(
    recording: Recording, settings: Settings, baseline: RankResult | None = None, died: bool = False
) -> RankReport:
    """Returns the verdict with its figures, findings and health checks.

    If the rate is worse than that of `baseline`, the findings are kept for the comparison. `died`
    says that the process did not end in order, so that a few steps may be all there is to judge.
    """
    decision = final_decision(recording, settings, died)
    report = _beyond_the_trend(_of_the_trend(decision, baseline), decision, died)
    if recording.out_of_memory:
        report = out_of_memory.explain(recording.out_of_memory, decision, report)
    result = report.result
    debug.log(f"rank {result.rank} concludes {result.verdict} after {result.steps} steps")
    findings = tuple(replace(finding, rank=result.rank) for finding in report.findings)
    return replace(report, findings=findings, phases=phase_report.rows(recording))


def _of_the_trend(decision: Decision, baseline: RankResult | None) -> RankReport:
    shapes, recording = decision.shapes, decision.shapes.recording
    result = replace(summary.rank_result(decision), step_peak=recording.step_peak)
    explanation = recording.explanation
    current = explanation.findings if explanation.is_current else ()
    report = RankReport(result, (), tuple(health.of_rank(shapes)), recording.totals)
    if result.verdict == "over_peak":
        return replace(report, findings=peak_findings.of(result))
    if result.verdict == "leak":
        findings = phase_report.findings(shapes, decision.signal, current)
        is_missing = shapes.settings.diagnose_seconds > 0 and not explanation.is_current
        remarks = explanation.remarks or ((_NO_DIAGNOSIS,) if is_missing else ())
        if not findings:
            remarks = phase_report.remarks_on_garbage(shapes, decision.signal) or remarks
        # What a diagnosis could not find is beside the point once an inventory has found it.
        return replace(report, findings=findings, remarks=remarks if findings == current else ())
    if decision.judgement is Judgement.UNDER:
        checks = health.within_epoch(shapes, recording.step_is, explanation.findings)
        has_regressed = not explanation.within_epoch and ongoing.suspect(decision, baseline)
        findings = current if has_regressed else ()
        return replace(report, findings=findings, checks=(*report.checks, *checks))
    return report


def _beyond_the_trend(report: RankReport, decision: Decision, died: bool) -> RankReport:
    """Judges the phases of a watched job, and the limit of its machine."""
    result, shapes = report.result, decision.shapes
    leak = phase_rules.first_leak(shapes)
    if result.verdict == "leak":
        if over := host_limit.bound_will_not_fit(result, shapes, decision.signal):
            return replace(report, result=over)
        if leak and leak.rate and not leak.is_in_doubt:  # It says in which phase the growth is.
            result = replace(result, message=f"{result.message}\n  {leak.lines[0]}")
        findings = report.findings or (leak.findings if leak else ())
        remarks = report.remarks if findings == report.findings else ()
        return replace(report, result=result, findings=findings, remarks=remarks)
    # The notes of a pass, such as that growth has levelled off, do not hold for a failure.
    unjudged = replace(result, notes=summary.figures(shapes).notes)
    if leak:
        findings = leak.findings or phase_report.findings(
            shapes, leak.signal, () if leak.rate else shapes.recording.explanation.findings
        )
        checks = tuple(health.of_rank(shapes))
        failed = phase_report.failed(unjudged, shapes, leak)
        return replace(report, result=failed, findings=findings, checks=checks)
    if result.verdict not in ("pass", "inconclusive"):
        return report
    if over := host_limit.exceeded(unjudged, shapes):
        return replace(report, result=over)
    if buffer := host_limit.buffer_will_not_fit(unjudged, shapes):
        return replace(report, result=buffer[0], findings=buffer[1])
    notes = (*(() if died else phase_report.notes_on_a_pass(shapes)), *result.notes)
    return replace(report, result=replace(result, notes=notes))


def final_decision(recording: Recording, settings: Settings, died: bool = False) -> Decision:
    """Judges a recording that has no ending as if its loop had ended at its last sample."""
    if recording.ending is Ending.NONE:
        recording = recording.as_if_over()
    decision = decide(phase_report.with_allowed_holders(recording), settings)
    if died and decision.judgement is Judgement.TOO_FEW:
        # A job that leaked fast enough may have died of it within a few steps.
        return late_growth(decision.shapes) or decision
    return decision


def has_failed(recording: Recording, settings: Settings, baseline: RankResult | None) -> bool:
    """Returns True unless the rank passes, both by its budgets and against the baseline's rate."""
    decision = final_decision(recording, settings)
    has_regressed = ongoing.suspect(decision, baseline) is not None
    return has_regressed or conclude(recording, settings).result.verdict != "pass"
