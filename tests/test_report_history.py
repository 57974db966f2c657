"""Many reports as one history, and a result in a notebook."""

import json
from dataclasses import replace

import pytest
from samples import HOSTILE, SCHEMA_1, hostile, result, series

from pytest_memleak import MemleakError, load_history, load_report, measure
from pytest_memleak.__main__ import main
from pytest_memleak.report import history


def marks(tmp_path, results):
    past = history.History.of(history.read(series(tmp_path, [[one] for one in results]))[0])
    return [mark[:3] for mark in past.marks(results[0].nodeid)]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([result(rate=rate) for rate in (0.0, 0.2, 3.0, 3.0)], [(2, "step", "rate")]),
        ([result(peak=peak) for peak in (300.0, 400.0, 400.0)], [(1, "step", "peak")]),
        ([result(rate=0.6 * n) for n in range(5)], [(4, "creep", "rate")]),
        ([result(peak=300.0 + 20 * n) for n in range(4)], [(3, "creep", "peak")]),
        ([result(rate=rate) for rate in (4.0, 0.0, 0.8, 1.6)], [(3, "creep", "rate")]),
        ([result(rate=rate) for rate in (0.0, 0.8, 1.6, 0.8, 0.0)], []),
        ([result(), result(rate=3.0, environment={"torch": "3"})], [(1, "change", "")]),
        ([result(), result(verdict="error", rate=9.0), result()], []),
        ([result(verdict="skipped", ranks=())], []),
    ],
)
def test_marks(tmp_path, results, expected):
    assert marks(tmp_path, results) == expected


def test_the_frame_is_oldest_first_and_mixes_releases(tmp_path):
    paths = series(tmp_path, [[result("a")], [result("a"), result("b")]])
    frame = load_history([*reversed(paths), SCHEMA_1])
    assert list(frame.columns) == [*load_report(SCHEMA_1).columns, "commit", "created"]
    assert frame.created.is_monotonic_increasing
    assert list(frame.commit[:3]) == ["0000000", "0000001", "0000001"]
    assert len(frame) == 3 + len(load_report(SCHEMA_1)) == 3 + len(load_history(SCHEMA_1))
    assert len(load_history(tmp_path)) == 3
    assert load_history([]).empty


def test_a_damaged_file_is_named(tmp_path, capsys):
    paths = series(tmp_path, [[result(rate=rate)] for rate in (0.0, 0.0, 3.0)])
    paths[1].write_text(paths[1].read_text()[:200])
    with pytest.raises(MemleakError, match=rf"{paths[1].name}: the file is cut off"):
        load_history(paths)
    assert main(["history", *map(str, paths), f"--dir={tmp_path}"]) == 2
    said = capsys.readouterr()
    assert paths[1].name in said.err and "0000002 step" in said.out
    assert paths[1].name in (tmp_path / "index.html").read_text("utf-8")


def test_odd_commits_and_times_stay_text(tmp_path, capsys):
    paths = series(tmp_path, [[result(HOSTILE, rate=rate)] for rate in (0.0, 3.0)])
    for path, commit in zip(paths, (1234567, "\n::error::x"), strict=True):
        odd = {"created": "yesterday", "environment": {"commit": commit}}
        path.write_text(json.dumps(json.loads(path.read_text()) | odd))
    assert list(load_history(paths).commit) == ["1234567", "\n::error::x"]
    assert main(["history", *map(str, paths), f"--dir={tmp_path}"]) == 0
    assert not [line for line in capsys.readouterr().out.splitlines() if line.startswith("::")]


def test_a_result_in_a_notebook():
    kept = []
    leak = measure(lambda: kept.append(bytes(10_000)), max_steps=300)
    assert str(leak) == leak.message and "memleak." not in leak.message
    assert all(part in leak._repr_html_() for part in (">leak<", "<polyline", "kept.append"))
    assert str(result()) == "pass: host memory 0 MB per 1,000 steps."
    assert "<img" not in hostile()._repr_html_()
    assert "<svg" not in replace(leak, ranks=())._repr_html_()
