"""Diagnose a leak inside a DataLoader worker, through the hook that it has had since it started."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from ..codec import decode, encode
from ..probes.workers import Board, Request
from ..result import Finding
from ..unpatched import json, time
from .case import Case, Search


def inquire(dataset: Any, request: Request, board: Board) -> Iterator[None]:
    """The worker's side, where one fetch is a step."""
    from .inquiry import diagnose

    rate, seconds, fetches = request
    case = Case("live", rate, seconds, {"dataset": dataset}, {"heap": rate}, thaw=gc.unfreeze)
    case.steps_left = min(500 * 10**6 / rate, fetches)
    case.root = None
    yield from diagnose(case)
    info = get_worker_info()
    where = f"In DataLoader worker {info.id if info else 0}: "
    findings = [replace(finding, holds=where + finding.holds) for finding in case.findings[:3]]
    board.post(json.dumps(encode(tuple(findings))).encode())


def find(case: Case, rate: float) -> Search:
    """The parent's side: keep stepping, so that the workers keep fetching, until one answers."""
    board = Board.current
    if board is None or not board.workers():
        case.notes.append(
            "The growth is in a child process that cannot be looked into: only DataLoader workers "
            "started during the test can. With num_workers=0 the line would be named."
        )
        return
    fetches = case.cycle / board.workers() - 1 if case.cycle and case.within_epoch else math.inf
    board.request(Request(rate, case.deadline - time.monotonic(), fetches))
    try:
        while not board.mail():
            yield from case.advance(1)
    finally:
        board.request()
    for entry in json.loads(board.mail()):
        found = decode(Finding, entry)
        place = (found.file, found.line) if found.file and found.line else None
        share = rate * (found.share or 0) or None
        case.add(found.kind, place, found.holds, found.fix, holder=found.holder, rate=share)
    case.ruled_out.append("a holder or a native leak in the DataLoader workers")
