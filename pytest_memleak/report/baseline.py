"""Compare results with those of an earlier run."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from .. import text
from ..result import Check, RankResult, Result
from ..verdict.gate import gated
from .model import Report

WORSE_RATE_MB = 1.0
WORSE_PEAK_MB = 10.0
WORSE_SHARE = 0.10

# Settings that change what is measured, or for how long.
_SETTINGS = (
    *("steps", "warmup", "min_steps", "max_steps", "period", "isolate", "ranks", "device"),
    *("backend", "max_mb_per_1k", "max_host_mb_per_1k", "max_cuda_mb_per_1k"),
)
# Whether these are loaded depends on which other tests were collected.
_SOMETIMES_LOADED = ("transformers", "lightning", "accelerate")


def review(before: Result | None, now: Result, ignore: Collection[str] = ()) -> Result:
    """`now`, failed if it passed its budget but is worse than `before`, or is unhealthy."""
    return gated(_compared(before, now, ignore))


def _compared(before: Result | None, now: Result, ignore: Collection[str]) -> Result:
    if before is None or not before.ranks or not now.ranks:
        return now
    checks = [check for check in now.checks if check.name != "baseline-differs"]
    if (differing := list(_differences(before, now))) and "baseline-differs" not in ignore:
        message = (
            f"The baseline was measured differently ({'; '.join(differing)}), so a change may "
            "not be the code's doing. Record a new baseline the way this run was made."
        )
        checks.append(Check("baseline-differs", message))
    now = replace(now, checks=tuple(checks))
    within = now.verdict in ("pass", "unhealthy")
    worse = list(_regressions(before, now)) if within and before.verdict != "error" else []
    if not worse:
        return now
    hint = "To find the line, set a budget under the new rate with --memleak-set max_mb_per_1k=..."
    lines = [*worse[:8], *[hint] * any("1,000 steps" in line for line in worse)]
    lines += [text.step_sentence(now.step_is)] * bool(now.step_is)
    outcome = now.outcome and "failed"
    return replace(now, verdict="regression", message="\n  ".join(lines), outcome=outcome)


def changes(report: Report, earlier: Report | None) -> dict[str, list[str]]:
    now, then = ({test.nodeid for test in r.tests} for r in (report, earlier or report))
    return {"New": sorted(now - then), "Removed or not run": sorted(then - now)}


def _differences(before: Result, now: Result) -> Iterator[str]:
    then, here = before.environment, now.environment
    for name in sorted(then.keys() | here.keys()) if then else ():
        partly_known = name in _SOMETIMES_LOADED and not (name in then and name in here)
        if then.get(name) != here.get(name) and not partly_known:
            yield f"{name} was {then.get(name)}, is {here.get(name)}"
    if before.step_is and now.step_is and before.step_is != now.step_is:
        yield f"a step was {before.step_is}, is {now.step_is}"
    for name in _SETTINGS if before.settings else ():
        if before.settings.get(name) != now.settings.get(name):
            yield f"{name} was {before.settings.get(name)}, is {now.settings.get(name)}"


def _regressions(before: Result, now: Result) -> Iterator[str]:
    earlier = {rank.rank: rank for rank in before.ranks}
    for new in now.ranks:
        if old := earlier.get(new.rank):
            yield from _rates(old, new)
            yield from _peaks(old, new, before.isolated and now.isolated)


def _rates(old: RankResult, new: RankResult) -> Iterator[str]:
    """Live bytes only: resident memory depends on the heap that earlier work left behind."""
    for side, field in (("Host", "host"), ("CUDA", "cuda")):
        was, now = (getattr(rank, f"{field}_mb_per_1k") for rank in (old, new))
        then, here = (rank.signal(getattr(rank, f"{field}_signal")) for rank in (old, new))
        if was is None or now is None or here is None or here.low is None:
            continue
        high = then.high if then and then.high is not None else was
        worse = now - max(was, 0) > max(WORSE_RATE_MB, WORSE_SHARE * was)
        if worse and here.low > high:
            yield (
                f"{side} memory on rank {new.rank} grows more than in the baseline: "
                f"{text.number(was)} MB per 1,000 steps before, {text.number(now)} now."
            )


def _peaks(old: RankResult, new: RankResult, isolated: bool) -> Iterator[str]:
    """In fresh processes only: a shared one's peak includes what earlier tests left."""
    # What the server had imported before the fork depends on the rest of the suite.
    imported = (new.start_host_mb or 0) - (old.start_host_mb or 0)
    for side, was, now, discount in (
        ("Host", old.peak_host_mb, new.peak_host_mb, max(imported, 0)),
        ("CUDA", old.peak_cuda_mb, new.peak_cuda_mb, 0),
    ):
        if (
            isolated
            and was
            and now
            and now - discount - was > max(WORSE_PEAK_MB, WORSE_SHARE * was)
        ):
            yield (
                f"{side} memory on rank {new.rank} peaks higher than in the baseline: "
                f"{text.number(was)} MB before, {text.number(now)} now."
            )
