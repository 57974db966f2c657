"""Show health checks as warnings, and make the one that concerns markers."""

import warnings
from collections.abc import Generator, Sequence
from dataclasses import replace

import pytest

from ..result import Check, Result
from ..settings import Settings
from ..support import text
from ..support.debug import suppressed
from ..support.errors import MemleakError, MemleakWarning
from ..verdict.gate import gated
from . import options, outcome, records
from .options import COLLECTED, is_memory_test


def warn(check: Check, file: str, line: int) -> None:
    message = f"[{check.name}] {check.message} Silence it with ignore=['{check.name}']."
    try:
        warnings.warn_explicit(message, MemleakWarning, file, line)
    except MemleakWarning as warning:  # -W error must not turn a warning into a verdict
        warnings.showwarning(warning, MemleakWarning, file, line)


def warn_of_unused_markers(items: Sequence[pytest.Item]) -> None:
    for node in dict.fromkeys(node for item in items for node in item.listchain()[:-1]):
        marked = any(mark.name == "memleak" for mark in node.own_markers)
        if not marked or not isinstance(node, pytest.Collector) or _may_measure(node):
            continue
        settings = Settings()
        with suppressed(MemleakError):  # a bad marker is unused all the same
            settings = options.resolve(node)
        if "marker-unused" in settings.ignore:
            continue
        message = (
            f"{text.printable(node.nodeid)} has the memleak marker, but none of its tests "
            "measures anything: on a class or module the marker only sets defaults. Put it on "
            "each test, or give the tests the memleak fixture."
        )
        line = node.reportinfo()[1] if isinstance(node, pytest.Class) else None
        warn(check := Check("marker-unused", message), str(node.path), (line or 0) + 1)
        if settings.fails_on(check.name):
            base = Result("", "pass", checks=(check,), settings=settings.to_json())
            node.config.pluginmanager.register(_Unhealthy(node, gated(base)))


class _Unhealthy:
    """Fails the tests under an unused marker."""

    def __init__(self, node: pytest.Collector, result: Result) -> None:
        self._node, self._result = node, result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        due = call.when == "call" and not call.excinfo and self._node in item.listchain()
        if due:
            outcome.enforce(call, self._result, None, [])
        report = yield
        if due:
            records.attach(report, replace(self._result, nodeid=item.nodeid), item.nodeid)
        return report


def _may_measure(node: pytest.Item | pytest.Collector) -> bool:
    if isinstance(node, pytest.Item):
        return is_memory_test(node)
    return COLLECTED not in node.stash or any(map(_may_measure, node.stash[COLLECTED]))
