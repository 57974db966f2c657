"""Settings from pytest's configuration, its command line and a test's markers."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import pytest

from ..compat.pytest_private import ini_as_written
from ..support.errors import MemleakError
from ..support.keywords import KEYWORDS, pairs
from ..support.unpatched import os

if TYPE_CHECKING:
    from ..result import Result
    from ..settings import Settings

RANK_PLUGIN = "memleak-rank"
BASELINE: pytest.StashKey[dict[str, Result]] = pytest.StashKey()
# What a marked class or module holds, before any selection.
COLLECTED: pytest.StashKey[list[pytest.Item | pytest.Collector]] = pytest.StashKey()
# On a test without the marker, while --memleak-all measures it.
UNMARKED: pytest.StashKey[bool] = pytest.StashKey()
_LAYERS: pytest.StashKey[tuple[dict[str, Any], dict[str, Any]]] = pytest.StashKey()


def is_memory_test(item: pytest.Item) -> bool:
    """A marker on a class or module only sets defaults."""
    return (
        UNMARKED in item.stash
        or "memleak" in getattr(item, "fixturenames", ())
        or (
            isinstance(item, pytest.Function) and any(m.name == "memleak" for m in item.own_markers)
        )
    )


def in_rank(config: pytest.Config) -> bool:
    """Whether this process was started by our launcher."""
    return config.pluginmanager.has_plugin(RANK_PLUGIN)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "WORLD_SIZE" in os.environ


def writes_reports() -> bool:
    return not under_torchrun() or os.environ.get("RANK") == "0"


def load(config: pytest.Config) -> None:
    """Read the suite's defaults and the overrides, and refuse bad ones before any test runs."""
    written = {name: ini_as_written(config, f"memleak_{name}") for name in KEYWORDS}
    defaults = {name: value for name, value in written.items() if value not in (None, "")}
    if defaults and config.inipath and config.inipath.suffix == ".toml":
        defaults |= _as_spelled(defaults, config.inipath.read_text("utf-8"))
    try:
        overrides = pairs(config.option.memleak_set, "--memleak-set")
    except MemleakError as error:
        raise pytest.UsageError(str(error)) from None
    if config.option.memleak_all and config.option.memleak_skip:
        raise pytest.UsageError("--memleak-all and --memleak-skip contradict each other")
    source = f"memleak_* options in {config.inipath or 'the configuration'}"
    config.stash[_LAYERS] = _parsed(defaults, source), _parsed(overrides, "--memleak-set")


def resolve(item: pytest.Item | pytest.Collector) -> Settings:
    from ..settings import MAX_LOCAL_RANKS, merge, parse

    defaults, overrides = item.config.stash[_LAYERS]
    layers = []
    for mark in _farthest_first(item):
        if mark.args:
            raise MemleakError(
                f"the memleak marker takes keywords only, not the positional {mark.args[0]!r}; "
                "write max_mb_per_1k=..."
            )
        layers.append(parse(mark.kwargs))
    settings = merge(defaults, *layers, overrides)
    if (settings.ranks or 0) > MAX_LOCAL_RANKS and not under_torchrun():
        raise MemleakError(
            f"ranks={settings.ranks} must be at most {MAX_LOCAL_RANKS} on one machine; "
            "use torchrun for more"
        )
    return settings


def _farthest_first(item: pytest.Item | pytest.Collector) -> list[pytest.Mark]:
    on_parameters = list(getattr(getattr(item, "callspec", None), "marks", ()))
    on_function = [m for m in item.own_markers if not any(m is p for p in on_parameters)]
    above = [mark for node in item.listchain()[:-1] for mark in node.own_markers]
    return [m for m in (*above, *reversed(on_function), *on_parameters) if m.name == "memleak"]


def _parsed(keywords: dict[str, Any], source: str) -> dict[str, Any]:
    if not keywords:
        return {}
    from ..settings import parse

    try:
        return parse(keywords)
    except MemleakError as error:
        raise pytest.UsageError(f"{source}: {error}") from None


def _as_spelled(values: dict[str, object], toml: str) -> dict[str, str]:
    """TOML has made the number 10 of `10.000`, which may have meant ten thousand."""
    found = re.findall(r"^[^#\n]*\bmemleak_(\w+)[\"']?\s*=\s*(\d+\.\d{3})\b", toml, re.MULTILINE)
    return {name: said for name, said in found if str(values.get(name)) == str(float(said))}
