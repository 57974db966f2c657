"""Shows health checks as warnings, and makes the one check that concerns markers."""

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
from . import options, records

_MARKER_UNUSED = "marker-unused"


def warn(check: Check, file: str, line: int) -> None:
    message = f"{check} Silence it with ignore=['{check.name}']."
    try:
        warnings.warn_explicit(message, MemleakWarning, file, line)
    except MemleakWarning as warning:  # -W error must not turn a warning into a verdict.
        warnings.showwarning(warning, MemleakWarning, file, line)


def warn_of_unused_markers(items: Sequence[pytest.Item]) -> None:
    """Warns of each class or module that has the marker, but no test that measures anything."""
    for node in dict.fromkeys(node for item in items for node in item.listchain()[:-1]):
        if not isinstance(node, pytest.Collector):
            continue
        if options.has_own_marker(node) and not _may_measure(node):
            _warn_of_an_unused_marker(node)


def _may_measure(node: pytest.Item | pytest.Collector) -> bool:
    if isinstance(node, pytest.Item):
        return options.is_memory_test(node)
    children = node.stash.get(options.COLLECTED, None)
    return children is None or any(map(_may_measure, children))


def _warn_of_an_unused_marker(node: pytest.Item | pytest.Collector) -> None:
    settings = Settings()
    with suppressed(MemleakError):  # A bad marker is unused all the same.
        settings = options.resolve(node)
    if _MARKER_UNUSED in settings.ignore:
        return
    check = Check(
        _MARKER_UNUSED,
        f"{text.printable(node.nodeid)} has the memleak marker, but none of its tests "
        "measures anything: on a class or module the marker only sets defaults. Put it on "
        "each test, or give the tests the memleak fixture.",
    )
    line = node.reportinfo()[1] if isinstance(node, pytest.Class) else None
    warn(check, str(node.path), (line or 0) + 1)
    if settings.fails_on(check.name):
        result = gated(Result("", "pass", checks=(check,), settings=settings.to_json()))
        node.config.pluginmanager.register(_UnusedMarkerFailure(node, result))


class _UnusedMarkerFailure:
    """A plugin that fails the tests under an unused marker, as `fail_on` has asked."""

    def __init__(self, node: pytest.Item | pytest.Collector, result: Result) -> None:
        self._node, self._result = node, result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        must_fail = call.when == "call" and not call.excinfo and self._node in item.listchain()
        if must_fail:
            records.fail_afterwards(call, self._result.message)
        report = yield
        if must_fail:
            records.attach(report, replace(self._result, nodeid=item.nodeid), item.nodeid)
        return report
