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
    """Returns True if a skip or skipif marker will keep a test from running."""
    try:
        return evaluate_skip_marks(item) is not None
    except pytest.fail.Exception:  # The condition is bad, which pytest's own set-up reports.
        return True


def run_unreported(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    """Sets up, calls and tears down a test, and returns its reports without showing them."""
    return runtestprotocol(item, log=False, nextitem=nextitem)


def skip_at_the_test(reason: str) -> BaseException:
    """Returns a skip that is reported at the test's line, and not at ours."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def tear_down_until(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Tears down every fixture that `nextitem` will not need."""
    item.session._setupstate.teardown_exact(nextitem)


def pending_fixtures(item: Any) -> Iterator[Callable[..., object]]:
    """Returns the functions of a test's fixtures that are not set up yet."""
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
    item.stash._storage.update(stashed)  # tmp_path has deleted an entry that it will need again.
    # At each use a fixture adds a finalizer to those that it depends on, which would pile up.
    waiting = [*(one._finalizers for one in definitions), *(f for f, _ in state.stack.values())]
    for finalizers in waiting:
        finalizers[:] = _without_repeats(finalizers)
    # Hypothesis refuses to run a method on a second instance.
    if item.cls and not getattr(item.obj, "is_hypothesis_test", False):
        item._obj = None
        vars(item).pop("_instance", None)


def _without_repeats(finalizers: list[Any]) -> list[Any]:
    """Keeps the first finalizer that ends each fixture, and all finalizers of other kinds."""
    first: dict[int, Any] = {}
    for index, finalizer in enumerate(finalizers):
        owner = getattr(getattr(finalizer, "func", None), "__self__", None)
        first.setdefault(id(owner) if type(owner).__name__ == "FixtureDef" else index, finalizer)
    return list(first.values())


def set_up(item: Any) -> None:
    """Sets up a test's fixtures again, after `tear_down_for_another_run`."""
    __tracebackhide__ = True
    item._initrequest()
    item.session._setupstate.setup(item)


def kept_folder(config: Any) -> Path:
    """Makes a folder beside those of `tmp_path`, which pytest keeps for as long as it does them."""
    return Path(config._tmp_path_factory.mktemp("memleak"))


def ini_as_written(config: pytest.Config, name: str) -> object:
    """Returns an option from the configuration file, of whichever type it has there.

    pytest 9 refuses a TOML value that is not of the one declared type, yet 5, 5.0 and "5" must mean
    the same.
    """
    written: Any = getattr(config, "_inicfg", {}).get(name)
    return written.value if hasattr(written, "mode") else config.getini(name)


def capture_into(config: Any, stream: str, descriptor: int, take: Callable[[], str]) -> None:
    """Makes --capture=fd gather "stdout" or "stderr" in another file, and read it with `take`."""
    captures = config.pluginmanager.get_plugin("capturemanager")._global_capturing
    capture = captures.out if stream == "stdout" else captures.err
    os.dup2(descriptor, capture.tmpfile.fileno())
    capture.snap = take


def capture_buffer(stream: object) -> io.BytesIO | None:
    """Returns the buffer in which capsys or --capture=sys keeps a stream's output, if one does."""
    buffer = getattr(stream, "buffer", None)
    is_pytests = type(stream).__module__ == "_pytest.capture"
    return buffer if is_pytests and isinstance(buffer, io.BytesIO) else None


def remove_from_hook(hook: Any, plugin: object) -> None:
    """Keeps a plugin from getting one hook, and leaves it the others."""
    hook._remove_plugin(plugin)


def discard_junit_file(config: pytest.Config) -> None:
    """Keeps this process from writing the file that --junitxml names."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            vars(plugin)["logfile"] = os.devnull


def coverage_file(config: pytest.Config) -> str | None:
    """Returns the path of pytest-cov's data file, if that plugin is measuring."""
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return None
    return str(os.path.join(controller.topdir, controller.cov.config.data_file))
