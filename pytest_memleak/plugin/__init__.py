"""The pytest entry point. It runs at every start of pytest, so it imports next to nothing."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from ..support.keywords import KEYWORDS, REPORT_FOLDER
from ..support.unpatched import os  # at once, before a conftest can patch anything
from . import options
from .options import COLLECTED, is_memory_test

if TYPE_CHECKING:
    from .fixture import Memleak


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("memleak", "memory leak tests").addoption
    add(
        "--memleak-report",
        action="store_true",
        help="print a table of memory tests and write the report folder",
    )
    add(
        "--memleak-dir",
        metavar="DIR",
        default=REPORT_FOLDER,
        help="the report folder (default: %(default)s)",
    )
    add("--memleak-json", metavar="FILE", help="write the JSON report to FILE")
    add(
        "--memleak-baseline",
        metavar="FILE",
        help="also fail tests that are worse than in this earlier JSON report",
    )
    add(
        "--memleak-set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="override a keyword of the memleak marker for this run; repeatable",
    )
    add(
        "--memleak-all",
        action="store_true",
        help="also measure every test that has no marker, with its body as the step",
    )
    add("--memleak-skip", action="store_true", help="skip memory tests")
    for keyword, meaning in KEYWORDS.items():
        parser.addini(f"memleak_{keyword}", f"memory tests: {meaning}", default=None)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memleak(max_mb_per_1k=5, ranks=None, ...): fail if memory grows faster than the budget, "
        "in MB per 1,000 steps. Its keywords are the memleak_* options in `pytest --help`.",
    )
    options.load(config)
    option = config.option
    wanted = option.memleak_report or option.memleak_json or option.memleak_baseline
    if (
        wanted or option.memleak_all or os.environ.get("GITHUB_STEP_SUMMARY")
    ) and not options.in_rank(config):
        from . import reporter

        reporter.install(config)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if collector.get_closest_marker("memleak"):
        collector.stash[COLLECTED] = list(report.result)
    return report


def pytest_collection_finish(session: pytest.Session) -> None:
    manager = session.config.pluginmanager
    wanted = session.config.option.memleak_all or any(map(is_memory_test, session.items))
    if wanted and not manager.has_plugin("memleak-gate"):
        from .gate import Gate

        manager.register(Gate(session.config), "memleak-gate")
    if not session.config.option.memleak_all and any(
        COLLECTED in item.parent.stash for item in session.items if item.parent
    ):
        from .checks import warn_of_unused_markers

        warn_of_unused_markers(session.items)


@pytest.fixture
def memleak(request: pytest.FixtureRequest) -> Memleak:
    """Run a step many times and fail the test if memory grows beyond the marker's budget."""
    gate = request.config.pluginmanager.get_plugin("memleak-gate")
    if gate is None or gate.attempt is None:
        pytest.fail(
            f"{request.node.nodeid}: name `memleak` as an argument of the test or of a fixture; "
            "getfixturevalue asks for it too late to set the test up",
            pytrace=False,
        )
    fixture: Memleak = gate.attempt.fixture
    return fixture
