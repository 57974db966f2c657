"""Fail a test when a PyTorch step leaks host or CUDA memory.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import measure
    from .plugin.fixture import Memleak
    from .report.frames import load_history, load_report
    from .result import Result
    from .support.errors import MemleakError, MemleakWarning

__all__ = [
    "Memleak",
    "MemleakError",
    "MemleakWarning",
    "Result",
    "load_history",
    "load_report",
    "measure",
]

# pytest imports this package at every start, so each name is loaded on first use.
_HOMES = {
    "Memleak": ".plugin.fixture",
    "MemleakError": ".support.errors",
    "MemleakWarning": ".support.errors",
    "Result": ".result",
    "load_history": ".report.frames",
    "load_report": ".report.frames",
    "measure": ".api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
