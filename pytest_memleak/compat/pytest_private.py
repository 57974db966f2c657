"""Every private name of pytest and its plugins that we use. Each has a contract test."""

import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol
from _pytest.skipping import evaluate_skip_marks


def marked_to_skip(item: pytest.Item) -> bool:
    try:
        return evaluate_skip_marks(item) is not None
    except pytest.fail.Exception:  # a bad condition, which pytest's own set-up reports
        return True


def run_unreported(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    return runtestprotocol(item, log=False, nextitem=nextitem)


def skip_at_the_test(reason: str) -> BaseException:
    """A skip that is reported at the test's line, and not at ours."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def tear_down_until(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    item.session._setupstate.teardown_exact(nextitem)


def pending_fixtures(item: Any) -> Iterator[Callable[..., object]]:
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return (each[-1].func for each in definitions if each[-1].cached_result is None)


def lasting_fixtures(item: Any) -> dict[str, object]:
    """Returns the values of a test's fixtures that outlast it."""
    definitions = item._fixtureinfo.name2fixturedefs.items()
    names = (name for name, each in definitions if each[-1].scope != "function")
    return {name: item.funcargs[name] for name in names if name in item.funcargs}


def run_test(item: Any) -> None:
    """Runs a test as its class does. unittest only notes a failure, which this raises."""
    __tracebackhide__ = True
    type(item).runtest(item)
    if noted := getattr(item, "_excinfo", None):
        raise noted.pop(0).value


def tear_down_for_another_run(item: Any) -> None:
    """Ends the fixtures of the function's scope, and forgets them and the test's instance."""
    __tracebackhide__ = True
    state, stashed = item.session._setupstate, dict(item.stash._storage)
    definitions = list(item._request._fixture_defs.values())
    state.teardown_exact(item.parent)
    item.stash._storage.update(stashed)  # tmp_path takes out the outcome that it is told of
    # At each use, a fixture asks those that it depends on to end it when they end.
    waiting = [*(one._finalizers for one in definitions), *(f for f, _ in state.stack.values())]
    for finalizers in waiting:
        finalizers[:] = _without_repeats(finalizers)
    if item.cls and not getattr(item.obj, "is_hypothesis_test", False):  # which refuses a new self
        item._obj = None
        vars(item).pop("_instance", None)


def _without_repeats(finalizers: list[Any]) -> list[Any]:
    first: dict[int, Any] = {}
    for index, finalizer in enumerate(finalizers):
        owner = getattr(getattr(finalizer, "func", None), "__self__", None)
        first.setdefault(id(owner) if type(owner).__name__ == "FixtureDef" else index, finalizer)
    return list(first.values())


def set_up(item: Any) -> None:
    __tracebackhide__ = True
    item._initrequest()
    item.session._setupstate.setup(item)


def kept_folder(config: Any) -> Path:
    """A new one among those of `tmp_path`."""
    return Path(config._tmp_path_factory.mktemp("memleak"))


def ini_as_written(config: pytest.Config, name: str) -> object:
    # pytest 9 refuses a TOML value that is not of the one declared type, yet 5, 5.0 and "5" must
    # mean the same.
    written: Any = getattr(config, "_inicfg", {}).get(name)
    return written.value if hasattr(written, "mode") else config.getini(name)


def capture_into(config: Any, stream: str, descriptor: int, take: Callable[[], str]) -> None:
    """Have --capture=fd gather "out" or "err" in another file, and `take` it after each phase."""
    capture = getattr(config.pluginmanager.get_plugin("capturemanager")._global_capturing, stream)
    os.dup2(descriptor, capture.tmpfile.fileno())
    capture.snap = take


def capture_buffer(stream: object) -> io.BytesIO | None:
    """Where capsys or --capture=sys keep a stream's output."""
    buffer = getattr(stream, "buffer", None)
    ours = type(stream).__module__ == "_pytest.capture"
    return buffer if ours and isinstance(buffer, io.BytesIO) else None


def remove_from_hook(hook: Any, plugin: object) -> None:
    hook._remove_plugin(plugin)


def discard_junit_file(config: pytest.Config) -> None:
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            vars(plugin)["logfile"] = os.devnull


def coverage_file(config: pytest.Config) -> str | None:
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    return controller and os.path.join(controller.topdir, controller.cov.config.data_file)
