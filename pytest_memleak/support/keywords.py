"""The names that a start of pytest needs, kept apart from their validation, which it does not."""

from collections.abc import Iterable

from .errors import MemleakError

REPORT_FOLDER = "memleak-report"

KEYWORDS = {
    "max_mb_per_1k": "growth budget in MB per 1,000 steps, host and CUDA",
    "max_host_mb_per_1k": "growth budget for host memory alone",
    "max_cuda_mb_per_1k": "growth budget for each CUDA device alone",
    "max_peak_host_mb": "highest host memory of a rank, in MB",
    "max_peak_cuda_mb": "highest CUDA memory of a rank on one device, in MB",
    "steps": "run exactly this many measured steps",
    "warmup": "run exactly this many unmeasured steps first",
    "min_steps": "least length of an adaptive run",
    "max_steps": "greatest length of an adaptive run",
    "period": "steps per epoch, evaluation or checkpoint",
    "max_seconds": "time a run may take past its least length",
    "isolate": "run the test in a fresh process",
    "ranks": "run the test in this many processes with a process group",
    "device": "auto, cpu, cuda, or one device per rank",
    "backend": "gloo or nccl",
    "timeout": "seconds a fresh process may go without finishing a step",
    "diagnose_seconds": "time for naming the culprit after a failure",
    "ignore": "names of health checks to silence",
    "look_ahead": "find what the step will do later, such as an evaluation, and cover it",
    "max_bounded_mb": "growth that is shown to end within this much passes",
    "allow": "patterns of holders whose growth is known and accepted",
    "fail_on": "names of health checks that fail the test, or all",
    "compare": "compare with the baseline; false accepts a change",
}


def pairs(given: Iterable[str], option: str) -> dict[str, str]:
    keywords = {}
    for pair in given:
        name, equals, value = pair.partition("=")
        if not equals:
            raise MemleakError(f"{option} takes KEY=VALUE, not {pair!r}")
        keywords[name.strip()] = value
    return keywords
