"""Measure a step without pytest."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .distributed.devices import check_cuda
from .measurement.measurement import A_CALL, Context, Run, Workload
from .result import Result
from .settings import merge, parse
from .steps.refusals import as_step
from .support.errors import MemleakError
from .support.keywords import REPORT_FOLDER


def measure(step: Callable[[], object], **keywords: Any) -> Result:
    """Call `step` repeatedly in this process and return the result, whatever the verdict.

    Takes the marker's keywords, except those that start processes. An exception in the step
    is passed on, with a note that gives the step's number.
    """
    layer = parse(keywords)
    for name in ("ranks", "isolate", "max_peak_host_mb"):
        if layer.get(name):
            raise MemleakError(f"{name} needs a fresh process, which only the marker can start")
    settings = merge(layer, {"isolate": False})
    check_cuda(settings)
    name = getattr(as_step(step), "__qualname__", type(step).__name__)
    run = Run(
        settings,
        Context(name, artifacts=Path(REPORT_FOLDER).absolute()),
        Workload(A_CALL, {"step": step}),
    )
    try:
        late_error = run.drive(step)
    except Exception as error:
        run.end(error)
        raise
    except BaseException:
        run.abandon()
        raise
    return run.end(late_error)
