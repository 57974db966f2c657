"""Renders index.html, which works offline. Plotly draws a test's charts when it is opened."""

import base64
import gzip
import json
import math
from importlib import resources
from typing import Any

import jinja2

from ..result import RankResult, Result, Signal, worst_rank
from .model import Report, budget, changes, fails
from .rows import PHASE_HEADER, cell, legend, phase_rows, rows

_OPEN_AT_FIRST = 3
# All charts together get about this many points, which keeps 500 tests under 10 MB.
_POINTS = 400_000
_MIN_POINTS_OF_A_SIGNAL = 12
_MOMENTS, _NAMED_PROCESSES = 600, 12  # of a timeline
_STATE = ("parameters", "optimizer state", "DDP buckets")


def render(report: Report, earlier: Report | None) -> str:
    found = rows(report, earlier)
    signals = sum(bool(s.steps) for row in found for r in row.test.ranks for s in r.signals)
    most = max(_POINTS // max(signals, 1), _MIN_POINTS_OF_A_SIGNAL)
    charts = [
        {
            "ranks": _charts(row.test, row.before, most),
            "timeline": _timeline(row.test),
            "step": _step(row.test),
        }
        for row in found
    ]
    words = {
        "report": report,
        "earlier": earlier,
        "rows": found,
        "failed": sum(fails(row.test) for row in found),
        "changes": changes(report, earlier),
        "legend": legend(found),
        "fails": fails,
        "cell": cell,
        "phase_header": PHASE_HEADER,
        "phase_rows": phase_rows,
    }
    return page("page", charts, bool(signals) or any(row.test.timeline for row in found), words)


def page(name: str, charts: object, draws: bool, words: dict[str, Any]) -> str:
    """Renders the template of that name, with its script and the data of its charts."""

    def asset(file: str) -> str:
        return (resources.files(__package__) / file).read_text("utf-8")

    packed = gzip.compress(json.dumps(charts, separators=(",", ":")).encode(), 3, mtime=0)
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.from_string(asset(f"{name}.html")).render(
        words,
        open_at_first=_OPEN_AT_FIRST,
        charts=base64.b64encode(packed).decode(),
        style=asset("page.css"),
        script=asset("shared.js") + asset(f"{name}.js"),
        plotly=_plotly() if draws else "",
    )


def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


def _charts(test: Result, before: Result | None, most: int) -> list[dict[str, Any]]:
    earlier = {rank.rank: rank for rank in before.ranks} if before else {}
    return [
        {
            "rank": rank.rank,
            "warmup": rank.warmup,
            "signals": [
                _signal(test, rank, signal, earlier.get(rank.rank), most)
                for signal in rank.signals
                if signal.steps
            ],
        }
        for rank in test.ranks
        if any(signal.steps for signal in rank.signals)
    ]


def _step(test: Result) -> dict[str, Any] | None:
    """Returns the memory through one step of the rank that peaks highest, as layers to stack."""
    traced = [(rank, rank.step_peak) for rank in test.ranks if rank.step_peak]
    if not traced:
        return None
    rank, peak = max(traced, key=lambda pair: pair[1].high_mb)
    if not (peak.curve and (points := peak.curve.points())):
        return None
    is_its_breakdown = (peak.side == "cuda") == (rank.peak_cuda_mb is not None)
    state = {name: rank.breakdown_mb.get(name, 0) * is_its_breakdown for name in _STATE}
    state["other lasting memory"] = round(max(peak.curve.start_mb - sum(state.values()), 0), 2)
    layers = [(name, [mb] * len(points)) for name, mb in state.items()]
    moving = ("gradients", "activations", "temporaries")
    layers += zip(moving, map(list, zip(*points, strict=True)), strict=True)
    return {
        "side": "CUDA" if peak.side == "cuda" else "host",
        "rank": rank.rank,
        "layers": [layer for layer in layers if any(layer[1])],
    }


def _timeline(test: Result) -> dict[str, Any] | None:
    """Returns each process's memory at the same moments, as a stacked chart needs it."""
    import numpy as np

    tracks = [track for track in test.timeline if len(track.seconds) == len(track.resident_mb) > 0]
    if not tracks:
        return None
    seconds = np.unique(np.concatenate([track.seconds for track in tracks]))
    if len(seconds) > _MOMENTS:
        seconds = np.linspace(seconds[0], seconds[-1], _MOMENTS).round(2)
    largest = sorted(tracks, key=lambda track: -max(track.resident_mb))[:_NAMED_PROCESSES]
    sides: dict[str, dict[str, Any]] = {}
    for track in tracks:
        name = f"{track.name} ({track.pid})" if track in largest else "other processes"
        for side, values in (("resident", track.resident_mb), ("GPU", track.gpu_mb)):
            if len(values) == len(track.seconds):
                layers = sides.setdefault(side, {})
                layers[name] = layers.get(name, 0) + np.interp(seconds, track.seconds, values, 0, 0)
    rank = worst_rank(test)
    phases = (phase for phase in test.phases if rank and phase.rank == rank.rank)
    return {
        "seconds": seconds.tolist(),
        "sides": {
            side: [(name, values.round(1).tolist()) for name, values in layers.items()]
            for side, layers in sides.items()
        },
        "phases": [(phase.kind, *span) for phase in phases for span in phase.spans],
    }


def _signal(
    test: Result, rank: RankResult, signal: Signal, before: RankResult | None, most: int
) -> dict[str, Any]:
    counted = signal.unit == "count"
    allowed = (
        None if counted else budget(test, "cuda" if signal.name.startswith("cuda") else "host")
    )
    main = signal.name in (rank.host_signal, rank.cuda_signal)
    old = before.signal(signal.name) if before and main else None
    return {
        "name": signal.name,
        "counted": counted,
        "main": main,
        "points": _points(signal, most),
        "fit": None
        if signal.level is None
        else [signal.level, signal.rate, signal.low, signal.high],
        "budget": allowed if allowed != math.inf else None,
        "baseline": _points(old, most) if old and old.steps else None,
    }


def _points(signal: Signal, most: int) -> tuple[list[int], list[int]]:
    """Returns at most so many steps, and their values in KB or as counts."""
    kept: Any = range(len(signal.steps))
    if len(signal.steps) > most:
        import numpy as np

        from ..verdict.fit import thin

        kept = thin(np.array(signal.values, dtype=float), most)
    scale = 1 if signal.unit == "count" else 1000
    return [signal.steps[i] for i in kept], [round(signal.values[i] / scale) for i in kept]
