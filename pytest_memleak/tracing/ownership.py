"""Says whose a file, a module or a frame is."""

import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType

from ..compat import frames
from . import installed

Place = tuple[str, int]  # a file and a line

_NOT_THE_USERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")),
        os.path.dirname(os.path.dirname(__file__)),
        *getattr(importlib.util.find_spec("torch"), "submodule_search_locations", ()),
    )
)
# Slow to import, and known to start no thread and run no operator while they do.
FRAMEWORKS = (
    *("accelerate", "datasets", "diffusers", "lightning", "pandas", "peft", "pytorch_lightning"),
    *("scipy", "sklearn", "timm", "torch", "torchaudio", "torchmetrics", "torchvision"),
    "transformers",
)
_TEST_TOOLS = {"hypothesis", "_pytest", "pluggy", "coverage", "xdist", "execnet"}
_adopted: list[str] = []  # installed packages that count as the user's


def is_test_tool(module_name: str) -> bool:
    """Returns True for a module of pytest or of a tool that runs tests, and not the user's."""
    return module_name.partition(".")[0] in _TEST_TOOLS and not is_user_module_name(module_name)


def is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == "pytest_memleak"


@functools.cache
def is_user_file(path: str) -> bool:
    if path.startswith(tuple(_adopted)):
        return True
    if path.startswith("<") or "torchinductor_" in path or installed.package_of(path):
        return False
    return not os.path.realpath(path).startswith(_NOT_THE_USERS)


def is_user_module(module: object) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    path = object.__getattribute__(module, "__dict__").get("__file__")  # wakes no lazy module
    return isinstance(path, str) and os.path.isabs(path) and is_user_file(path)


@functools.cache
def is_user_module_name(name: object) -> bool:
    return is_user_module(sys.modules.get(str(name)))


def adopt_the_trainer(frame: FrameType) -> None:
    """If only a script's top level is the user's, the packages that it runs are theirs too."""
    if all(user.f_code.co_name == "<module>" for user in user_frames(frame)):
        for outer in frames.stack(frame):
            folder, package = installed.package_of(outer.f_code.co_filename) or ("", "")
            if package and not package.startswith((*FRAMEWORKS, "pytest_memleak")):
                _adopted.extend((f"{folder}{package}.", f"{folder}{package}{os.sep}"))
    is_user_file.cache_clear()
    is_user_module_name.cache_clear()


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    return (outer for outer in frames.stack(frame) if is_user_file(outer.f_code.co_filename))


def running_user_frames() -> list[FrameType]:
    """Returns the user's frames on this thread, then those on the others, the innermost first."""
    others = sys._current_frames() if frames.other_threads_are_readable() else {}
    others.pop(threading.get_ident(), None)
    tops = [sys._getframe(1), *others.values()]
    return [frame for top in tops for frame in user_frames(top)]


def user_place(frame: FrameType | None) -> Place | None:
    """The innermost line of the user's on a stack."""
    return next(((f.f_code.co_filename, f.f_lineno) for f in user_frames(frame)), None)
