"""Has a DataLoader worker diagnose itself, through the hook that it has had since it started."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import signals as s
from ..compat.torch_private import loaded
from ..probes.workers import Request, SharedPage
from ..support.unpatched import os
from . import causes
from .diagnosis import CannotTell, Diagnosis, FurtherSteps, Leak, SearchBudget

_SHARE_OF_TIME = 0.75  # for the worker, so that what it has found by then still arrives
_MAX_BYTES = 500_000_000  # that a worker may leak meanwhile
_MAX_CAUSES = 3  # in its answer
_NEARLY_ALL = 0.8  # With this share of the leak in children, this process is not searched.


def rate_in_children(leak: Leak) -> float:
    rate = leak.rate_of(s.CHILDREN)
    return max(rate, leak.rate) if leak.signal == s.CHILDREN_RESIDENT else rate


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Takes steps, so that the workers keep fetching, until one of them answers."""
    page, leak, budget = SharedPage.current, diagnosis.leak, diagnosis.budget
    if page is None or not page.workers():
        raise CannotTell("no worker has our hook")
    fetches = leak.cycle / page.workers() - 1 if leak.within_epoch else math.inf
    page.request(Request(rate_in_children(leak), _SHARE_OF_TIME * budget.seconds_left(), fetches))
    asker = os.getpid()
    try:
        while not page.mail():
            yield from budget.advance(1)
    finally:
        if (
            os.getpid() == asker
        ):  # A worker that is forked meanwhile closes its copy of this search.
            page.request(Request())
    for cause in causes.from_json(page.mail()):
        diagnosis.add(cause)


def leave_children(diagnosis: Diagnosis) -> None:
    """Says how to look into a child that is no worker, and stops if the leak is all theirs."""
    if not diagnosis.causes:
        diagnosis.remarks.append(
            "No line was found in the child process that grows. Only DataLoader workers that start "
            "during the test can be looked into. Watch any other program by itself, with "
            "`pytest-memleak run --step MODULE:FUNCTION -- COMMAND`."
        )
    if rate_in_children(diagnosis.leak) > _NEARLY_ALL * diagnosis.leak.rate:
        diagnosis.stop("the growth is in child processes")


def requested_diagnosis(dataset: Any, request: Request, may_experiment: bool) -> Diagnosis:
    """Returns the diagnosis that `find` has asked this worker for."""
    leak = Leak(s.LIVE, request.rate, {s.HEAP: request.rate})
    budget = SearchBudget(request.seconds, min(_MAX_BYTES / request.rate, request.fetches))
    return Diagnosis(leak, budget, {"dataset": dataset}, may_experiment)


def answer(page: SharedPage, found: Sequence[causes.Cause]) -> None:
    """Sends what this worker has found to its parent."""
    worker = loaded().utils.data.get_worker_info().id
    page.post(causes.to_json(replace(cause, worker=worker) for cause in found[:_MAX_CAUSES]))
