"""Installs the action's own copy of this package, unless the user's Python has one.

It runs as a script before the package is there, so it imports only the standard library.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> int:
    if find_spec("pytest_memleak"):
        if find_spec("pytest_memleak.action"):
            return 0
        print("::error::The installed pytest-memleak is too old for this action. Upgrade it.")
        return 1
    if find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    elif uv := shutil.which("uv"):  # The environments that uv makes have no pip.
        command = [uv, "pip", "install", "--python", sys.executable]
    else:
        print("::error::This Python lacks pytest-memleak, and has no pip or uv to install it.")
        return 1
    return subprocess.call([*command, str(Path(__file__).resolve().parents[2])])


if __name__ == "__main__":
    sys.exit(main())
