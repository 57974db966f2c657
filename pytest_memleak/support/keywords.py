"""The names that a start of pytest needs, kept apart from their validation, which it does not."""

import json
import shlex
from collections.abc import Iterable

from .errors import MemleakError

REPORT_FOLDER = "memleak-report"
# A process that runs over a simulated GPU has this variable, and once it uses that, this open file.
SIMULATION_VARIABLE, SIMULATION_FILE = "PYTEST_MEMLEAK_SIMULATION", "/memfd:simulated-gpu (deleted)"

KEYWORDS = {
    "max_mb_per_1k": "growth budget in MB per 1,000 steps, host and CUDA",
    "max_host_mb_per_1k": "growth budget for host memory alone",
    "max_cuda_mb_per_1k": "growth budget for each CUDA device alone",
    "max_peak_host_mb": "highest host memory of a rank, in MB",
    "max_peak_cuda_mb": "highest CUDA memory of a rank on one device, in MB",
    "steps": "run exactly this many measured steps",
    "warmup": "run exactly this many unmeasured steps first",
    "min_steps": "the test cannot pass before this many steps",
    "max_steps": "memory that still grows after this many steps is a leak",
    "period": "steps per epoch, evaluation or checkpoint",
    "max_seconds": "seconds for which a run may go on after min_steps",
    "isolate": "run the test in a fresh process",
    "ranks": "run the test in this many processes with a process group",
    "device": "auto, cpu, cuda, or one device per rank",
    "backend": "gloo or nccl",
    "timeout": "seconds a fresh process may go without finishing a step",
    "diagnose_seconds": "time for finding the cause after a failure",
    "ignore": "names of health checks to silence",
    "look_ahead": "find what the step will do later, such as an evaluation, and cover it",
    "max_bounded_mb": "growth that is shown to end within this much passes",
    "allow": "patterns of holders whose growth is known and accepted",
    "fail_on": "names of health checks that fail the test, or all",
    "compare": "compare with the baseline; false accepts a change",
    "rate_tolerance": "share by which a rate may exceed the baseline's, such as 0.1",
    "peak_tolerance": "share by which a peak may exceed the baseline's, such as 0.1",
    "rate_floor_mb_per_1k": "a rate that rises by less than this is no regression",
    "peak_floor_mb": "a peak that rises by less than this is no regression",
    "host_limit_mb": "memory of the machine that the job is meant for, in MB",
    "total_steps": "length of the real job, which the forecast is set against",
    "simulate": "run on a simulated GPU, such as t4 or 8xa100-80gb",
}

_is_a_command_line = False


def spell_for_the_command_line() -> None:
    """Makes the hints of this process name `--set`, since its user has no marker."""
    global _is_a_command_line
    _is_a_command_line = True


def are_spelled_for_the_command_line() -> bool:
    return _is_a_command_line


def setting(name: str, value: object) -> str:
    """Writes a keyword with its value, as the user would give it."""
    if not _is_a_command_line:
        return f"{name}={value!r}"
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    words = json.dumps(single) if isinstance(single, list) else str(single)
    return f"--set {name}={shlex.quote(words)}"


def named(name: str) -> str:
    """Writes a keyword for a hint that leaves its value to the user."""
    return f"`{name}` (`--set {name}=N`)" if _is_a_command_line else f"`{name}`"


def use(**values: object) -> str:
    """Begins a sentence that advises these values, or returns no text without any."""
    listed = " and ".join(f"`{setting(name, value)}`" for name, value in values.items())
    return listed and f"{'Add' if _is_a_command_line else 'Set'} {listed}"


def pairs(given: Iterable[str], option: str) -> dict[str, str]:
    keywords = {}
    for pair in given:
        name, equals, value = pair.partition("=")
        if not equals:
            raise MemleakError(f"{option} takes KEY=VALUE, not {pair!r}")
        keywords[name.strip()] = value
    return keywords
