"""Have a DataLoader worker diagnose itself, through the hook that it has had since it started."""

import math

from ..probes.workers import Request, SharedPage
from ..support.codec import decode
from ..support.unpatched import json, time
from .diagnosis import Diagnosis, Growth, Search

_SHARE = 0.75  # of the time left, so that what it has found by then still arrives


def find(case: Diagnosis, rate: float) -> Search:
    """Keep stepping, so that the workers keep fetching, until one answers."""
    page = SharedPage.current
    if page is None or not page.workers():
        return
    fetches = case.leak.cycle / page.workers() - 1 if case.leak.within_epoch else math.inf
    page.request(Request(rate, _SHARE * (case.deadline - time.monotonic()), fetches))
    try:
        while not page.mail():
            yield from case.advance(1)
    finally:
        page.request(Request())
    case.growths += decode(list[Growth], json.loads(page.mail()))
    case.ruled_out.append("worker")
