"""Measure a step without pytest."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import MemleakError
from .keywords import REPORT_FOLDER
from .lazy import as_step
from .ranks.devices import check_cuda
from .result import Result
from .run.run import A_CALL, Run, Surroundings, Work
from .settings import merge, parse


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
        Surroundings(name, artifacts=Path(REPORT_FOLDER).absolute()),
        Work(A_CALL, {"step": step}),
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
