"""The inside of a rank: a pytest run of one test, which leaves all reporting to its launcher."""

from __future__ import annotations

import faulthandler
import io
import multiprocessing
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from ..compat import pytest_private
from ..isolation.status import Status
from ..probes import heap, process
from ..support import unpatched
from ..support.debug import suppressed
from ..support.unpatched import os
from . import options, records
from .job import OUTPUT_MARK, STACK_SIGNAL, Job, Outbox, events, names_of, parameters_of

_OPTIONS_OFF = {
    # Distribution and debuggers
    **dict.fromkeys(("numprocesses", "maxprocesses", "debug", "pastebin")),
    **dict.fromkeys(("distload", "looponfail", "usepdb", "trace", "pyargs"), False),
    "dist": "no",
    # The cache, and selection by it
    **dict.fromkeys(("cacheclear", "lf", "failedfirst", "newfirst", "stepwise"), False),
    **dict.fromkeys(("stepwise_skip", "stepwise_reset", "testmon"), False),
    # Reports, of pytest and of common plugins
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "allure_report_dir")),
    "json_report": False,
    "no_summary": True,
}
# These run once, in the launcher, when it replays what happened here.
_REPLAYED_HOOKS = (
    *("pytest_runtest_logstart", "pytest_runtest_logreport", "pytest_runtest_logfinish"),
    *("pytest_warning_recorded", "pytest_terminal_summary"),
)


def main(folder: Path) -> int:
    job = Job.load(folder)
    os.environ.update(job.environment)
    os.chdir(job.directory)
    sys.path[:] = job.sys_path
    sys.argv[:] = ["pytest", *job.arguments]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # Forked ranks would all draw the same numbers. Python's own `random` reseeds itself.
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if job.environment.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(1)
    # Workers that are killed leave their sockets in the server's folder, which is removed. It is
    # no deeper than multiprocessing's own, since a socket's path is limited to about 100 bytes.
    vars(multiprocessing.current_process())["_config"]["tempdir"] = str(folder.parents[1])

    # Packages that the server imported cannot have their assertions rewritten any more.
    arguments = list(job.arguments)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end:end] = ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
    return int(pytest.main(arguments, plugins=[Rank(job, folder), *job.plugins]))


class Rank:
    __name__ = options.RANK_PLUGIN  # the name that pytest registers it under

    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.folder = job, folder
        self.status = Status(folder / "status")
        self.start_bytes, self.start_live = process.quick_sample()[1], heap.live_bytes()
        self.alone = False  # it gave up waiting for the other ranks
        self.superseded = False  # pytest-rerunfailures wants another attempt
        self._rerun = self._torn_down = False
        self._item: pytest.Item | None = None
        self._outbox = Outbox(folder)
        self._stacks = open(folder / "stacks", "w")  # noqa: SIM115 - for as long as the process
        self._warned: set[tuple[object, ...]] = set()
        if STACK_SIGNAL:
            faulthandler.register(STACK_SIGNAL, self._stacks)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early = vars(early_config.known_args_namespace)
        early.update(numprocesses=None, distload=False, dist="no")
        early.update(cov_report={"": None}, cov_fail_under=0)  # pytest-cov: measure, and no more
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        option = vars(config.option)
        option.update({name: off for name, off in _OPTIONS_OFF.items() if name in option})
        option.update(self.job.options, tx=[], basetemp=self.job.basetemp)
        if "log_file" in option and (option["log_file"] or config.getini("log_file")):
            option["log_file"] = str(self.folder / "log")
        config.args = [self.job.path]
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = self._config = session.config
        faulthandler.enable(self._stacks)
        for name in ("lfplugin", "nfplugin"):
            if plugin := config.pluginmanager.get_plugin(name):
                config.pluginmanager.unregister(plugin)
        # Captured output goes to files with names, so that the launcher finds it after a crash.
        for stream in ("out", "err") if getattr(config.option, "capture", "") == "fd" else ():
            file = self._outbox.capture_file(f"captured-std{stream}")
            pytest_private.capture_into(config, stream, *file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._outbox.post("problem", f"could not collect the test:\n{report.longreprtext}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        found = [item for item in items if names_of(item) == self.job.names][:1]
        yield
        items[:] = found  # whatever a plugin that shards or reorders makes of one file
        if found and parameters_of(found[0]) == self.job.parameters:
            self._item = found[0]
            if not options.is_memory_test(self._item):
                self._item.stash[options.UNMARKED] = True
            return
        items.clear()
        if not events(self.folder, "problem"):
            problem = (
                f"found {'other parameters under' if found else 'no test with'} this id. Its "
                "parameters differ from process to process, as random or set-ordered ones do: "
                "sort or seed them, or set isolate=False."
            )
            self._outbox.post("problem", problem)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        for hook in filter(None, (getattr(session.config.hook, n, None) for n in _REPLAYED_HOOKS)):
            for other in hook.get_hookimpls():
                if other.plugin is not self and other.plugin_name != "logging-plugin":
                    pytest_private.remove_from_hook(hook, other.plugin)
        self._outbox.post("begin")
        self._mark_output()
        try:
            return (yield)
        finally:
            self._mark_output()

    def _mark_output(self) -> None:
        with suppressed(OSError, ValueError):
            sys.stdout.flush()
        for name in ("stdout", "stderr"):
            with unpatched.io.open(self.folder / name, "ab") as file:
                file.write(OUTPUT_MARK)

    def pytest_runtest_logstart(self) -> None:
        self.superseded = self._rerun
        if hasattr(self._item, "execution_count") and not self.superseded:
            vars(self._item)["execution_count"] = self.job.attempt

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rerun |= str(report.outcome) == "rerun"
        self._torn_down = report.when == "teardown"
        if not self.superseded:
            output = [(title, *self._outbox.store(said)) for title, said in report.sections]
            self._outbox.post("report", [records.pack(self._config, report), output])

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        kind = warning_message.category
        fields = (
            *(str(warning_message.message), kind.__module__, kind.__name__),
            *(warning_message.filename, warning_message.lineno),
        )
        if when == "runtest" and fields not in self._warned and len(self._warned) < 1000:
            self._warned.add(fields)
            self._outbox.post("warning", fields)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._outbox.post("exit", [excinfo.value.msg, excinfo.value.returncode])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._torn_down:
            self._outbox.post("alone" if self.alone else "done")
