"""`pytest-memleak run`: speaks while the job runs, and keeps its report current."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..report import console, files, github, repository
from ..report.model import Report
from ..result import Result
from ..support import text
from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import time
from ..verdict import baseline
from .journal import Status
from .processes import JobProcesses, SignalRelay
from .watcher import Command, Watcher

FAILED, BAD_INPUT = 1, 2  # exit statuses
_JSON_SECONDS = 5.0
_PAGE_SECONDS = 300.0  # Writing the page takes a second of a core.
_MAX_TIME_SHARE = 0.01  # of a core, for keeping the JSON report current
_CLIMB, _CLIMBING_HASTE = 1.2, 5  # Once memory is this many times as high, it is written sooner.


def run(command: Command, json: Path | None, folder: Path | None, earlier: Path | None) -> int:
    """Watches a command and reports on it. It returns our exit status."""
    reports, signals = ReportFiles(json, folder, earlier, command.settings.ignore), SignalRelay()
    if reports.earlier:
        reports.earlier = reports.earlier.only(lambda nodeid: nodeid == command.name)
        command = replace(command, baseline=reports.earlier.by_name().get(command.name))
    with Watcher.prepared(command) as watcher, signals.caught():
        say([_announcement(command)])
        updates = _Updates(watcher, reports, announces_a_leak=not command.stop)

        def meanwhile(job: JobProcesses) -> None:
            signals.pass_on(job)
            # The job must outlast any fault in reporting on it. One that lasts shows at the end.
            with suppressed(Exception):
                updates.write_if_due()

        watcher.run(meanwhile, lambda: say(["pytest-memleak: the verdict is in; ending the job."]))
        status = report_the_end(reports.report_of(watcher.result()), reports)
    code = watcher.exit_code
    return (code if code >= 0 else text.SHELL_SIGNAL_BASE - code) or status


def _announcement(command: Command) -> str:
    watching = f"pytest-memleak: watching the memory of {text.printable(command.name)}"
    if not command.settings.simulate:
        return f"{watching}."
    fate = "kept" if command.keeps_writes else "thrown away"
    return f"{watching} on a simulated {command.settings.simulate}. What it writes is {fate}."


def report_the_end(report: Report, reports: "ReportFiles", with_the_table: bool = True) -> int:
    (result,) = report.tests
    status = 0 if result.passed else FAILED
    if with_the_table:
        lines = console.render(report, reports.earlier, sys.stderr.encoding)
    else:
        lines = console.quoted(
            f"{text.printable(result.nodeid)}: {result.verdict}\n{result.message}"
        )
    lines += github.write_summary(report, reports.earlier)
    try:
        reports.write(report, with_page=True, is_final=True)
        lines += reports.locations()
    except MemleakError as error:
        lines.append(f"error: {error}")
        status = status or BAD_INPUT
    say(["", *lines])
    return status


def say(lines: Sequence[str]) -> None:
    with suppressed(OSError):
        print(text.encodable("\n".join(lines), sys.stderr.encoding), file=sys.stderr, flush=True)


class _Updates:
    """Rewrites the report from time to time while the job runs, and announces a leak once."""

    def __init__(self, watcher: Watcher, reports: "ReportFiles", announces_a_leak: bool) -> None:
        self._watcher, self._reports, self._may_announce = watcher, reports, announces_a_leak
        self._json_due = self._page_due = self._rested = 0.0
        self._resident = 0  # of the job, when the report was last written

    def write_if_due(self) -> None:
        began = time.monotonic()
        is_leaking = any(state.status is Status.LEAKING for state in self._watcher.states)
        has_news = self._may_announce and is_leaking
        # A job whose memory climbs may be killed at any moment, and we with it.
        has_climbed = self._watcher.resident > _CLIMB * self._resident and began > self._rested
        if not (has_news or has_climbed) and began < self._json_due:
            return
        self._json_due, self._resident = began + _JSON_SECONDS, self._watcher.resident
        self._may_announce &= not has_news
        result = self._watcher.result()
        with_page = has_news or began >= self._page_due
        if with_page:
            self._page_due = began + _PAGE_SECONDS
        with suppressed(MemleakError):
            self._reports.write(self._reports.report_of(result), with_page, is_final=False)
        if has_news and result.verdict == "leak":
            say(["pytest-memleak: this job leaks. It runs on.", *console.quoted(result.message)])
        if not with_page:
            pause = (time.monotonic() - began) / _MAX_TIME_SHARE
            self._json_due = max(self._json_due, began + pause)
            self._rested = began + pause / _CLIMBING_HASTE


class ReportFiles:
    """The files that the command line names. It checks them first, so a bad path costs no job."""

    def __init__(
        self,
        json: Path | None,
        folder: Path | None,
        baseline_path: Path | None,
        ignore: Sequence[str],
    ) -> None:
        self._json, self._folder, self._ignore = json, folder, ignore
        self.earlier = files.read(baseline_path, "baseline") if baseline_path else None
        self._commit, self._root = repository.commit(Path.cwd()), repository.within(Path.cwd())
        if json:
            files.check_writable(json.absolute())
        if folder:
            files.check_folder(folder.absolute())

    def report_of(self, result: Result) -> Report:
        before = self.earlier.by_name() if self.earlier else {}
        result = baseline.review(before.get(result.nodeid), result, self._ignore)
        outcome = "passed" if result.passed else "failed"
        return Report.of([replace(result, outcome=outcome, root=self._root)], self._commit)

    def write(self, report: Report, with_page: bool, is_final: bool) -> None:
        if self._folder and with_page:
            files.write_folder(report, self.earlier, self._folder)
        (result,) = report.tests
        for path in filter(None, (self._json, self._folder and self._folder / "report.json")):
            is_a_stream = path.exists() and not path.is_file()  # such as /dev/stdout
            if is_final or not is_a_stream:
                files.write_json(report, path)
            # Nodes that share a disk overwrite each other's files, but not these.
            if is_final and result.world_size and not is_a_stream:
                files.write_json(report, path.with_stem(f"{path.stem}-rank{result.ranks[0].rank}"))

    def locations(self) -> list[str]:
        lines = [f"Report: {self._folder / 'index.html'}"] if self._folder else []
        return [*lines, f"JSON report: {self._json}"] if self._json else lines
