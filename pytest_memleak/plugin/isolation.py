"""Run a test in fresh processes, and replay its outcome as if it had run here."""

import contextlib
import itertools
import shutil
import socket
import sys
import tempfile
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from ..compat import pytest_private
from ..isolation.launcher import Launcher, ServerDied, heavy_imports
from ..settings import Settings
from ..support.unpatched import os, time
from . import options, records, replay
from .job import Job, events, names_of, parameters_of
from .progress import ProgressLine
from .supervisor import Ending, Supervisor, tail

# pytest-randomly and pytest-random-order print these, and a rank would draw its own.
_DRAWN_OPTIONS = ("randomly_seed", "random_order_seed")


class Isolation:
    def __init__(self, config: pytest.Config, line: ProgressLine) -> None:
        self._config, self._line = config, line
        self._launchers: dict[bool, Launcher] = {}

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()

    def run(self, item: pytest.Item, nextitem: pytest.Item | None, settings: Settings) -> None:
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for attempt in itertools.count(1):
            reports = self.reports(item, settings, attempt)
            if not any(str(report.outcome) == "rerun" for report in reports):
                break
            vars(item)["execution_count"] = attempt + 1  # as pytest-rerunfailures would
            for report in itertools.filterfalse(records.is_subtest, reports):
                hook.pytest_runtest_logreport(report=report)
        # Fixtures that earlier tests left for this one, which never used them.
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

    def reports(
        self, item: pytest.Item, settings: Settings, attempt: int
    ) -> list[pytest.TestReport]:
        # pytest-timeout runs in the ranks too, where it can show the test's own stack.
        if cancel := getattr(self._config.hook, "pytest_timeout_cancel_timer", None):
            cancel(item=item)
        # An absolute peak must not depend on what other test files happen to import.
        bare = settings.max_peak_host_mb is not None
        launcher = self._launcher(bare)
        began = time.time()
        home = Path(tempfile.mkdtemp(dir=launcher.folder))
        folders = [home / str(rank) for rank in range(settings.ranks or 1)]
        try:
            self._write_jobs(item, settings, folders, attempt)
            with contextlib.closing(Supervisor(folders, settings, self._line)) as supervisor:
                try:
                    pids = launcher.start(folders, [] if bare else heavy_imports())
                    ending = supervisor.wait(launcher, pids)
                except ServerDied as log:
                    ending = Ending(failure=f"The server that starts test processes died.\n{log}")
                    return replay.reports(item, ending, folders, began)
                except BaseException:
                    launcher.close()
                    raise
            reports = replay.reports(item, ending, folders, began)
            launcher.stop(not ending.orderly)
            self._collect_side_effects(item, folders)
            return reports
        finally:
            shutil.rmtree(home, ignore_errors=True)

    def _launcher(self, bare: bool) -> Launcher:
        if bare in self._launchers and not self._launchers[bare].usable:
            self._launchers.pop(bare).close()
        if bare not in self._launchers:
            self._launchers[bare] = Launcher(f"{__package__}.rank", f"{__package__}.engine")
        return self._launchers[bare]

    def _write_jobs(
        self, item: pytest.Item, settings: Settings, folders: Sequence[Path], attempt: int
    ) -> None:
        config = self._config
        invocation, option = config.invocation_params, vars(config.option)
        group = _group_environment(settings.ranks) if settings.ranks else {}
        # tmp_path is kept for inspection as usual, each rank's apart.
        uses_tmp = "tmp_path_factory" in getattr(item, "fixturenames", ())
        kept = pytest_private.kept_folder(config) if uses_tmp else None
        for rank, folder in enumerate(folders):
            folder.mkdir()
            for name in ("stdout", "stderr"):
                (folder / name).touch()
            environment = group and group | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            if pytest_private.coverage_file(item.config):
                environment = environment | {"COVERAGE_FILE": str(folder / "coverage")}
            Job(
                nodeid=item.nodeid,
                path=str(item.path),
                names=names_of(item),
                parameters=parameters_of(item),
                settings=settings,
                baseline=config.stash.get(options.BASELINE, {}).get(item.nodeid),
                arguments=tuple(map(str, invocation.args)),
                plugins=tuple(p for p in invocation.plugins or () if isinstance(p, str)),
                directory=str(invocation.dir),
                sys_path=tuple(map(str, sys.path)),
                environment=environment,
                basetemp=str(kept / f"rank{rank}" if kept else folder / "tmp"),
                options={name: option[name] for name in _DRAWN_OPTIONS if name in option},
                attempt=attempt,
            ).save(folder)

    def _collect_side_effects(self, item: pytest.Item, folders: Sequence[Path]) -> None:
        """Warnings, coverage, the log file, and a request to end the run."""
        caught = dict.fromkeys(tuple(w) for folder in folders for w in events(folder, "warning"))
        for fields in caught:
            item.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": _warning(*fields),
                    "when": "runtest",
                    "nodeid": item.nodeid,
                    "location": None,
                }
            )
        logs = self._config.pluginmanager.get_plugin("logging-plugin")
        for folder in folders:
            if (coverage := pytest_private.coverage_file(item.config)) and (
                folder / "coverage"
            ).exists():
                shutil.move(folder / "coverage", f"{coverage}.memleak.{uuid.uuid4().hex}")
            if logs and (logged := tail(folder / "log")):
                logs.log_file_handler.stream.write(logged)
            for reason, code in events(folder, "exit"):
                pytest.exit(reason, code)


def _group_environment(ranks: int) -> dict[str, str]:
    """What torchrun would set. Nothing of ours listens on the port: it is for the user's code."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    if ranks > 1:
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return environment


def _warning(text: str, module: str, name: str, file: str, line: int) -> warnings.WarningMessage:
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Warning)):
        kind, text = UserWarning, f"{name}: {text}"
    # Its constructor may want other arguments.
    return warnings.WarningMessage(kind.__new__(kind, text), kind, file, line)
