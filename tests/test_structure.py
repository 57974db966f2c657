"""What import-linter cannot see."""

import graphlib
import re
from pathlib import Path

import pytest

import pytest_memleak


def test_no_module_imports_itself_in_a_circle():
    """A package's `__init__` included, and late imports, and those for type checking."""
    graph = pytest.importorskip("grimp").build_graph("pytest_memleak", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)


def test_private_names_of_torch_and_pytest_stay_in_their_modules():
    private = re.compile(
        r"\b(?:torch|loaded\(\)|dist|config|session|item)(?:\.\w+)*\._[a-zA-Z]|import.*\b_pytest"
    )
    for file in Path(pytest_memleak.__file__).parent.rglob("*.py"):
        assert file.stem.endswith("_private") or not private.search(file.read_text("utf-8")), file
