"""Names a command by the script that it runs."""

import itertools
import re
from collections.abc import Sequence

from ..support.unpatched import os

_INTERPRETER = re.compile(r"python[\d.]*(\.exe)?|(ba|z)?sh")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric", "srun", "mpirun", "env", "uv")


def script_name(command: Sequence[str]) -> str:
    """Returns what a command runs, without that program's arguments, which may be secrets."""
    program, *words = command
    program = os.path.basename(program)
    options = list(itertools.takewhile(lambda word: word.startswith("-"), words))
    first, *rest = words[len(options) :] or [""]
    is_a_module = options[-1:] == ["-m"]
    if program in _LAUNCHERS or (is_a_module and first.startswith("torch.")):
        scripts = (word for word in (first, *rest) if word.endswith((".py", ".sh")))
        return os.path.basename(next(filter(os.path.isfile, scripts), program))
    if _INTERPRETER.fullmatch(program) and (is_a_module or os.path.isfile(first)):
        return os.path.basename(first)
    return program
