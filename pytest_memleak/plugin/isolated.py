"""Runs a test in fresh processes, and reports its outcome as if it had run in this one.

This is the launcher's end. `rank` is the other end, inside each fresh process.
"""

import contextlib
import functools
import itertools
import shutil
import socket
import sys
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from ..compat import pytest_private
from ..isolation.folder import STREAMS, Assignment, Event, Extent, ItemIdentity, RankFolder, tail
from ..isolation.launcher import Launcher, ServerDied, heavy_imports
from ..isolation.supervisor import Supervisor, WaitResult
from ..result import Result
from ..settings import Settings
from ..support import debug
from ..support.errors import MemleakError
from ..support.unpatched import os, time
from . import options, records
from .progress import ProgressLine

if TYPE_CHECKING:
    from ..simulate.session import Simulation

# pytest-randomly and pytest-random-order print these, and a rank would draw its own.
_SEED_OPTIONS = ("randomly_seed", "random_order_seed")
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
_SHOWN_BYTES_OF_A_DEAD_RANK = 100_000
_MOST_SERVERS = 3  # Each holds an imported torch.


class _Server(NamedTuple):
    """What tests must agree on to share a server."""

    preloads: bool  # It imports the frameworks that this process has imported.
    preloads_all: bool  # It also imports the library under test, as tests come by the hundred.
    simulate: str | None
    ranks: int | None  # only if they are simulated


