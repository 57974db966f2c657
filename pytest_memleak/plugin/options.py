"""Says which tests are memory tests, and makes their settings from options and markers."""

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
# On the config: the baseline's results, by node id.
BASELINE: pytest.StashKey[dict[str, Result]] = pytest.StashKey()
# On a marked class or module: what it holds, before any selection.
COLLECTED: pytest.StashKey[list[pytest.Item | pytest.Collector]] = pytest.StashKey()
# On a test without the marker, while --memleak-all measures it.
UNMARKED: pytest.StashKey[bool] = pytest.StashKey()
# On the config: the keywords from the configuration file, and those from --memleak-set.
_DEFAULTS: pytest.StashKey[dict[str, Any]] = pytest.StashKey()
_OVERRIDES: pytest.StashKey[dict[str, Any]] = pytest.StashKey()


def is_memory_test(item: pytest.Item) -> bool:
    """Returns True if a test is to be measured. A marker on its class or module is not enough."""
    if UNMARKED in item.stash or "memleak" in getattr(item, "fixturenames", ()):
        return True
    return isinstance(item, pytest.Function) and has_own_marker(item)


def has_own_marker(node: pytest.Item | pytest.Collector) -> bool:
    return any(mark.name == "memleak" for mark in node.own_markers)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "WORLD_SIZE" in os.environ


def writes_reports() -> bool:
    """Returns False under torchrun on all ranks but the first, which writes the files for all."""
    return not under_torchrun() or os.environ.get("RANK") == "0"


def keeps_results(config: pytest.Config) -> bool:
    """Returns True if the results are compared with a baseline, or saved and so may become one."""
    option = config.option
    return bool(option.memleak_report or option.memleak_json or option.memleak_baseline)


def baseline_of(item: pytest.Item) -> Result | None:
    return item.config.stash.get(BASELINE, {}).get(item.nodeid)


def load(config: pytest.Config) -> None:
    """Reads the suite's defaults and the overrides, and raises MemleakError for a bad one."""
    written = {name: ini_as_written(config, f"memleak_{name}") for name in KEYWORDS}
    defaults = {name: value for name, value in written.items() if value not in (None, "")}
    if defaults and config.inipath and config.inipath.suffix == ".toml":
        defaults |= _ambiguous_numbers(defaults, config.inipath.read_text("utf-8"))
    overrides = pairs(config.option.memleak_set, "--memleak-set")
    chosen = [name for name in ("all", "only", "skip") if config.getoption(f"memleak_{name}")]
    if len(chosen) > 1:
        raise MemleakError(f"--memleak-{chosen[0]} and --memleak-{chosen[1]} contradict each other")
    source = f"memleak_* options in {config.inipath or 'the configuration'}"
    config.stash[_DEFAULTS] = _parse(defaults, source)
    config.stash[_OVERRIDES] = _parse(overrides, "--memleak-set")


def resolve(node: pytest.Item | pytest.Collector) -> Settings:
    """Returns a test's settings: the suite's defaults, then its markers, then --memleak-set."""
    from ..settings import MAX_LOCAL_RANKS, merge, parse

    layers = []
    for mark in _markers_farthest_first(node):
        if mark.args:
            raise MemleakError(
                f"the memleak marker takes keywords only, not the positional {mark.args[0]!r}; "
                "write max_mb_per_1k=..."
            )
        layers.append(parse(mark.kwargs))
    settings = merge(node.config.stash[_DEFAULTS], *layers, node.config.stash[_OVERRIDES])
    if (settings.ranks or 0) > MAX_LOCAL_RANKS and not under_torchrun():
        raise MemleakError(
            f"ranks={settings.ranks} must be at most {MAX_LOCAL_RANKS} on one machine; "
            "use torchrun for more"
        )
    return settings


def _markers_farthest_first(node: pytest.Item | pytest.Collector) -> list[pytest.Mark]:
    """Returns the markers of the module, the class, the function and the parameters, in order."""
    on_parameters = list(getattr(getattr(node, "callspec", None), "marks", ()))
    on_function = [m for m in node.own_markers if not any(m is other for other in on_parameters)]
    on_parents = [mark for parent in node.listchain()[:-1] for mark in parent.own_markers]
    marks = (*on_parents, *reversed(on_function), *on_parameters)
    return [mark for mark in marks if mark.name == "memleak"]


def _parse(keywords: dict[str, Any], source: str) -> dict[str, Any]:
    if not keywords:
        return {}
    from ..settings import parse

    try:
        return parse(keywords)
    except MemleakError as error:
        raise MemleakError(f"{source}: {error}") from None


def _ambiguous_numbers(values: dict[str, object], toml: str) -> dict[str, str]:
    """Returns the values that the file spells like `10.000`, in that spelling.

    TOML makes the number 10 of it, but the writer may have meant ten thousand.
    """
    found = re.findall(r"^[^#\n]*\bmemleak_(\w+)[\"']?\s*=\s*(\d+\.\d{3})\b", toml, re.MULTILINE)
    return {
        name: spelled for name, spelled in found if str(values.get(name)) == str(float(spelled))
    }
