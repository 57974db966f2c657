"""Ends a measurement in a test or in `measure()`, and merges the ranks' results into one."""

import contextlib
from dataclasses import replace

from ..result import RankResult, Result
from ..support import text
from ..support.unpatched import time
from ..verdict.conclude import conclude, has_failed
from ..verdict.merge import finding_lines, merge
from ..verdict.rank_report import RankReport
from .measurement import Measurement, Stage

_WHY_IT_WENT_ON = (
    "The run had gone on to cover something that the code does later. If the step cannot be "
    "taken that often, lower `max_steps`."
)


def is_incidental(measurement: Measurement, error: BaseException) -> bool:
    """Returns True if `error` came in a step that was taken only to explain a failure.

    The failure then stands, and the error is a remark under it.
    """
    if not (measurement.sampling_has_ended and isinstance(error, Exception)):
        return False
    measurement.end()  # This settles which growth the diagnosis has exempted so far.
    return has_failed(measurement.recording(), measurement.settings, measurement.context.baseline)


def finish(measurement: Measurement, error: BaseException | None = None) -> Result:
    """Closes the measurement, and returns the result that all ranks share.

    An `error` that ended the loop gets a note that says in which step it was raised.
    """
    context, settings = measurement.context, measurement.settings
    with contextlib.closing(measurement):
        if error is None or is_incidental(measurement, error):
            measurement.end()
            report = _with_remark(_report(measurement), error)
        else:
            context.link.fault()
            measurement.end(error)
            report = _report_of_an_error(measurement, error)
        base = Result(
            context.name,
            "error",
            isolated=context.fresh,
            seconds=round(time.monotonic() - measurement.began, 3),
            settings=settings.to_json(),
            environment=measurement.environment(),
            step_is=measurement.workload.step_is,
        )
    return context.link.gather(
        report, lambda reports: context.review(merge(base, reports, settings.ignore))
    )


def _report(measurement: Measurement) -> RankReport:
    context = measurement.context
    if measurement.stage is Stage.NEW:
        report = RankReport(RankResult(context.link.rank))
    else:
        recording, track = measurement.recording(), measurement.workload.track
        report = conclude(recording, measurement.settings, context.baseline)
        if track and len(track.times):
            report = replace(report, timeline=(track.shown(recording.setup.began),))
    if measurement.steps:
        return report
    nothing = (
        f"Nothing was measured on rank {context.link.rank}: {measurement.workload.why_no_steps}"
    )
    return replace(report, result=replace(report.result, message=nothing))


def _with_remark(report: RankReport, error: BaseException | None) -> RankReport:
    if error is None:
        return report
    remark = f"The diagnosis ended early, as a further step raised {error!r:.200}."
    return replace(report, remarks=(*report.remarks, remark))


def _report_of_an_error(measurement: Measurement, error: BaseException) -> RankReport:
    link = measurement.context.link
    recording = None if measurement.stage is Stage.NEW else measurement.recording()
    if recording and recording.out_of_memory:
        report = replace(conclude(recording, measurement.settings), checks=())
        head = f"{report.result.message}\n  {text.step_sentence(recording.step_is)}"
        note = "\n".join([head, *finding_lines(report.findings)])
    else:
        where = f"step {measurement.steps + 1:,}"
        on_rank = f" on rank {link.rank}" if link.world_size > 1 else ""
        note = f"Raised in {where} of the memory test{on_rank}."
        if measurement.only_looks_ahead:
            note += f" {_WHY_IT_WENT_ON}"
        message = text.printable(f"{type(error).__name__} in {where}{on_rank}: {error!s:.300}")
        if link.why_cut:
            note = message = link.why_cut
        result = _report(measurement).result
        report = RankReport(replace(result, verdict="error", confirmed=False, message=message))
    # Python 3.10 has no add_note, but pytest shows the attribute there too.
    vars(error).setdefault("__notes__", []).append(note)
    return replace(report, fault=None if link.why_cut else link.fault_number)