class IsolatedRunner:
    """Runs tests in fresh processes. It starts a server when it needs one, and `close` ends it."""

    def __init__(self, config: pytest.Config, progress: ProgressLine) -> None:
        self._config, self._progress = config, progress
        self._launchers: dict[_Server, Launcher] = {}  # the one that was used last at the end

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()

    def run(self, item: pytest.Item, nextitem: pytest.Item | None, settings: Settings) -> None:
        """Runs and reports a test, and runs it again for as long as pytest-rerunfailures asks."""
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for attempt in itertools.count(1):
            reports = self.run_once(item, settings, attempt)
            if not any(map(records.asks_for_a_rerun, reports)):
                break
            vars(item)["execution_count"] = attempt + 1  # as pytest-rerunfailures would
            for report in itertools.filterfalse(records.is_subtest, reports):
                hook.pytest_runtest_logreport(report=report)
        # Earlier tests in this process may have left fixtures for this one to tear down.
        teardown = pytest.CallInfo.from_call(
            lambda: pytest_private.tear_down_until(item, nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
        if teardown.excinfo:
            reports[-1] = pytest.TestReport.from_item_and_call(item, teardown)
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def run_once(
        self, item: pytest.Item, settings: Settings, attempt: int
    ) -> list[pytest.TestReport]:
        """Makes one attempt at a test, and returns its reports without showing them."""
        # pytest-timeout runs in the ranks too, where it can show the test's own stack.
        if cancel := getattr(self._config.hook, "pytest_timeout_cancel_timer", None):
            cancel(item=item)
        # An absolute peak must not depend on what other test files happen to import.
        preloads = settings.max_peak_host_mb is None
        preloads_all = preloads and options.UNMARKED in item.stash
        server = _Server(
            preloads, preloads_all, settings.simulate, settings.ranks if settings.simulate else None
        )
        began = time.time()
        try:
            launcher = self._launcher(server)
        except MemleakError as error:
            return _reports(item, WaitResult(failure=f"{item.nodeid}: {error}"), [], began)
        home = Path(tempfile.mkdtemp(dir=launcher.folder))
        folders = [RankFolder(home / str(rank)) for rank in range(settings.ranks or 1)]
        try:
            _assign(item, settings, attempt, folders)
            try:
                if preloads_all:
                    launcher.preload_libraries()
                end = self._supervise(launcher, folders, settings, preloads)
            except ServerDied as log:
                end = WaitResult(failure=f"The server that starts test processes died.\n{log}")
                return _reports(item, end, folders, began)
            reports = _reports(item, end, folders, began)
            if launcher.simulation:
                _review_errors(reports, launcher.simulation, settings, item.config.rootpath)
            launcher.stop(gently=not end.all_finished)
            _replay_side_effects(item, folders)
            return reports
        finally:
            shutil.rmtree(home, ignore_errors=True)

    def _launcher(self, server: _Server) -> Launcher:
        launcher = self._launchers.pop(server, None)
        if launcher and not launcher.usable:
            debug.log("the server is replaced, since it has ended or the environment has changed")
            launcher.close()
            launcher = None
        if len(self._launchers) == _MOST_SERVERS:
            self._launchers.pop(next(iter(self._launchers))).close()
        modules = f"{__package__}.rank", f"{__package__}.attempt"
        launcher = launcher or Launcher(*modules, simulate=server.simulate, ranks=server.ranks)
        self._launchers[server] = launcher
        return launcher

    def _supervise(
        self, launcher: Launcher, folders: Sequence[RankFolder], settings: Settings, preloads: bool
    ) -> WaitResult:
        with contextlib.closing(Supervisor(folders, settings)) as supervisor:
            try:
                modules = heavy_imports() if preloads else []
                pids = launcher.start([folder.path for folder in folders], modules)
                self._progress.start()
                return supervisor.wait(launcher, pids, self._progress.show)
            except ServerDied:
                raise  # The caller still reads the ranks' folders, which `close` would remove.
            except BaseException:
                launcher.close()
                raise
            finally:
                self._progress.clear()


def _assign(
    item: pytest.Item, settings: Settings, attempt: int, folders: Sequence[RankFolder]
) -> None:
    """Makes each rank's folder, with what the rank is to do."""
    config = item.config
    invocation, option = config.invocation_params, vars(config.option)
    group = _group_environment(settings.ranks) if settings.ranks else {}
    # tmp_path is kept for inspection as usual, in a folder for each rank.
    uses_tmp_path = "tmp_path_factory" in getattr(item, "fixturenames", ())
    kept = pytest_private.kept_folder(config) if uses_tmp_path else None
    for rank, folder in enumerate(folders):
        environment = dict(group)
        if settings.ranks:
            environment.update(RANK=str(rank), LOCAL_RANK=str(rank))
        if pytest_private.coverage_file(config):
            environment.update(COVERAGE_FILE=str(folder.coverage_file))
        assignment = Assignment(
            nodeid=item.nodeid,
            path=str(item.path),
            identity=ItemIdentity.of(item),
            settings=settings,
            baseline=options.baseline_of(item),
            attempt=attempt,
            arguments=tuple(map(str, invocation.args)),
            plugins=tuple(name for name in invocation.plugins or () if isinstance(name, str)),
            random_seeds={name: option[name] for name in _SEED_OPTIONS if name in option},
            directory=str(invocation.dir),
            sys_path=tuple(map(str, sys.path)),
            environment=environment,
            basetemp=str(kept / f"rank{rank}" if kept else folder.path / "tmp"),
        )
        folder.create(assignment)


def _group_environment(ranks: int) -> dict[str, str]:
    """Returns the variables that torchrun would set alike for all ranks.

    Nothing of ours listens on the port. It is for a process group that the user's code makes.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = probe.getsockname()[1]
    environment = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
    }
    if loopback := _LOOPBACK_INTERFACES.get(sys.platform):
        environment.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if ranks > 1:
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return environment


def _reports(
    item: pytest.Item, end: WaitResult, folders: Sequence[RankFolder], began: float
) -> list[pytest.TestReport]:
    """Returns the reports that the ranks posted, or else reports of why there are none."""
    failure = end.failure
    if not failure:
        posted = list(_posted_reports(item, folders, end.rank))
        if any(map(_decides_the_test, posted)):
            return posted
        failure = (
            f"Rank {end.rank} ended without an outcome for the test, so nothing was "
            "measured. A plugin or a patch may have kept it from running or from reporting."
        )
    error = Result(item.nodeid, "error", steps=end.steps, message=failure)
    return _failure_reports(item, error, folders, began)


def _review_errors(
    reports: Sequence[pytest.TestReport], simulation: "Simulation", settings: Settings, root: Path
) -> None:
    """A rank reviews its measurement. This adds the same to a test that ended without one."""
    for report in reports:
        if (result := records.attached(report)) and not result.simulated:
            reviewed = simulation.review(result, settings, root)
            records.attach(report, reviewed, result.nodeid)
            if report.failed:
                report.sections.append(("Simulated GPU", reviewed.message))


def _decides_the_test(report: pytest.TestReport) -> bool:
    """Returns True if a report says what became of the test. A pass must bring its measurement."""
    if records.is_subtest(report) or report.when == "teardown":
        return False
    if not report.passed:
        return True
    result = records.attached(report)
    return result is not None and result.passed


def _posted_reports(
    item: pytest.Item, folders: Sequence[RankFolder], reporting_rank: int
) -> Iterator[pytest.TestReport]:
    """Yields one rank's reports, each with the output of all ranks."""
    read = functools.cache(RankFolder.output)  # Each report repeats the earlier phases' output.
    posts_by_rank = [folder.events(Event.REPORT) for folder in folders]
    for data, own_sections in posts_by_rank[reporting_rank]:
        report = records.unpack(item.config, data | {"nodeid": item.nodeid})
        if records.is_subtest(report):
            sections_by_rank = {reporting_rank: own_sections}
        else:  # A phase's own report comes after those of its subtests, and so replaces them here.
            sections_by_rank = {
                rank: sections
                for rank, posts in enumerate(posts_by_rank)
                for other, sections in posts
                if other["when"] == report.when
            }
        report.sections = [
            (_section_title(title, rank, len(folders)), read(folders[rank], Extent(*extent)))
            for rank, sections in sections_by_rank.items()
            for title, extent in sections
        ]
        yield report


def _failure_reports(
    item: pytest.Item, error: Result, folders: Sequence[RankFolder], began: float
) -> list[pytest.TestReport]:
    """Makes the three reports of a test whose ranks could give none."""
    keywords: Any = dict.fromkeys(item.keywords, 1)
    setup, call, teardown = (
        pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, when)
        for when in ("setup", "call", "teardown")
    )
    call.outcome, call.longrepr = "failed", error.message
    call.sections = [
        (_section_title(f"Captured {stream} call", rank, len(folders)), output)
        for rank, folder in enumerate(folders)
        for stream in STREAMS
        if (output := tail(folder.captured(stream), _SHOWN_BYTES_OF_A_DEAD_RANK))
    ]
    call.start, call.stop = began, time.time()
    call.duration = call.stop - call.start
    records.attach(call, error, item.nodeid)
    return [setup, call, teardown]


def _section_title(title: str, rank: int, world_size: int) -> str:
    return f"{title} (rank {rank})" if world_size > 1 else title


def _replay_side_effects(item: pytest.Item, folders: Sequence[RankFolder]) -> None:
    """Takes over the ranks' warnings, coverage and log files, and a call of `pytest.exit`."""
    posted = (tuple(fields) for folder in folders for fields in folder.events(Event.WARNING))
    for fields in dict.fromkeys(posted):
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": _rebuild_warning(*fields),
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )
    logging_plugin = item.config.pluginmanager.get_plugin("logging-plugin")
    coverage = pytest_private.coverage_file(item.config)
    for folder in folders:
        if coverage and folder.coverage_file.exists():
            shutil.move(folder.coverage_file, f"{coverage}.memleak.{uuid.uuid4().hex}")
        if logging_plugin and (logged := tail(folder.log_file)):
            logging_plugin.log_file_handler.stream.write(logged)
        for reason, code in folder.events(Event.EXIT):
            pytest.exit(reason, code)


def _rebuild_warning(
    text: str, module: str, class_name: str, file: str, line: int
) -> warnings.WarningMessage:
    category: Any = getattr(sys.modules.get(module), class_name, None)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category, text = UserWarning, f"{class_name}: {text}"
    # `__init__` is skipped, since it may want other arguments.
    return warnings.WarningMessage(category.__new__(category, text), category, file, line)
