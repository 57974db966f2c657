"""Says whose a file, a module or a frame is.

Code is the user's unless it is installed, generated, part of Python or torch, or ours. Findings
point only at the user's code. Looking ahead asks a wider question, `may_steer_the_job`, because an
installed trainer decides when to evaluate just as a user's own loop does.
"""

import functools
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType

from ..compat import frames
from ..support import debug
from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes

Place = tuple[str, int]  # a file and a line

# These libraries are never taken for the user's trainer. They are also slow to import, and known
# to start no thread and run no operator while they do, so they can be imported ahead of a test.
FRAMEWORKS = (
    *("accelerate", "datasets", "diffusers", "lightning", "pandas", "peft", "pytorch_lightning"),
    *("scipy", "sklearn", "timm", "torch", "torchaudio", "torchmetrics", "torchvision"),
    "transformers",
)
_OUR_PACKAGE = "pytest_memleak"
_TEST_RUNNERS = frozenset({"_pytest", "pluggy", "coverage", "xdist", "execnet"})
_TEST_TOOLS = _TEST_RUNNERS | {"hypothesis"}
_WITHOUT_A_TRAINING_LOOP = frozenset(
    {
        *("torch", "numpy", "sympy", "triton", "pandas", "scipy", "PIL", "tqdm", "rich", "psutil"),
        *("pytest", "pytest_asyncio", "pyfakefs", "freezegun", "anyio", "typing_extensions"),
        *(_OUR_PACKAGE, *_TEST_TOOLS),
    }
)
_LAUNCHERS = ("_pytest.", "multiprocessing.")  # They call a test, or a process's own function.
_GENERATED_FILES = ("<frozen", "<eval_with_key", "<attrs")  # by Python, torch.fx and attrs
_IPYTHON_CELL = "<ipython-input-"
_COMPILER_CACHE = "torchinductor_"
_IN_SITE_PACKAGES = re.compile(r"(.*(?:site|dist)-packages.)([^./\\]*)")
_FIRST_NAME_OF_A_PATH = re.compile(rb"^\w+(?=[./])", re.MULTILINE)


def _as_prefixes(*folders: str) -> tuple[str, ...]:
    """Returns how the paths in these folders begin, with links resolved and without."""
    spellings = {*folders, *map(os.path.realpath, folders)}
    return tuple(os.path.join(folder, "") for folder in spellings)


def _folders_of(package: str) -> list[str]:
    """Returns where a package is, without importing it."""
    with suppressed(ValueError):  # A stand-in without a spec is in `sys.modules`.
        if spec := importlib.util.find_spec(package):
            return list(spec.submodule_search_locations or ())
    return []


_OUR_FOLDER = _as_prefixes(os.path.dirname(os.path.dirname(__file__)))
_PYTHON_FOLDERS = _as_prefixes(*map(sysconfig.get_path, ("stdlib", "platstdlib", "scripts")))
_TORCH_FOLDERS = _as_prefixes(*_folders_of("torch"))  # It may be a checkout, and not installed.

_adopted: list[str] = []  # how the paths begin of installed packages that count as the user's


def is_ours(module_name: str) -> bool:
    """Returns True for a module of this package."""
    return _top_level(module_name) == _OUR_PACKAGE


def is_our_file(path: str) -> bool:
    """Returns True for a file of this package."""
    return path.startswith(_OUR_FOLDER)


def is_pythons_file(path: str) -> bool:
    """Returns True for a file of the standard library."""
    return path.startswith(_PYTHON_FOLDERS) and not _IN_SITE_PACKAGES.match(path)


def is_our_frame(frame: FrameType) -> bool:
    """Returns True if a frame runs the code of this package."""
    return is_ours(_module_name(frame))


def is_test_tool(module_name: str) -> bool:
    """Returns True for a module of a tool such as pytest or Hypothesis, and not the user's."""
    return _top_level(module_name) in _TEST_TOOLS and not is_user_module_name(module_name)


def is_test_runner(module_name: str) -> bool:
    """Returns True for a test tool whose objects lead to the whole test session."""
    return _top_level(module_name) in _TEST_RUNNERS and is_test_tool(module_name)


@functools.cache
def is_user_file(path: str) -> bool:
    """Returns True for a source file of the user's."""
    if path.startswith((*_adopted, _IPYTHON_CELL)):
        return True
    if path.startswith("<") or _COMPILER_CACHE in path or installed_package(path):
        return False
    return not os.path.realpath(path).startswith(_PYTHON_FOLDERS + _TORCH_FOLDERS + _OUR_FOLDER)


