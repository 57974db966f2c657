"""Makes one rank's report of its recording. Every way in, and a killed job, ends here."""

from dataclasses import replace

from ..recording import Ending, Recording
from ..result import RankResult
from ..settings import Settings
from ..support import debug
from . import health, ongoing, out_of_memory, peak_findings, summary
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
    result = replace(summary.rank_result(decision), step_peak=recording.step_peak)
    if recording.out_of_memory:
        result = out_of_memory.explain(recording.out_of_memory, decision, result)
    debug.log(f"rank {result.rank} concludes {result.verdict} after {result.steps} steps")
    explanation = recording.explanation
    current = explanation.findings if explanation.is_current else ()
    report = RankReport(result, (), tuple(health.of_rank(decision.shapes)), recording.totals)
    if result.verdict == "over_peak":
        report = replace(report, findings=peak_findings.of(result))
    elif result.verdict == "leak":
        is_missing = settings.diagnose_seconds > 0 and not explanation.is_current
        remarks = explanation.remarks or ((_NO_DIAGNOSIS,) if is_missing else ())
        report = replace(report, findings=current, remarks=remarks)
    elif decision.judgement is Judgement.UNDER:
        checks = health.within_epoch(decision.shapes, recording.step_is, explanation.findings)
        has_regressed = not explanation.within_epoch and ongoing.suspect(decision, baseline)
        findings = current if has_regressed else ()
        report = replace(report, findings=findings, checks=(*report.checks, *checks))
    return replace(report, findings=tuple(replace(f, rank=result.rank) for f in report.findings))


def final_decision(recording: Recording, settings: Settings, died: bool = False) -> Decision:
    """Judges a recording that has no ending as if its loop had ended at its last sample."""
    if recording.ending is Ending.NONE:
        recording = recording.as_if_over()
    decision = decide(recording, settings)
    if died and decision.judgement is Judgement.TOO_FEW:
        # A job that leaked fast enough may have died of it within a few steps.
        return late_growth(decision.shapes) or decision
    return decision


def has_failed(recording: Recording, settings: Settings, baseline: RankResult | None) -> bool:
    """Returns True unless the rank passes, both by its budgets and against the baseline's rate."""
    decision = final_decision(recording, settings)
    has_regressed = ongoing.suspect(decision, baseline) is not None
    return has_regressed or summary.rank_result(decision).verdict != "pass"
