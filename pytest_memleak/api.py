"""Measures a step without pytest."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .distributed.devices import check_cuda
from .measurement.finish import finish
from .measurement.inputs import A_CALL, Context, Policy, Workload
from .measurement.measurement import Measurement
from .recording import Loop
from .result import Result
from .settings import merge, parse
from .steps import loops
from .support import debug
from .support.errors import MemleakError
from .support.keywords import REPORT_FOLDER


def measure(step: Callable[[], object], **keywords: Any) -> Result:
    """Call `step` repeatedly in this process and return the result, whatever the verdict.

    Takes the marker's keywords, except those that start processes. An exception in the step
    is passed on, with a note that gives the step's number.
    """
    layer = parse(keywords)
    for name in ("ranks", "isolate", "max_peak_host_mb", "simulate"):
        if layer.get(name):
            raise MemleakError(f"{name} needs a fresh process, which only the marker can start")
    settings = merge(layer, {"isolate": False})
    check_cuda(settings)
    debug.check_writable()
    name = getattr(loops.as_step(step), "__qualname__", type(step).__name__)
    measurement = Measurement(
        settings,
        Policy.for_a_test(Loop.OURS, settings),
        Context(name, artifacts=Path(REPORT_FOLDER).absolute()),
        Workload(A_CALL, {"step": step}, step=step),
    )
    try:
        incidental_error = loops.call_repeatedly(measurement)
    except Exception as error:
        finish(measurement, error)
        raise
    except BaseException:
        measurement.close()
        raise
    return finish(measurement, incidental_error)
