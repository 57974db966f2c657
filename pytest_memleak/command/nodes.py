"""Merges the results of a job that ran on several nodes, each with a watcher of its own."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..recording import Totals
from ..result import RankResult, Result, severity
from ..support import codec, text
from ..verdict.merge import merge
from ..verdict.rank_report import RankReport

_COMPARED_ACROSS_RANKS = ("used_group", "batches", "gpus", "visible_gpus")


def notes_on_other_nodes(ranks_here: Sequence[RankResult], world_size: int) -> list[str]:
    """Returns the note that names the ranks which a node's result lacks, if it lacks any."""
    elsewhere = sorted(set(range(world_size)) - {rank.rank for rank in ranks_here})
    if not elsewhere:
        return []
    how = "Merge the files of all nodes with `pytest-memleak report`."
    return [f"Not measured here: {text.rank_list(elsewhere)}. {how}"]


def absent(rank: int, why: str = "") -> RankReport:
    return RankReport(RankResult(rank, message=f"Rank {rank} measured nothing{why}."))


def placement(totals: Totals) -> dict[str, Any]:
    """Returns what the health checks compare. Reports get published, so the host is a digest."""
    compared = {name: getattr(totals, name) for name in _COMPARED_ACROSS_RANKS}
    return dict(codec.encode(compared), host=hashlib.sha256(totals.host.encode()).hexdigest()[:12])


def join(nodes: Sequence[Result]) -> Result:
    """Returns the whole job's result. Of two results for one rank, the worse stands."""
    measured = sorted(
        (report for node in nodes for report in _reports(node)), key=lambda r: severity(r.result)
    )
    by_rank = {report.result.rank: report for report in reversed(measured)}
    size = max(node.world_size or 0 for node in nodes)
    reports = [by_rank.get(n) or absent(n, ": its node's file is missing") for n in range(size)]
    base = replace(
        nodes[0],
        world_size=None,
        phases=tuple(phase for node in nodes for phase in node.phases),
        timeline=tuple(track for node in nodes for track in node.timeline),
        out_of_memory=next((node.out_of_memory for node in nodes if node.out_of_memory), None),
    )
    merged = merge(base, reports, base.settings.get("ignore") or ())
    return replace(merged, outcome="passed" if merged.passed else "failed")


def _reports(node: Result) -> list[RankReport]:
    outdated = notes_on_other_nodes(node.ranks, node.world_size or 0)
    return [
        RankReport(
            replace(rank, notes=tuple(note for note in rank.notes if note not in outdated)),
            tuple(finding for finding in node.findings if finding.rank == rank.rank),
            node.checks,
            codec.decode(Totals, rank.placement),
        )
        for rank in node.ranks
        if rank.signals
    ]
