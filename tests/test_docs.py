"""Runs every example of the manual, and checks its links and that its reference is whole.

A page's blocks run in order, in a folder of their own. A block whose first line is a file's name is
saved. A `sh` block is run, and the `text` block after it is an excerpt of what it prints.
"""

import dataclasses
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import JOB, ONLY_OURS, needs_a_cuda_build

from pytest_memleak import __main__, result, settings
from pytest_memleak.support.keywords import KEYWORDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# `.ci/run` runs the commands that install and test the project, and test_action.py checks the YAML.
INSTALLS = ("python3 -m venv", "tox ")
SLURM = {"scontrol": "echo 127.0.0.1", "srun": '"$@" & "$@"; wait'}  # two nodes in one


def examples(page):
    blocks = [block for block in BLOCK.findall(page.read_text()) if block[0] != "yaml"]
    return (
        [] if page.stem == "contributing" else [b for b in blocks if not b[1].startswith(INSTALLS)]
    )


def case(page):
    marks = [] if page.name == "README.md" else [pytest.mark.slow]
    if any("simulate" in text for _, text in examples(page)):
        marks += [pytest.mark.cuda, needs_a_cuda_build]
    return pytest.param(page, id=page.stem, marks=marks)


def without_figures(text):
    """Leaves out what differs between runs: numbers with their units, charts, and the layout."""
    text = re.sub(
        r"[-+]?\d[\d,.]*( (bytes|[KMGT]B|seconds?|minutes?|hours?|days?))?|[▁-█]+", "#", text
    )
    return " ".join(text.split())


def shell(command, folder, free_port):
    env = os.environ | JOB | ONLY_OURS | {"SLURM_NNODES": "2", "PORT": str(free_port)}
    env |= {"PATH": f"{folder / 'slurm'}{os.pathsep}{env['PATH']}", "COLUMNS": "100"}
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return done.returncode, done.stdout


def prepare(folder):
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("test_*"))
    (folder / "slurm").mkdir()
    for name, script in SLURM.items():
        (folder / "slurm" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "slurm" / name).chmod(0o755)


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_do_what_the_page_says(page, tmp_path, free_port):
    prepare(tmp_path)
    blocks, unused = examples(page), set()
    for (kind, text), (next_kind, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if kind in ("python", "ini"):
            name = re.match(r"# (\S+)\n", text)[1]
            (tmp_path / name).write_text(text)
            unused |= {name} if kind == "python" else set()
        elif kind == "sh":
            code, said = shell(text, tmp_path, free_port)
            unused = {name for name in unused if name not in text and "--memleak-only" not in text}
            assert code == 0 or next_kind == "text", said
            for line in shown.splitlines() if next_kind == "text" else ():
                assert without_figures(line) in without_figures(said), said
    if unused:
        code, said = shell(f"{sys.executable} -m pytest {' '.join(unused)}", tmp_path, free_port)
        assert code == 0, said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def missing_from(page, names):
    written = (ROOT / "docs/reference" / page).read_text()
    return [name for name in names if not re.search(f"`{re.escape(name)}[`= ]", written)]


def test_the_reference_has_every_keyword_verdict_check_and_flag(pytestconfig):
    flags = [
        f"--{name}".replace("_", "-") for name in vars(pytestconfig.option) if "memleak" in name
    ]
    assert missing_from("tests.md", [*KEYWORDS, *result.VERDICTS, *settings.CHECKS, *flags]) == []
    of_commands = set(re.findall(r'"(--[a-z-]+)"', Path(__main__.__file__).read_text()))
    assert missing_from("commands.md", of_commands) == []


def test_the_reference_has_every_key_of_the_json():
    kinds = [kind for kind in vars(result).values() if dataclasses.is_dataclass(kind)]
    keys = {
        key.name
        for kind in kinds
        if kind is not result.Unfinished
        for key in dataclasses.fields(kind)
    }
    assert missing_from("reports.md", keys) == []
