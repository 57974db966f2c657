"""The parts of an inventory that need no job: garbage, loops, and a notebook's cells."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from harness import SUITES

from pytest_memleak.diagnose import objects, syntax_search
from pytest_memleak.diagnose.inventory import unreachable
from pytest_memleak.tracing import loops
from pytest_memleak.tracing.loops import Assignment, Positions


class Node:
    pass


def test_weighing_garbage_keeps_nothing_alive():
    node = Node()
    alive = weakref.ref(node)
    with objects.undisturbed():
        unreachable.weigh("cpu")
        del node
        assert alive() is None


def test_garbage_is_weighed_and_not_collected():
    in_use, shared = Node(), torch.ones(5_000_000)
    in_use.itself, in_use.data = in_use, bytes(30_000_000)
    gc.collect()
    with objects.undisturbed():
        node = Node()
        node.parts = (node, bytearray(4_000_000), torch.ones(1_000_000), shared[:9], in_use.data)
        is_alive = weakref.ref(node)
        del node
        assert unreachable.weigh("cpu").bytes == pytest.approx(8_000_000, rel=0.02)
        assert is_alive()


def test_a_loop_is_known_by_its_line_and_its_callers():
    positions = Positions()

    def evaluate():
        return [positions.of(sys._getframe()).loops for _ in range(2)]

    for _ in range(1):
        first = evaluate()
        second = evaluate()
    assert first[0] == first[1]
    assert first[0][:-1] == second[0][:-1] and first[0][-1] != second[0][-1]
    assert len(first[0]) == len(positions.of(sys._getframe()).loops) + 2


def test_what_a_loop_does_with_its_variables():
    total, seen, model = 0, 0, None
    for batch in range(1):
        batch = batch + 1
        total = total + batch
        both = seen + batch
        seen = both
        assignments = loops.assignments(sys._getframe())
    found = {name: kind for name, (kind, _) in assignments.items()}
    assert (found["batch"], found["total"]) == (Assignment.REMADE, Assignment.EXTENDED)
    assert found["both"] is found["seen"] is Assignment.EXTENDED
    assert (found["model"], model) == (Assignment.OTHER, None)


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("del kept[:-5]", 5),
        ("self.kept = self.kept[-3:]", 3),
        ("MOST = 4\nif len(kept) > MOST:\n    kept.pop(0)", 4),
        ("if len(kept) > 4:\n    print(kept)", None),
        ("while len(kept) > 0:\n    kept.pop()", None),
        ("del other[:-5]", None),
    ],
)
def test_a_length_that_the_code_keeps_to(tmp_path, code, limit):
    (tmp_path / "job.py").write_text(code)
    assert syntax_search.length_limit("self.kept", (str(tmp_path / "job.py"), 1)) == limit


@pytest.mark.parametrize(
    ("code", "lengths"),
    [
        ("if len(self.kept) < 6:\n    self.kept.append(1)", [6]),
        ("if len(kept) > 6:\n    kept.append(1)", []),
        ("if len(kept) < 6:\n    other.append(1)", []),
    ],
)
def test_a_line_that_only_stops_adding_is_named_but_excuses_nothing(tmp_path, code, lengths):
    (file := tmp_path / "job.py").write_text(code)
    assert [
        one.length for one in syntax_search.length_limits("self.kept", (str(file), 1))
    ] == lengths
    assert syntax_search.length_limit("self.kept", (str(file), 1)) is None


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("data = load(epoch)\nloader = Loader(data)", False),
        ("def train():\n    data = load()\ndef other(data):\n    data.extend(more)", False),
        ("data.extend(more)", True),
        ("\ndata = []\ndef add():\n    global data; data = cat([data, more])", True),
    ],
)
def test_a_variable_that_some_line_adds_to(tmp_path, code, expected):
    (file := tmp_path / "job.py").write_text(code)
    assert syntax_search.is_fed("data", (str(file), 2)) is expected


FEEDS = "def validate({}):\n    {}\n    kept.append(1)\n"
CUTS = "def save({}):\n    {}\n    del kept[:-5]\n"


@pytest.mark.parametrize(
    ("feeds", "cuts", "limit"),
    [
        (("", "kept = []"), ("", "kept = []"), None),
        (("", "kept = []"), ("", "pass"), None),
        (("", "pass"), ("", "kept = []"), None),
        (("", "pass"), ("", "global kept; kept = list(kept)"), 5),
        (("", "kept = []"), ("kept", "pass"), 5),
        (("kept", "pass"), ("", "kept = []"), 5),
    ],
)
def test_a_limit_on_another_variable_of_the_same_name_does_not_count(tmp_path, feeds, cuts, limit):
    (file := tmp_path / "job.py").write_text(FEEDS.format(*feeds) + CUTS.format(*cuts))
    assert syntax_search.length_limit("kept", (str(file), 3)) == limit


CELLS = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in (
    "import pytest_memleak; kept = []",
    "def step():\\n    kept.append(bytes(20_000))",
    "print(pytest_memleak.measure(step, max_steps=300))",
):
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_a_leak_in_a_notebook_names_its_cell(tmp_path):
    pytest.importorskip("IPython")
    env = os.environ | {"IPYTHONDIR": str(tmp_path), "PYTHONPATH": str(SUITES.parents[1])}
    said = subprocess.check_output([sys.executable, "-c", CELLS], text=True, env=env)
    assert "Cell In[2]:2   kept.append(bytes(20_000))" in said
