"""The inside of a fresh process: a pytest run of one test, which its launcher will report.

The run has the launcher's own arguments and plugins, so the test sees the options and fixtures that
it would have seen there. Whatever selects, distributes or reports tests is turned off.
"""

from __future__ import annotations

import enum
import faulthandler
import io
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from ..compat import pytest_private, python_private, torch_private
from ..isolation.folder import (
    OUTPUT_MARK,
    STACK_SIGNAL,
    STREAMS,
    Assignment,
    Event,
    ItemIdentity,
    Outbox,
    ProgressFile,
    RankFolder,
)
from ..probes import heap, process
from ..support import unpatched
from ..support.debug import suppressed
from ..support.unpatched import os
from . import options, records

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
# Other plugins get these hooks once, in the launcher, when it replays what happened here.
_REPLAYED_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_terminal_summary",
)
# A step may warn in other words each time, and nobody reads more warnings than this.
_MAX_WARNINGS = 1000
# A socket's whole path is limited to about 100 bytes. Under a longer TMPDIR, multiprocessing must
# choose its own folder, since newer versions of Python then find a shorter one.
_LONGEST_FOLDER_FOR_SOCKETS = 80


def main(folder: RankFolder) -> int:
    """Runs the test that is assigned in `folder`, and returns pytest's exit code."""
    assignment = folder.assignment()
    os.environ.update(assignment.environment)
    os.chdir(assignment.directory)
    sys.path[:] = assignment.sys_path
    sys.argv[:] = ["pytest", *assignment.arguments]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    _reset_libraries(assignment)
    # Workers that are killed leave their sockets behind, and the server's folder gets removed.
    if len(os.fsencode(folder.server_folder)) <= _LONGEST_FOLDER_FOR_SOCKETS:
        python_private.set_multiprocessing_folder(folder.server_folder)

    # Packages that the server imported cannot have their assertions rewritten any more.
    arguments = list(assignment.arguments)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end:end] = ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
    plugins = [RankPlugin(assignment, folder), *assignment.plugins]
    return int(pytest.main(arguments, plugins=plugins))


def _reset_libraries(assignment: Assignment) -> None:
    """Gives the libraries that the server imported the state that a new process would have.

    Forked ranks would all draw the same random numbers. Python's own `random` reseeds itself.
    """
    torch_private.load_if_usable()  # A rank that was not forked must start from the same memory.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if assignment.environment.get("OMP_NUM_THREADS") == "1":
            torch.set_num_threads(1)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


class _Rerun(enum.Enum):
    """How far pytest-rerunfailures has come with running the test again in this process."""

    NOT_WANTED = enum.auto()
    WANTED = enum.auto()
    BEGUN = enum.auto()


