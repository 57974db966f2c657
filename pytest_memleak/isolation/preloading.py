"""Finds the libraries that a server can import once for all its ranks.

An import may start a thread, open a connection or use CUDA, none of which survives a fork. So each
library is first imported in a child that is thrown away.
"""

import importlib
import itertools
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

import psutil

from ..support import debug
from ..support.debug import suppressed

_MOST_TRIALS = 4  # Each imports the harmless libraries again.


def harmless(
    modules: Sequence[str], tests: Collection[str], has_an_obstacle: Callable[[], object]
) -> list[str]:
    """Returns the modules that may be imported. None of them imports one of the `tests`."""
    packages = [list(group) for _, group in itertools.groupby(sorted(modules), _package_of)]
    passed = 0
    for trials in range(1, _MOST_TRIALS + 1):
        passed = _count_harmless(packages, tests, has_an_obstacle)
        if passed == len(packages) or trials == _MOST_TRIALS:
            break
        refused, *_ = packages.pop(passed)
        debug.log(f"each rank imports {refused} itself, since that has side effects")
    chosen = set(itertools.chain.from_iterable(packages[:passed]))
    return [name for name in modules if name in chosen]


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _count_harmless(
    packages: list[list[str]], tests: Collection[str], has_an_obstacle: Callable[[], object]
) -> int:
    """Returns how many of the packages, from the first on, could be imported without effect."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _import_each(
            packages, writing, lambda: has_an_obstacle() or any(map(sys.modules.get, tests))
        )
    os.close(writing)
    with os.fdopen(reading, "rb") as answers:
        count = len(answers.read())
    os.waitpid(child, 0)
    return count


def _import_each(
    packages: list[list[str]], answers: int, has_harmed: Callable[[], object]
) -> NoReturn:
    try:
        process = psutil.Process()
        before = _resources(process)
        for top, *submodules in packages:
            importlib.import_module(top)
            for name in submodules:
                with suppressed(ImportError):  # It is an alias, or was made at run time.
                    importlib.import_module(name)
            if has_harmed() or _resources(process) != before:
                break
            os.write(answers, b".")
        for child in process.children(recursive=True):
            child.kill()
    finally:
        os._exit(0)


def _resources(process: psutil.Process) -> tuple[object, ...]:
    return process.num_threads(), process.num_fds(), process.children(), os.getcwd()
