"""The table, Markdown, CSV and workflow commands: they fit, and users' text stays text."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from samples import HOSTILE, hostile, report, result

from pytest_memleak.report import github, html, markdown, samples, table


@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_the_table_fits_and_puts_the_worst_first(encoding):
    tests = result("ok"), result("tests/" * 20 + "é.py::test_é" * 9, 123456.0), hostile()
    lines = table.render(report(*tests), report(result("gone" * 40)), 80, encoding)
    assert max(map(len, lines)) < 80
    figures = [line for line in lines if line.endswith(("#", "█", "_", "▁"))]
    assert [line.split()[-8] for line in figures] == ["123,456", "20", "0"]
    assert "\n".join(lines).encode(encoding).count(b"\n") == len(lines) - 1
    assert figures[0].endswith("#" if encoding == "ascii" else "█")


def test_a_name_that_does_not_fit_its_column_is_shown_whole():
    name = "tests/test_memory.py::test_training_of_the_largest_model[bfloat16]"
    lines = table.render(report(result(name)), None, 80, "ascii")
    assert (lines[1], lines[2].split()[0]) == (name, "pass")


def test_markdown():
    source = markdown.render(report(hostile(), result()), report(result(HOSTILE + "gone")))
    page = MarkdownIt("commonmark").enable("table").render(source)
    assert "<img" not in page
    assert page.count("<td") == 2 * 11
    assert page.count("<pre>") == 1
    assert "1 of 2 tests failed" in page


def test_every_report_says_what_a_step_was():
    tests = report(*(result(name, step_is=f"a {kind}") for name, kind in ("ax", "bx", "cy")))
    lines = table.render(tests, None, 80, "ascii")
    assert not any("A step is" in line for line in lines)  # They differ, so each failure says it.
    assert table.render(report(result(step_is="a x")), None, 80, "ascii")[-1] == "A step is a x."
    failure = report(result(rate=20.0, step_is="a x"))
    assert "A step is a x." not in table.render(failure, None, 80, "ascii")
    assert markdown.render(tests, None).count("| `a x` |") == 2
    assert "A step is a y." in html.render(tests, None)


def test_markdown_fits_a_comment():
    source = markdown.render(report(*(result(f"test_{n}" * 9) for n in range(2000))), None)
    assert len(source) < 65_536
    assert "more tests are in the full report" in source


def test_csv():
    header, *rows = csv.reader(io.StringIO(samples.render([hostile()]), newline=""))
    assert header == ["nodeid", "rank", "signal", "unit", "step", "value"]
    assert rows[1] == [f"'{HOSTILE}", "0", "live", "bytes", "8", "200160000"]


def test_workflow_commands(monkeypatch):
    assert not list(github.commands(report(hostile()), Path("/repo/sub")))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", "/repo")
    (command,) = github.commands(report(hostile(), result()), Path("/repo/sub"))
    properties, _, message = command.removeprefix("::error ").partition("::")
    assert properties.split(",")[:2] == ["file=sub/a%2Cb.py", "line=3"]
    assert properties.count(",") == 2
    assert message.replace("%0A", "\n").replace("%25", "%") == hostile().message
    assert "\n" not in command


def test_a_test_that_is_not_compared_says_so():
    now = report(replace(result(), settings=result().settings | {"compare": False}))
    for render in (markdown.render, html.render, lambda *two: str(table.render(*two, 80, "utf-8"))):
        assert "not compared" in render(now, report(result()))
        assert "not compared" not in render(report(result()), report(result()))
