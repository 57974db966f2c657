"""Chooses the one peak that reports show for a test, which is the one that is gated."""

from dataclasses import replace

from ..result import RankResult, Result

CUDA, STEP, KEPT, PROCESS = "cuda", "step", "kept", "process"
# The word beside a figure in a table, and what it means.
LABELS = {
    CUDA: ("GPU", "the most that torch allocated on a GPU"),
    STEP: ("step", "what a step adds to host memory"),
    KEPT: ("kept", "the host memory that is kept between steps"),
    PROCESS: ("host", "the resident memory of the process"),
}


def of_rank(rank: RankResult, kind: str) -> float | None:
    if kind in (CUDA, PROCESS):
        return rank.peak_cuda_mb if kind == CUDA else rank.peak_host_mb
    if not rank.step_peak or rank.step_peak.side != "host":
        return None
    return rank.step_peak.high_mb if kind == STEP else rank.step_peak.kept_mb


def of_test(test: Result, kind: str) -> float | None:
    """Returns the highest of its ranks."""
    if kind in (CUDA, PROCESS):
        return test.peak_cuda_mb if kind == CUDA else test.peak_host_mb
    return max((mb for rank in test.ranks if (mb := of_rank(rank, kind)) is not None), default=None)


def chosen(test: Result, before: Result | None = None, kind: str | None = None) -> Result:
    """Fills in the peak, and its change against `before`. `kind` is one that has regressed."""
    kind = kind or _gated(test, before)
    now, then = of_test(test, kind), of_test(before, kind) if before else None
    change = None if now is None or then is None else round(now - then, 3)
    return replace(test, peak_mb=now, peak_of=None if now is None else kind, peak_change_mb=change)


def completed(test: Result) -> Result:
    """Returns a result that has its peak, which that of an older release lacks."""
    return test if test.peak_of in LABELS else chosen(test)


def _gated(test: Result, before: Result | None) -> str:
    budgets = {CUDA: "max_peak_cuda_mb", PROCESS: "max_peak_host_mb"}
    limits = {kind: test.settings.get(name) for kind, name in budgets.items()}
    budgeted = {kind: mb for kind, mb in limits.items() if isinstance(mb, int | float)}
    over = [kind for kind, mb in budgeted.items() if (of_test(test, kind) or 0) > mb]
    if over or budgeted:
        return next(iter(over or budgeted))
    if test.verdict == "over_peak" or (test.out_of_memory and test.out_of_memory.side == "host"):
        return PROCESS
    if test.peak_cuda_mb is not None:
        return CUDA
    have_steps = all(of_test(one, STEP) is not None for one in (test, before or test))
    return STEP if have_steps else PROCESS
