"""Asks git at which commit, and where in its repository, a run takes place."""

from pathlib import Path
from typing import Any

from ..support.unpatched import os, subprocess


def commit(root: Path) -> str | None:
    return _git(root, "HEAD")


def within(root: Path) -> str | None:
    """Returns the path of `root` from the top of its repository."""
    prefix, workspace = _git(root, "--show-prefix"), os.environ.get("GITHUB_WORKSPACE")
    if prefix is None and workspace and root.is_relative_to(workspace):
        return root.relative_to(workspace).as_posix()
    return prefix


def _git(root: Path, question: str) -> str | None:
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    try:
        with subprocess.Popen(["git", "rev-parse", question], cwd=root, text=True, **pipes) as git:
            answer: str = git.communicate()[0]
    except OSError:
        return None
    return answer.strip() if git.returncode == 0 else None
