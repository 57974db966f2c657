import shutil

import pytest
from harness import SUITES, run_pytest

# pytester forgets the modules that a run imports, and torch cannot be imported twice.
import pytest_memleak.plugin.attempt
import pytest_memleak.plugin.multirank  # noqa: F401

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
