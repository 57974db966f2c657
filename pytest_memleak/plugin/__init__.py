"""The pytest plugin. This is what happens to one test, and in which module.

1. It is collected. `options` says whether it is a memory test, and with which settings. If the run
   has one, the hooks of `runner` are registered.
2. `runner` decides where it runs. By default `isolated` starts a fresh process for it, or one for
   each of its ranks. In each, `rank` runs pytest on that one test, and `runner` takes it from
   there. With isolate=False, in a debugger and under torchrun, it stays in pytest's own process.
3. It is measured. An `attempt` lasts from its set-up to its teardown, and gives it the `fixture`.
   A test that has only the marker gets its body repeated by `repeating`. Meanwhile `capture` keeps
   pytest's captured output out of the numbers, and `progress` shows how far it has come.
4. It is judged. The fixture fails it, and the attempt sees to it that nothing swallows that
   failure. With several ranks, `multirank` gives all of them the same outcome. Health checks become
   warnings in `checks`.
5. It is reported. `records` attaches the result to pytest's own report, which takes it back to the
   launcher, or to xdist's controller. There `reporter` collects the results and writes the files.

Under --memleak-all, `unmarked` first runs any other test as usual, and then sends it the same way.

This module runs at every start of pytest, so it imports the others only once they are needed.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from ..support import debug
from ..support.errors import MemleakError
from ..support.keywords import KEYWORDS, REPORT_FOLDER
from ..support.unpatched import os  # It must be imported before a conftest can patch anything.
from . import options

if TYPE_CHECKING:
    from .fixture import Memleak

_RUNNER = "memleak-runner"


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
    add(
        "--memleak-only",
        action="store_true",
        help="run only the tests that measure memory, whether they have the marker or not",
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
    try:
        debug.check_writable()
        options.load(config)
        if _needs_a_reporter(config):
            from . import reporter

            reporter.install(config)
    except MemleakError as error:
        raise pytest.UsageError(str(error)) from None


def _needs_a_reporter(config: pytest.Config) -> bool:
    if config.pluginmanager.has_plugin(options.RANK_PLUGIN):
        return False
    on_github = bool(os.environ.get("GITHUB_STEP_SUMMARY"))
    return options.keeps_results(config) or config.option.memleak_all or on_github


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Notes what a marked class or module holds, before -k or -m can deselect any of it."""
    report = yield
    if collector.get_closest_marker("memleak"):
        collector.stash[options.COLLECTED] = list(report.result)
    return report


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.memleak_only:
        config.hook.pytest_deselected(items=[i for i in items if not options.is_memory_test(i)])
        items[:] = filter(options.is_memory_test, items)


def pytest_collection_finish(session: pytest.Session) -> None:
    config, items = session.config, session.items
    has_memory_tests = config.option.memleak_all or any(map(options.is_memory_test, items))
    if has_memory_tests and not config.pluginmanager.has_plugin(_RUNNER):
        from .runner import Runner

        config.pluginmanager.register(Runner(config), _RUNNER)
    has_marked_parents = any(
        item.parent and options.COLLECTED in item.parent.stash for item in items
    )
    if has_marked_parents and not config.option.memleak_all:
        from .checks import warn_of_unused_markers

        warn_of_unused_markers(items)


@pytest.fixture
def memleak(request: pytest.FixtureRequest) -> Memleak:
    """Run a step many times and fail the test if memory grows beyond the marker's budget."""
    runner = request.config.pluginmanager.get_plugin(_RUNNER)
    if runner is None or runner.attempt is None:
        pytest.fail(
            f"{request.node.nodeid}: name `memleak` as an argument of the test or of a fixture; "
            "getfixturevalue asks for it too late to set the test up",
            pytrace=False,
        )
    fixture: Memleak = runner.attempt.fixture
    return fixture