class RankPlugin:
    """Narrows a rank's pytest run to the assigned test, and posts what happens to the launcher.

    The hooks are in the order in which pytest calls them. The test itself is run by `Runner`, as in
    any other process.
    """

    __name__ = options.RANK_PLUGIN  # the name that pytest registers it under

    def __init__(self, assignment: Assignment, folder: RankFolder) -> None:
        self.assignment, self.folder = assignment, folder
        self.progress = ProgressFile(folder)
        self.start_bytes, self.start_live = process.quick_sample()[1], heap.live_bytes()
        self.alone = False  # It has given up waiting for the other ranks.
        self._rerun = _Rerun.NOT_WANTED
        self._last_phase: str | None = None
        self._item: pytest.Item | None = None
        self._outbox = Outbox(folder)
        self._stacks = unpatched.io.open(folder.stacks_file, "w")
        self._posted_warnings: set[tuple[object, ...]] = set()
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self._stacks)

    @property
    def is_rerun(self) -> bool:
        """Whether this is a second attempt here, which is skipped: each gets a fresh process."""
        return self._rerun is _Rerun.BEGUN

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early = vars(early_config.known_args_namespace)
        early.update(numprocesses=None, distload=False, dist="no")
        early.update(cov_report={"": None}, cov_fail_under=0)  # pytest-cov is only to measure.
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        option = vars(config.option)
        option.update({name: off for name, off in _OPTIONS_OFF.items() if name in option})
        option.update(self.assignment.random_seeds, tx=[], basetemp=self.assignment.basetemp)
        if "log_file" in option and (option["log_file"] or config.getini("log_file")):
            option["log_file"] = str(self.folder.log_file)
        config.args = [self.assignment.path]
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = self._config = session.config
        faulthandler.enable(self._stacks)
        for name in ("lfplugin", "nfplugin"):  # They would overwrite the cache of failed tests.
            if plugin := config.pluginmanager.get_plugin(name):
                config.pluginmanager.unregister(plugin)
        # Captured output goes to files with names, so that the launcher finds it after a crash.
        if getattr(config.option, "capture", None) == "fd":
            for stream in STREAMS:
                pytest_private.capture_into(config, stream, *self._outbox.open_capture(stream))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            reason = f"could not collect the test:\n{report.longreprtext}"
            self._outbox.post(Event.NOT_COLLECTED, reason)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Keeps only the assigned test, whatever a plugin that shards or reorders has done."""
        wanted = self.assignment.identity
        found = next((item for item in items if ItemIdentity.of(item).names == wanted.names), None)
        yield
        if found and ItemIdentity.of(found) == wanted:
            self._item = found
            items[:] = [found]
            if not options.is_memory_test(found):
                found.stash[options.UNMARKED] = True
            return
        items.clear()
        if not self.folder.events(Event.NOT_COLLECTED):
            reason = (
                f"found {'other parameters under' if found else 'no test with'} this id. Its "
                "parameters differ from process to process, as random or set-ordered ones do: "
                "sort or seed them, or set isolate=False."
            )
            self._outbox.post(Event.NOT_COLLECTED, reason)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        for name in _REPLAYED_HOOKS:
            if hook := getattr(session.config.hook, name, None):
                for other in hook.get_hookimpls():
                    if other.plugin is not self and other.plugin_name != "logging-plugin":
                        pytest_private.remove_from_hook(hook, other.plugin)
        self._outbox.post(Event.STARTED)
        self._mark_output()
        try:
            return (yield)
        finally:
            self._mark_output()

    def _mark_output(self) -> None:
        with suppressed(OSError, ValueError):
            sys.stdout.flush()
        for stream in STREAMS:
            with unpatched.io.open(self.folder.uncaptured(stream), "ab") as file:
                file.write(OUTPUT_MARK)

    def pytest_runtest_logstart(self) -> None:
        if self._rerun is not _Rerun.NOT_WANTED:
            self._rerun = _Rerun.BEGUN
        elif hasattr(self._item, "execution_count"):  # pytest-rerunfailures counts attempts there.
            vars(self._item)["execution_count"] = self.assignment.attempt

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._last_phase = report.when
        if self.is_rerun:
            return
        if records.asks_for_a_rerun(report):
            self._rerun = _Rerun.WANTED
        sections = [(title, self._outbox.store(output)) for title, output in report.sections]
        self._outbox.post(Event.REPORT, [records.pack(self._config, report), sections])

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        fields = (
            str(warning_message.message),
            warning_message.category.__module__,
            warning_message.category.__name__,
            warning_message.filename,
            warning_message.lineno,
        )
        is_new = fields not in self._posted_warnings
        if when == "runtest" and is_new and len(self._posted_warnings) < _MAX_WARNINGS:
            self._posted_warnings.add(fields)
            self._outbox.post(Event.WARNING, fields)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._outbox.post(Event.EXIT, [excinfo.value.msg, excinfo.value.returncode])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._last_phase == "teardown":
            self._outbox.post(Event.FINISHED_ALONE if self.alone else Event.FINISHED)
