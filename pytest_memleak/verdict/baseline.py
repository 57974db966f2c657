"""Compare results with those of an earlier run."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..result import Check, RankResult, Result, StepPeak
from ..support import text
from . import peak_findings
from .gate import gated
from .merge import finding_lines

WORSE_RATE_MB = 1.0
WORSE_PEAK_MB = 10.0
WORSE_SHARE = 0.10
_NOISY_PEAK_MB = 100.0
_SPREADS = 2
_SIDES = {"host": "Host", "cuda": "CUDA"}
_NO_DIAGNOSIS = "No line was found. A `max_mb_per_1k` under the new rate gives a leak's diagnosis."
_NO_LINE_ROSE = (
    "No line of the traced step was found to need more. Look at what the test builds or loads "
    "before its steps, and at what it does seldom."
)
_HOW_TO_ACCEPT = (
    "  To accept this change, set compare=False until the baseline has it. The budgets still hold."
)

# Settings that change what is measured, or for how long.
_SETTINGS = (
    *("steps", "warmup", "min_steps", "max_steps", "period", "isolate", "ranks", "device"),
    *("backend", "max_mb_per_1k", "max_host_mb_per_1k", "max_cuda_mb_per_1k"),
)
# Whether these are loaded depends on which other tests were collected.
_SOMETIMES_LOADED = ("transformers", "lightning", "accelerate")


class Regression(NamedTuple):
    figure: str  # "rate" or "peak"
    rank: int
    said: str


def review(before: Result | None, now: Result, ignore: Collection[str] = ()) -> Result:
    """`now`, failed if it passed its budget but is worse than `before`, or is unhealthy."""
    return gated(_compared(before, now, ignore))


def is_compared(test: Result) -> bool:
    return test.settings.get("compare") is not False


def _compared(before: Result | None, now: Result, ignore: Collection[str]) -> Result:
    if not (before and before.ranks and now.ranks) or not is_compared(now):
        return now
    checks = [check for check in now.checks if check.name != "baseline-differs"]
    if (differing := list(differences(before, now))) and "baseline-differs" not in ignore:
        message = (
            f"The baseline was measured differently ({'; '.join(differing)}), so a change may "
            "not be the code's doing. Record a new baseline the way this run was made."
        )
        checks.append(Check("baseline-differs", message))
    now = replace(now, checks=tuple(checks))
    within = now.verdict in ("pass", "unhealthy")
    worse = list(regressions(before, now)) if within and before.verdict != "error" else []
    if not worse:
        return now
    findings, hints = now.findings, list[str]()
    for _, rank, _ in [one for one in worse if one.figure == "peak"][:1]:
        old, new = (next(r for r in test.ranks if r.rank == rank) for test in (before, now))
        findings += peak_findings.of(new, old)
        traced = old.step_peak and new.step_peak
        hints += [_NO_LINE_ROSE] * bool(traced and findings == now.findings)
        hints += _parts_that_rose(old, new)
    lines = [one.said for one in worse[:8]] + hints
    lines += [f"The baseline is of commit {before.commit!s:.12}."] * bool(before.commit)
    lines += [text.step_sentence(now.step_is)] * bool(now.step_is)
    lines += [_NO_DIAGNOSIS] * (worse[0].figure == "rate" and not now.findings)
    details = [*(f"  {line}" for line in lines[1:]), *finding_lines(findings), "", _HOW_TO_ACCEPT]
    message = "\n".join(map(text.printable, [lines[0], *details]))
    outcome = now.outcome and "failed"
    return replace(now, verdict="regression", message=message, outcome=outcome, findings=findings)


def _parts_that_rose(old: RankResult, new: RankResult) -> list[str]:
    risen = [
        f"{part} {text.number(old.breakdown_mb[part])} MB before, {text.number(mb)} now"
        for part, mb in new.breakdown_mb.items()
        if mb - old.breakdown_mb.get(part, mb) > WORSE_PEAK_MB / 2
    ]
    return [f"Of the peak: {'; '.join(risen)}."] * bool(risen)


def differences(before: Result, now: Result) -> Iterator[str]:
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


def regressions(before: Result, now: Result) -> Iterator[Regression]:
    earlier = {rank.rank: rank for rank in before.ranks}
    for new in now.ranks:
        if not (old := earlier.get(new.rank)):
            continue
        for side, (was, rate) in worse_rates(old, new).items():
            said = (
                f"{_SIDES[side]} memory on rank {new.rank} grows more than in the baseline: "
                f"{text.number(was)} MB per 1,000 steps before, {text.number(rate)} now."
            )
            yield Regression("rate", new.rank, said)
        # In fresh processes only: a shared one's peak includes what earlier tests left.
        for subject, was, peak in _peaks(old, new) if before.isolated and now.isolated else ():
            figures = f"{text.number(was)} MB before, {text.number(peak)} now"
            said = f"{subject} than in the baseline: {figures}."
            yield Regression("peak", new.rank, said)


def worse_rates(old: RankResult, new: RankResult) -> dict[str, tuple[float, float]]:
    """Live bytes only: resident memory depends on the heap that earlier work left behind."""
    worse = {}
    for side in _SIDES:
        was, now = (getattr(rank, f"{side}_mb_per_1k") for rank in (old, new))
        then, here = (rank.signal(getattr(rank, f"{side}_signal")) for rank in (old, new))
        if was is None or now is None or here is None or here.low is None:
            continue
        high = then.high if then and then.high is not None else was
        if now - max(was, 0) > max(WORSE_RATE_MB, WORSE_SHARE * was) and here.low > high:
            worse[side] = was, now
    return worse


def highest_alike(peak: StepPeak) -> float:
    """In MB, what a step may need without being worse than this one."""
    return peak.high_mb + _margin(peak.high_mb)


def _margin(mb: float) -> float:
    return max(WORSE_PEAK_MB, WORSE_SHARE * mb)


def _peaks(old: RankResult, new: RankResult) -> Iterator[tuple[str, float, float]]:
    then, here, who = old.step_peak, new.step_peak, f"memory on rank {new.rank} peaks higher"
    was, now, margin = old.peak_host_mb, new.peak_host_mb, _margin(old.peak_host_mb or 0)
    if then and here and then.side == here.side == "host":
        # Steps that differ among themselves must be worse by more than they differ.
        spread = max(peak.high_mb - peak.low_mb for peak in (then, here))
        if here.low_mb > highest_alike(then) + _SPREADS * spread:
            yield f"A step on rank {new.rank} needs more host memory", then.high_mb, here.low_mb
            return
        # What the server had imported before the fork moves one of these, but never both.
        kept = (then.kept_mb or 0, here.kept_mb or 0)
        if min(kept[1] - kept[0], (here.live_mb or 0) - (then.live_mb or 0)) > _margin(kept[0]):
            yield f"Rank {new.rank} keeps more host memory between steps", *kept
            return
        # The whole run's peak is left with what comes seldom. It includes freed blocks that malloc
        # fails to use again, of which one run may have none and the next ten.
        idle = max((here.idle_mb or 0) - (then.idle_mb or 0), 0)
        margin = max(margin, _NOISY_PEAK_MB, 2 * then.high_mb) + idle
    imported = max((new.start_host_mb or 0) - (old.start_host_mb or 0), 0)
    if was and now and now - imported - was > margin:
        yield f"Host {who}", was, now
    if (was := old.peak_cuda_mb) and (now := new.peak_cuda_mb) and now - was > _margin(was):
        yield f"CUDA {who}", was, now
