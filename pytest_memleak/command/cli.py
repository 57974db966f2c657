"""`pytest-memleak run`: speak while the job runs, and keep its report current."""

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
from .job import Job, Signals
from .journal import Status
from .watching import Command, Watch

_JSON_SECONDS = 5.0
_PAGE_SECONDS = 300.0  # it takes a second of a core
_TIME_SHARE = 0.01


def run(command: Command, json: Path | None, folder: Path | None, earlier: Path | None) -> int:
    reports, signals = _Reports(json, folder, earlier, command.settings.ignore), Signals()
    if reports.earlier:
        command = replace(command, baseline=reports.earlier.by_name().get(command.name))
    with Watch.prepared(command) as watch, signals.caught():
        commentary = _Commentary(watch, reports, announces=not command.stop)

        def meanwhile(job: Job) -> None:
            signals.pass_on(job)
            # The job must outlast any fault in reporting on it. One that lasts shows at the end.
            with suppressed(Exception):
                commentary.keep_up()

        watch.run(meanwhile, lambda: _say(["pytest-memleak: the verdict is in; ending the job."]))
        report = reports.of(watch.result())
        status = int(not report.tests[0].passed)
        lines = console.render(report, reports.earlier, sys.stderr.encoding)
        lines += github.write_summary(report, reports.earlier)
        try:
            reports.write(report, page=True, final=True)
            lines += [f"Report: {folder / 'index.html'}"] if folder else []
            lines += [f"JSON report: {json}"] if json else []
        except MemleakError as error:
            lines, status = [*lines, f"error: {error}"], status or 2
        _say(["", *lines])
    return (watch.code if watch.code >= 0 else 128 - watch.code) or status


class _Commentary:
    def __init__(self, watch: Watch, reports: "_Reports", announces: bool) -> None:
        self._watch, self._reports, self._announces = watch, reports, announces
        self._json_due = self._page_due = 0.0

    def keep_up(self) -> None:
        began = time.monotonic()
        ripe = any(state.status is Status.LEAKING for state in self._watch.states)
        news = self._announces and ripe
        if not news and began < self._json_due:
            return
        self._json_due, self._announces = began + _JSON_SECONDS, self._announces and not news
        result = self._watch.result()
        if page := news or began >= self._page_due:
            self._page_due = began + _PAGE_SECONDS
        with suppressed(MemleakError):
            self._reports.write(self._reports.of(result), page, final=False)
        if news and result.verdict == "leak":
            _say(["pytest-memleak: this job leaks. It runs on.", *console.quoted(result.message)])
        if not page:
            self._json_due = max(self._json_due, began + (time.monotonic() - began) / _TIME_SHARE)


def _say(lines: Sequence[str]) -> None:
    with suppressed(OSError):
        print(text.encodable("\n".join(lines), sys.stderr.encoding), file=sys.stderr, flush=True)


class _Reports:
    def __init__(
        self,
        json: Path | None,
        folder: Path | None,
        baseline_path: Path | None,
        ignore: Sequence[str],
    ) -> None:
        """Checks every path now, so that a bad one costs no job."""
        self._json, self._folder, self._ignore = json, folder, ignore
        self.earlier = files.read(baseline_path, "baseline") if baseline_path else None
        self._commit, self._root = repository.commit(Path.cwd()), repository.within(Path.cwd())
        for path in (*filter(None, [json]), *(folder / name for name in files.FOLDER if folder)):
            files.check_writable(path.absolute())

    def of(self, result: Result) -> Report:
        before = self.earlier.by_name() if self.earlier else {}
        result = baseline.review(before.get(result.nodeid), result, self._ignore)
        outcome = "passed" if result.passed else "failed"
        return Report.of([replace(result, outcome=outcome, root=self._root)], self._commit)

    def write(self, report: Report, page: bool, final: bool) -> None:
        if self._folder and page:
            files.write_folder(report, self.earlier, self._folder)
        (result,) = report.tests
        for path in filter(None, (self._json, self._folder and self._folder / "report.json")):
            stream = path.exists() and not path.is_file()  # such as /dev/stdout
            if final or not stream:
                files.write_json(report, path)
            # Nodes that share a disk overwrite each other's files, but for these.
            if final and result.world_size and not stream:
                files.write_json(report, path.with_stem(f"{path.stem}-rank{result.ranks[0].rank}"))
