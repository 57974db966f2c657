"""Runs a function once a module has been imported, without importing it."""

import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    """Lets the finders behind it find the module, and wraps the loader that they give."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        for finder in itertools.dropwhile(lambda finder: finder is not self, sys.meta_path):
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
                return spec
        return None

    def _loaded(self, module: Any) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            module.__spec__._initializing = False  # importlib is about to say so.
            self._then(module)


class _Loader:
    """Stands in for a module's loader until the module runs, so the module never sees it."""

    def __init__(self, real: Any, then: Callable[[ModuleType], None]) -> None:
        self._real, self._then = real, then

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._real, attribute)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._then(module)
