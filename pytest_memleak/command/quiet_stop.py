"""Keeps torchrun from reporting a crash when it is we who end the job."""

import sys
from types import TracebackType

from ..support.unpatched import os

MARK = "stopping"  # a file in the job's folder
LAUNCHER = "torch.distributed.launcher.api"
_LOGGERS = ("multiprocessing.api", "agent.server.api")  # of torch.distributed.elastic


def install(folder: str, launcher: object) -> None:
    import logging

    usual_hook = sys.excepthook

    def goes_on(record: object = None) -> bool:
        return not os.path.exists(f"{folder}/{MARK}")

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if goes_on():
            usual_hook(kind, error, trace)

    sys.excepthook = report
    for name in _LOGGERS:
        logging.getLogger(f"torch.distributed.elastic.{name}").addFilter(goes_on)
