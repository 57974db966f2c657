"""Collect the results of a run, and hand them to the reports at its end."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

import pytest

from ..report import files, github, repository, table
from ..report.model import Report
from ..result import Result
from ..support import text
from ..support.errors import MemleakError
from . import options, records
from .termination import Termination

_LISTED = 20


def install(config: pytest.Config) -> None:
    """Check every path now, so that a bad one costs no test run."""
    option, here = config.option, config.invocation_params.dir
    try:
        earlier = None
        if option.memleak_baseline is not None:
            earlier = files.read(here / os.path.expanduser(option.memleak_baseline), "baseline")
            config.stash[options.BASELINE] = earlier.by_name()
        if hasattr(config, "workerinput") or not options.writes_reports():
            return
        if option.collectonly or option.help:
            return  # nothing will be measured, and the last report should stay
        reporter = Reporter(config, earlier)
    except MemleakError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(reporter, "memleak-reporter")


class Reporter:
    def __init__(self, config: pytest.Config, earlier: Report | None) -> None:
        option, here = config.option, config.invocation_params.dir
        self._config, self._earlier = config, earlier
        self._results: dict[str, Result] = {}
        self._report = Report(())
        self._said: list[str] = []
        self._shown = False
        self._termination = Termination()
        self._json = option.memleak_json and here / os.path.expanduser(option.memleak_json)
        self._folder = option.memleak_report and here / os.path.expanduser(option.memleak_dir)
        if self._json:
            files.check_writable(self._json)
        for name in files.FOLDER if self._folder else ():
            files.check_writable(self._folder / name)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = records.attached(report)
        known = self._results.get(report.nodeid)
        # An error in teardown follows from, or comes second to, one in the test.
        if result and not (report.when == "teardown" and known and known.outcome == "failed"):
            self._results[report.nodeid] = result

    def pytest_sessionstart(self) -> None:
        self._termination.catch()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._termination.defer()
        if self._config.option.memleak_all:
            self._count_measured(session)
        if not (self._results or self._json or self._folder):
            return
        root = self._config.rootpath
        within = repository.within(root)
        results = (replace(result, root=within) for result in self._results.values())
        self._report = Report.of(results, repository.commit(root))
        try:
            if self._json:
                files.write_json(self._report, self._json)
                self._said.append(f"JSON report: {self._json}")
            if self._folder:
                files.write_folder(self._report, self._earlier, self._folder)
                self._said.append(f"Report: {self._folder / 'index.html'}")
        except MemleakError as error:
            self._said.append(f"ERROR: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        self._said += github.write_summary(self._report, self._earlier)

    def _count_measured(self, session: pytest.Session) -> None:
        results = self._results.values()
        measured = sum(result.verdict not in ("skipped", "error") for result in results)
        left = [r for r in results if (r.verdict, r.outcome) == ("skipped", "passed")]
        self._said.append(f"--memleak-all: {measured:,} measured, {len(left):,} skipped.")
        self._said += (text.printable(f"  {r.nodeid}: {r.message:.200}") for r in left[:_LISTED])
        if not measured:
            self._said.append("ERROR: nothing was measured.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._shown = True
        lines = []
        if self._folder or self._earlier:
            width = self._config.get_terminal_writer().fullwidth
            lines += table.render(self._report, self._earlier, width, sys.stdout.encoding)
        if lines:
            terminalreporter.section("memory")
        lines += github.commands(self._report, self._config.rootpath)
        for line in (*lines, *self._said):
            terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        # In pytest 8.4 and 9.0, --no-summary skips that hook.
        if terminal and self._said and not self._shown:
            self.pytest_terminal_summary(terminal)
        self._termination.release()
