"""Says which of a baseline's tests a run would have measured, had they still been there."""

from collections.abc import Callable, Collection

import pytest

# With these, pytest chooses among the tests, and under xdist it does not tell us which.
_CHOOSING_OPTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def due(session: pytest.Session, deselected: Collection[str]) -> Callable[[str], bool]:
    """Returns a function of a test's node id."""
    config = session.config
    chooses = any(vars(config.option).get(name) for name in _CHOOSING_OPTIONS)
    was_cut_short = (
        session.shouldstop
        or session.shouldfail
        or session.exitstatus == pytest.ExitCode.INTERRUPTED
    )
    paths = [
        (config.invocation_params.dir / given).resolve()
        for given in config.args
        if "::" not in given
    ]

    def is_due(nodeid: str) -> bool:
        file = (config.rootpath / nodeid.partition("::")[0]).resolve()
        is_within = any(file.is_relative_to(path) for path in paths)
        return is_within and not (chooses or was_cut_short or nodeid in deselected)

    return is_due
