"""Make one result of those of a job's nodes."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..recording import Totals
from ..result import RankResult, Result, severity
from ..support import codec, text
from ..verdict.health import RankReport
from ..verdict.merge import merge

_ELSEWHERE = "Not measured here"


def elsewhere(ranks: Sequence[int]) -> str:
    how = "Merge the files of all nodes with `pytest-memleak report`."
    return f"{_ELSEWHERE}: {text.rank_list(ranks)}. {how}"


def absent(rank: int, why: str = "") -> RankReport:
    return RankReport(RankResult(rank, message=f"Rank {rank} measured nothing{why}."))


def placement(totals: Totals) -> dict[str, Any]:
    """What the health checks compare across ranks. Reports get published, so it names no host."""
    kept = {
        name: getattr(totals, name) for name in ("used_group", "batches", "gpus", "visible_gpus")
    }
    return dict(codec.encode(kept), host=hashlib.sha256(totals.host.encode()).hexdigest()[:12])


def join(parts: Sequence[Result]) -> Result:
    """Of two results for one rank, the worse stands."""
    reports: dict[int, RankReport] = {}
    ranks = [(rank, part) for part in parts for rank in part.ranks if rank.signals]
    for rank, part in sorted(ranks, key=lambda pair: severity(pair[0])):
        findings = tuple(finding for finding in part.findings if finding.rank == rank.rank)
        notes = tuple(note for note in rank.notes if not note.startswith(_ELSEWHERE))
        totals = codec.decode(Totals, rank.placement)
        reports.setdefault(
            rank.rank, RankReport(replace(rank, notes=notes), findings, part.checks, totals)
        )
    size = max(part.world_size or 0 for part in parts)
    given = [
        reports.get(rank) or absent(rank, ": its node's file is missing") for rank in range(size)
    ]
    merged = merge(replace(parts[0], world_size=None), given, parts[0].settings.get("ignore") or ())
    return replace(merged, outcome="passed" if merged.passed else "failed")
