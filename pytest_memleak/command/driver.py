"""Names what a process keeps that takes no steps, such as the driver of a sweep.

The watcher sees such a process grow, and leaves a request in the folder. The process answers when
it next starts another, and as it ends. One that was not asked imports nothing for this.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..compat.import_hook import after_import
from ..support.unpatched import io, json, os, read_bytes
from . import faults

_LATER_BY = 1.2  # It answers again once it has started this many times as many processes.


def request_file(folder: str, pid: int) -> str:
    return f"{folder}/grows-{pid}"


def answer_of(folder: str, pid: int) -> Any:
    """Returns the heavy containers of a process, as JSON values."""
    return json.loads(read_bytes(request_file(folder, pid)) or b"[]")


class Driver:
    """Lists the heavy containers of this process, if the watcher has asked for them."""

    def __init__(self, folder: str, is_a_rank: Callable[[], bool]) -> None:
        self._folder, self._is_a_rank = folder, is_a_rank
        self._starts, self._due_at_start, self._heaviest = 0, 0.0, 0.0
        after_import("subprocess", functools.partial(self._hook, "Popen", "__init__"))
        after_import(
            "multiprocessing.process", functools.partial(self._hook, "BaseProcess", "start")
        )

    def answer(self) -> None:
        file = request_file(self._folder, os.getpid())
        if self._is_a_rank() or not os.path.exists(file):
            return
        with faults.kept_from_the_job(self._folder):
            from pathlib import Path

            from ..phases.auditor import Auditor
            from ..support import codec
            from .journal import Instructions

            instructions = Instructions.read(self._folder)
            settings = instructions.adopted_settings()
            holders = Auditor(settings, Path(instructions.root), {}).heavy_containers()
            # As a process ends, its functions have returned and let go of what they kept.
            if (heaviest := sum(holder.total for holder in holders)) > self._heaviest:
                self._heaviest = heaviest
                with io.open(f"{file}.new", "wb") as answer:
                    answer.write(json.dumps(codec.encode(holders)).encode())
                os.replace(f"{file}.new", file)

    def _hook(self, class_name: str, method_name: str, module: ModuleType) -> None:
        owner = getattr(module, class_name)
        method = getattr(owner, method_name)

        @functools.wraps(method)
        def starts_a_process(*arguments: Any, **keywords: Any) -> Any:
            self._starts += 1
            if self._starts >= self._due_at_start and not sys.is_finalizing():
                self._due_at_start = _LATER_BY * self._starts
                self.answer()
            return method(*arguments, **keywords)

        setattr(owner, method_name, starts_a_process)
