"""The private names of the standard library that we use. Each has a contract test."""

import atexit
import ctypes
import multiprocessing
import subprocess
import warnings
from pathlib import Path

C_FUNCTION = vars(ctypes)["_CFuncPtr"]  # the class of every function that ctypes calls


def interpreter_flags() -> list[str]:
    """Returns the flags, such as -O and -X, that start another Python like this one."""
    return list(vars(subprocess)["_args_from_interpreter_flags"]())


def run_exit_functions() -> None:
    """Runs what `atexit` has registered, for a process that will leave by `os._exit`."""
    atexit._run_exitfuncs()


def set_multiprocessing_folder(folder: Path) -> None:
    """Makes multiprocessing keep its sockets and temporary files in `folder`."""
    vars(multiprocessing.current_process())["_config"]["tempdir"] = str(folder)


def recorded_warnings() -> list[warnings.WarningMessage] | None:
    """Returns the list that the innermost `catch_warnings(record=True)` appends to, if any."""
    recorded = getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)
    return recorded if isinstance(recorded, list) else None
