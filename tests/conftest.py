import os
import shutil

import pytest
from harness import SUITES, run_pytest

# pytester forgets the modules that a run imports, and torch cannot be imported twice.
import pytest_memleak.plugin.attempt
import pytest_memleak.plugin.multirank  # noqa: F401
from pytest_memleak.simulate.session import Simulation

collect_ignore = ["suites"]


@pytest.fixture(autouse=True, scope="session")
def _outside_any_ci_service():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "CI"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def run_suite(tmp_path_factory, pytestconfig):
    """Run a file from suites/ in a pytest process of its own, next to its helpers.

    Its `slow` cases are left out when the tests that read them are.
    """

    def run(name, *arguments, files=None, slow=(), **options):
        if slow and pytestconfig.option.markexpr == "not slow":
            arguments += ("-k", f"not ({' or '.join(slow)})")
        folder = tmp_path_factory.mktemp(name)
        shutil.copy(SUITES / f"{name}.py", folder / f"test_{name}.py")
        shutil.copy(SUITES / "support.py", folder)
        for file, content in {"pytest.ini": "[pytest]\n", **(files or {})}.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(content)
        return run_pytest(folder, *arguments, **options)

    return run


@pytest.fixture(scope="session")
def on_gpus(tmp_path_factory):
    """Returns the environment of a process that has GPUs: the real ones, or three simulated ones.

    The process does not know that they are simulated, and their driver is as coarse as a real one.
    """
    import torch

    if torch.cuda.is_available():
        return {}
    simulation = Simulation(tmp_path_factory.mktemp("simulation") / "gpu", "3xt4")
    return simulation.environment(os.environ) | {"PYTEST_MEMLEAK_QUIRKS": "whole-pieces"}
