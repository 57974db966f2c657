"""Starting ranks, merging very many of them, and rendering very many tests."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from pytest_memleak import measure
from pytest_memleak.distributed.link import Link
from pytest_memleak.report import files, table
from pytest_memleak.report.model import Report
from pytest_memleak.support.codec import encode
from pytest_memleak.verdict.merge import merge
from pytest_memleak.verdict.rank_report import RankReport

from .common import run, show


class Simulated(Link):
    """Rank 0 of 1,024, with the others' payloads already in the store."""

    def __init__(self, rank):
        self.stored = [json.dumps(encode(RankReport(replace(rank, rank=n)))) for n in range(1024)]

    def exchange(self, name, payload, reduce):
        return json.loads(json.dumps(reduce([json.loads(text) for text in self.stored])))


def render(tests):
    """Seconds for all reports, and the page's size in MB."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        report = Report.of(tests, None)
        table.render(report, None, 80, "utf-8")
        files.write_folder(report, None, Path(folder))
        return time.perf_counter() - began, Path(folder, "index.html").stat().st_size / 1e6


def main():
    figures = run("start").figures
    show("CPU seconds of a rank until its first DDP step", median(figures["cpu"]), most=1)
    sooner = median(figures["spawn"]) / median(figures["ours"])
    show("  times sooner than torch.multiprocessing.spawn", sooner, least=4)

    kept = []
    leak = measure(lambda: kept.append([bytes(500 + len(kept) % 7) for _ in range(20)]))
    link = Simulated(leak.ranks[0])
    began = time.perf_counter()
    merged = link.gather(RankReport(leak.ranks[0]), lambda given: merge(leak, given, ()))
    render([merged])
    show("merging and reporting 1,024 ranks, s", time.perf_counter() - began, most=5)

    def tests(count):  # each with samples of its own, which would otherwise compress to nothing
        for n in range(count):
            signals = tuple(
                replace(s, values=tuple(v + hash((n, v)) % 10**5 for v in s.values))
                for s in leak.ranks[0].signals
            )
            yield replace(
                leak, nodeid=f"test_{n}", ranks=(replace(leak.ranks[0], signals=signals),)
            )

    seconds, size = render(list(tests(500)))
    show("rendering 500 tests, s", seconds, most=10)
    show("  the page, MB", size, most=10)
    seconds, size = render(list(tests(5000)))
    show("rendering 5,000 tests, s", seconds, most=100)
    show("  the page, MB", size, most=100)