def is_user_module(module: object) -> bool:
    """Returns True for a module that was loaded from a file of the user's."""
    if not issubclass(type(module), ModuleType):
        return False
    path = file_of(module)
    return path is not None and os.path.isabs(path) and is_user_file(path)


def file_of(module: object) -> str | None:
    """Returns a module's file. Once the main script has run, only its loader still knows that."""
    table = object.__getattribute__(module, "__dict__")  # wakes no lazy module
    path, loader = table.get("__file__"), table.get("__loader__")
    if path is None and type(loader) is importlib.machinery.SourceFileLoader:
        path = loader.path
    return path if isinstance(path, str) else None


@functools.cache
def is_user_module_name(name: object) -> bool:
    """Returns True if an imported module of the user's has this name."""
    return is_user_module(sys.modules.get(str(name)))


def adopt_the_trainer(frame: FrameType) -> None:
    """Counts the installed packages on a stack as the user's, if the user has no function on it.

    The job is then a trainer that was installed with pip, and at most the script that starts it is
    the user's own. Without this, no finding would have a line.
    """
    if any(user.f_code.co_name != "<module>" for user in user_frames(frame)):
        return
    files = (outer.f_code.co_filename for outer in frames.stack(frame))
    for folder, package in set(filter(None, map(installed_package, files))):
        if package and not package.startswith((*FRAMEWORKS, _OUR_PACKAGE)):
            debug.log(f"the installed package {package} counts as the user's code")
            _adopted.extend((f"{folder}{package}.", f"{folder}{package}{os.sep}"))
    is_user_file.cache_clear()
    is_user_module_name.cache_clear()


def may_steer_the_job(frame: FrameType) -> bool:
    """Returns True if a frame's code may decide what a step does, whether installed or not."""
    package, file = _top_level(_module_name(frame)), frame.f_code.co_filename
    is_generated = (
        file.startswith(_GENERATED_FILES)
        or _COMPILER_CACHE in file
        or package.startswith("namedtuple_")
    )
    return not (is_generated or is_pythons_file(file) or package in _WITHOUT_A_TRAINING_LOOP)


def job_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and its callers, as far as the test or the process's own function."""
    for outer in frames.stack(frame):
        if _module_name(outer).startswith(_LAUNCHERS):
            return
        yield outer


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields those of a frame and its callers that are the user's, the innermost first."""
    return (outer for outer in frames.stack(frame) if is_user_file(outer.f_code.co_filename))


def running_user_frames() -> list[FrameType]:
    """Returns the user's frames on this thread, then those on the others, the innermost first."""
    others = sys._current_frames() if frames.other_threads_are_readable() else {}
    others.pop(threading.get_ident(), None)
    tops = [sys._getframe(1), *others.values()]
    return [frame for top in tops for frame in user_frames(top)]


def user_place(frame: FrameType | None) -> Place | None:
    """Returns the innermost line of the user's on a stack."""
    return next(((f.f_code.co_filename, f.f_lineno) for f in user_frames(frame)), None)


def _top_level(module_name: str) -> str:
    return module_name.partition(".")[0]


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def installed_package(path: str) -> tuple[str, str] | None:
    """Returns the folder that a file was installed into, with its separator, and its package.

    Any folder on `sys.path` may have packages, as after `pip install --target`.
    """
    if found := _IN_SITE_PACKAGES.match(path):
        return found[1], found[2]
    for entry in sys.path:
        folder = os.path.join(os.path.abspath(entry), "") if isinstance(entry, str) else None
        if folder and path.startswith(folder):
            package = re.split(r"[./\\]", path.removeprefix(folder))[0]
            if package in _packages_installed_into(folder):
                return folder, package
    return None


@functools.cache
def _packages_installed_into(folder: str) -> set[str]:
    """Returns the packages that an installer has listed in the RECORD files of a folder."""
    packages: set[str] = set()
    with suppressed(OSError):
        for name in (name for name in os.listdir(folder) if name.endswith(".dist-info")):
            with suppressed(OSError):
                record = read_bytes(f"{folder}{name}/RECORD")
                packages.update(map(os.fsdecode, _FIRST_NAME_OF_A_PATH.findall(record)))
    return packages
