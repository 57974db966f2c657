"""Collects the results of a pytest run, and writes its reports at the end."""

from __future__ import annotations

import atexit
import signal
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from ..report import files, github, repository, table
from ..report.model import Report
from ..result import Result
from ..support import text
from ..support.errors import MemleakError
from ..support.unpatched import os
from . import options, records, selection

# Under --memleak-all, the summary lists this many unmeasured tests. The JSON report has them all.
_MAX_LISTED = 20


def install(config: pytest.Config) -> None:
    """Reads the baseline, and registers a `Reporter` if this process is the one that reports.

    It raises MemleakError for a path that cannot be used, so that a bad one costs no test run.
    """
    option, baseline = config.option, None
    if option.memleak_baseline is not None:
        baseline = files.read(_path(config, option.memleak_baseline), "baseline")
        config.stash[options.BASELINE] = baseline.by_name()
    is_xdist_worker = hasattr(config, "workerinput")
    runs_no_test = option.collectonly or option.help  # The last report should then stay.
    if options.writes_reports() and not is_xdist_worker and not runs_no_test:
        config.pluginmanager.register(Reporter(config, baseline), "memleak-reporter")


def _path(config: pytest.Config, given: str) -> Path:
    return config.invocation_params.dir / os.path.expanduser(given)


class Reporter:
    """Takes each test's result from its pytest report, and writes them all at the end."""

    def __init__(self, config: pytest.Config, baseline: Report | None) -> None:
        option = config.option
        self._config, self._baseline = config, baseline
        self._results: dict[str, Result] = {}
        self._deselected: set[str] = set()
        self._report = Report(())
        self._closing_lines: list[str] = []
        self._has_printed = False
        self._sigterm = _SigtermHandler()
        self._json = _path(config, option.memleak_json) if option.memleak_json else None
        self._folder = _path(config, option.memleak_dir) if option.memleak_report else None
        if self._json:
            files.check_writable(self._json)
        if self._folder:
            files.check_folder(self._folder)

    def pytest_sessionstart(self) -> None:
        self._sigterm.install()

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected.update(item.nodeid for item in items if options.is_memory_test(item))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = records.attached(report)
        known = self._results.get(report.nodeid)
        # An error in teardown follows from a failure of the test, or matters less than that.
        follows_a_failure = report.when == "teardown" and known and known.outcome == "failed"
        if result and not follows_a_failure:
            self._results[report.nodeid] = result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._sigterm.stop_interrupting()
        if self._config.option.memleak_all:
            self._count_measured(session)
        if not (self._results or self._json or self._folder):
            return
        if self._baseline:  # What this run has left out is not gone.
            was_due = selection.due(session, self._deselected)
            self._baseline = self._baseline.only(
                lambda name: name in self._results or was_due(name)
            )
        root = self._config.rootpath
        within = repository.within(root)
        results = (replace(result, root=within) for result in self._results.values())
        self._report = Report.of(results, repository.commit(root))
        try:
            self._write_files()
        except MemleakError as error:
            self._closing_lines.append(f"ERROR: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        self._closing_lines += github.write_summary(self._report, self._baseline)

    def _write_files(self) -> None:
        if self._json:
            files.write_json(self._report, self._json)
            self._closing_lines.append(f"JSON report: {self._json}")
        if self._folder:
            files.write_folder(self._report, self._baseline, self._folder)
            self._closing_lines.append(f"Report: {self._folder / 'index.html'}")

    def _count_measured(self, session: pytest.Session) -> None:
        """Says which tests --memleak-all could not measure, and fails a run that measured none."""
        results, lines = self._results.values(), self._closing_lines
        measured = sum(result.verdict not in ("skipped", "error") for result in results)
        skipped = [r for r in results if (r.verdict, r.outcome) == ("skipped", "passed")]
        share = f"{measured / max(len(results), 1):.0%} of {text.plural(len(results), 'test')}"
        lines.append(
            f"--memleak-all: {measured:,} measured, {len(skipped):,} skipped. That is {share}."
        )
        for result in skipped[:_MAX_LISTED]:
            lines.append(text.printable(f"  {result.nodeid}: {result.message:.200}"))
        if not measured:
            lines.append("ERROR: nothing was measured.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._has_printed = True
        lines = []
        if self._folder or self._baseline:
            width = self._config.get_terminal_writer().fullwidth
            lines += table.render(self._report, self._baseline, width, sys.stdout.encoding)
        if lines:
            terminalreporter.section("memory")
        lines += github.commands(self._report, self._config.rootpath)
        for line in (*lines, *self._closing_lines):
            terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        # In pytest 8.4 and 9.0, --no-summary skips the hook above.
        if terminal and self._closing_lines and not self._has_printed:
            self.pytest_terminal_summary(terminal)
        self._sigterm.uninstall()


class _SigtermHandler:
    """Makes SIGTERM end a run as Ctrl-C does, so that the finished tests are still reported.

    Once the reports are being written, the signal is only noted. In both cases the process dies of
    it at its exit, as the sender expects. A second signal kills at once.
    """

    def __init__(self) -> None:
        self._interrupts = True
        self._received = False
        self._pid = os.getpid()

    def install(self) -> None:
        """Takes the signal, unless somebody else already handles it."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)
            if hasattr(os, "register_at_fork"):  # A test's children must end as they do without us.
                os.register_at_fork(after_in_child=self._restore_default)

    def stop_interrupting(self) -> None:
        self._interrupts = False

    def uninstall(self) -> None:
        self._restore_default()
        if self._received:
            atexit.register(_die_of_sigterm)

    def _restore_default(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, *_: object) -> None:
        self._restore_default()
        if os.getpid() != self._pid:  # This is a child, in the moment before its fork hook runs.
            signal.raise_signal(signal.SIGTERM)
        self._received = True
        if self._interrupts:
            raise KeyboardInterrupt("SIGTERM")


def _die_of_sigterm() -> None:
    sys.stdout.flush()
    signal.raise_signal(signal.SIGTERM)
