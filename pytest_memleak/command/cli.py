"""`pytest-memleak run`: speak while the job runs, and keep its report current."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from .. import text
from ..errors import MemleakError
from ..report import baseline, console, files, github, repository
from ..report.model import Report
from ..result import Result
from ..unpatched import time
from .job import Job, Signals
from .watching import Command, Watch

_JSON_SECONDS = 5.0
_PAGE_SECONDS = 300.0  # it takes a second of a core
_TIME_SHARE = 0.01


def run(
    command: Command, json: Path | None, folder: Path | None, baseline_path: Path | None
) -> int:
    reports = _Reports(json, folder, baseline_path, command.settings.ignore)
    signals = Signals()
    with Watch.prepared(command) as watch, signals.caught():
        announced = False
        json_due = page_due = 0.0

        def meanwhile(job: Job) -> None:
            nonlocal announced, json_due, page_due
            signals.pass_on(job)
            began = time.monotonic()
            ripe = (
                s.diagnosed or not command.settings.diagnose_seconds
                for s in watch.states
                if s.established
            )
            news = not announced and not command.stop and any(ripe)
            if news or began >= json_due:
                result = watch.result()
                page = news or began >= page_due
                with contextlib.suppress(MemleakError):  # the last write reports it
                    reports.write(result, page)
                if news and result.verdict == "leak":
                    _say(
                        [
                            "pytest-memleak: this job leaks. It runs on.",
                            *console.quoted(result.message),
                        ]
                    )
                announced |= news
                page_due = began + _PAGE_SECONDS if page else page_due
                json_due = began + max(
                    _JSON_SECONDS, (time.monotonic() - began) / _TIME_SHARE * (not page)
                )

        stopping = ["pytest-memleak: the verdict is in, so the job is sent SIGTERM."]
        watch.run(lambda job: _harmless(meanwhile, job), lambda: _say(stopping))
        report, problem = reports.of(watch.result()), []
        try:
            reports.write(report.tests[0], page=True, final=True)
        except MemleakError as error:
            problem = [f"error: {error}"]
        written = [f"Report: {folder / 'index.html'}"] if folder else []
        written += [f"JSON report: {json}"] if json else []
        summary = github.write_summary(report, reports.earlier)
        _say(
            [
                "",
                *console.render(report, reports.earlier, sys.stderr.encoding),
                *summary,
                *(problem or written),
            ]
        )
    own = watch.code if watch.code >= 0 else 128 - watch.code
    return own or (2 if problem and report.tests[0].passed else int(not report.tests[0].passed))


def _harmless(action: Callable[[Job], None], job: Job) -> None:
    """The job must outlast any fault in reporting on it. One that lasts shows at the end."""
    with contextlib.suppress(Exception):
        action(job)


def _say(lines: Sequence[str]) -> None:
    with contextlib.suppress(OSError):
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
        before = {test.nodeid: test for test in self.earlier.tests} if self.earlier else {}
        result = baseline.review(before.get(result.nodeid), result, self._ignore)
        outcome = "passed" if result.passed else "failed"
        return Report.of([replace(result, outcome=outcome, root=self._root)], self._commit)

    def write(self, result: Result, page: bool, final: bool = False) -> None:
        report = self.of(result)
        # A stream such as /dev/stdout gets only the last report.
        json = (
            self._json
            if final or not (self._json and self._json.exists()) or self._json.is_file()
            else None
        )
        paths = [*filter(None, (json, self._folder and self._folder / "report.json"))]
        if result.world_size:  # nodes that share a disk overwrite each other's, but for these
            paths += [
                path.with_stem(f"{path.stem}-rank{result.ranks[0].rank}")
                for path in paths
                if path.suffix
            ]
        if self._folder and page:
            files.write_folder(report, self.earlier, self._folder)
        for path in paths:
            files.write_json(report, path)
