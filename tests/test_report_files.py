"""Reports on disk: reading what people save, refusing what is not one, and losing nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import SCHEMA_1, report, result

from pytest_memleak import MemleakError, load_report
from pytest_memleak.report import files, html, markdown, table
from pytest_memleak.support.codec import encode

TEXT = SCHEMA_1.read_text("utf-8")


def test_schema_1_opens_whole():
    stored, read = json.loads(TEXT), encode(files.read(SCHEMA_1))

    def contained(old, new):
        if isinstance(old, dict):
            return all(key in new and contained(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(contained, old, new))
        return old == new

    assert stored.pop("schema") == 1
    assert contained(stored, read)


def test_frames():
    tests, samples = load_report(SCHEMA_1), load_report(SCHEMA_1, samples=True)
    assert {"leak", "pass"} <= set(tests["verdict"])
    assert tests["cuda_mb_per_1k"].isna().all()
    assert set(samples["nodeid"]) <= set(tests["nodeid"])
    assert samples.groupby(["nodeid", "rank", "signal"]).size().max() <= 120


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_another_way_reads_the_same(tmp_path, encoding):
    text = json.dumps(json.loads(TEXT), indent=4, sort_keys=True, ensure_ascii=False)
    (tmp_path / "saved.json").write_bytes(f"{text}\n".replace("\n", "\r\n").encode(encoding))
    assert files.read(tmp_path / "saved.json") == files.read(SCHEMA_1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\ufeff\r\n", "is empty"),
        ("<html>404</html>", "not valid JSON"),
        ('{"schema": 1, "tests": [],}', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"tests": []}', "not a pytest-memleak report"),
        ('{"schema": 2, "tests": []}', "newer schema 2.*upgrade"),
        ('{"schema": 1, "tests": [{"nodeid": "a"}]}', r"tests\[0\] has no 'verdict'"),
        ('{"schema": 1, "tests": [{"nodeid": "a", "verdict": "fine"}]}', "unknown verdict"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content, "utf-8")
    with pytest.raises(MemleakError, match=rf"baseline \S+bad.json: .*{cause}"):
        files.read(tmp_path / "bad.json", "baseline")


def test_a_huge_file_is_not_read(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(256 * 10**6 + 1)
    with pytest.raises(MemleakError, match="over 256 MB"):
        files.read(tmp_path / "huge.json")


seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(1, len(TEXT.rstrip()) - 1))
def test_a_file_cut_anywhere_is_cut_off(tmp_path_factory, length):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(TEXT[:length], "utf-8")
    with pytest.raises(MemleakError, match="cut off"):
        files.read(path)


@seeded
@given(
    st.data(),
    st.sampled_from([None, True, -1, 1e308, 10**30, 10**400, "text", [], [1], {}, {"a": []}]),
)
def test_any_changed_value_renders_or_is_refused(tmp_path_factory, data, value):
    whole = parent = json.loads(json.dumps({"schema": 1, **encode(report(result(rate=9.0)))}))
    key = "tests"
    while isinstance(child := parent[key], dict | list) and child:
        keys = list(child) if isinstance(child, dict) else range(len(child))
        parent, key = child, data.draw(st.sampled_from(keys))
    parent[key] = value
    path = tmp_path_factory.getbasetemp() / "changed.json"
    path.write_text(json.dumps(whole))
    try:
        read = files.read(path)
    except MemleakError as error:
        assert "changed.json" in str(error)
    else:
        assert table.render(read, read, 80, "ascii") and markdown.render(read, read)
        assert html._charts(read.tests[0], read.tests[0], 12) is not None


def test_a_write_that_runs_out_of_room_leaves_the_whole_old_report(tmp_path):
    files.write_json(report(result()), tmp_path / "new.json")
    folder = tmp_path / "memleak-report"
    folder.mkdir()
    names = ("report.json", "summary.md", "samples.csv", "index.html")
    for name in names:
        (folder / name).write_text("old")
    # All but the page, which is written last, fit under this limit.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)); "
    said = merge(tmp_path, "new.json", first=limit)
    assert said.endswith("File too large; the earlier report is unchanged\nexit 2\n")
    assert {p.name: p.read_text() for p in folder.iterdir()} == dict.fromkeys(names, "old")


@pytest.mark.parametrize("head", ['{"rows": [', '{"schema": 1, "nodeid": 1, "tests": ['])
def test_a_large_file_of_another_kind_is_refused_unparsed(tmp_path, head):
    # Parsing would find that it is cut off.
    (tmp_path / "other.json").write_text(head + "[]," * 10**6)
    with pytest.raises(MemleakError, match=r"other\.json: this is not a pytest-memleak report"):
        files.read(tmp_path / "other.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_report_is_read(tmp_path, encoding):
    whole = {"schema": 1, **encode(report(*(result(f"test_{n}") for n in range(1000))))}
    (tmp_path / "large.json").write_text(json.dumps(whole, separators=(",", ":")), encoding)
    assert (tmp_path / "large.json").stat().st_size > 10**6
    assert len(files.read(tmp_path / "large.json").tests) == 1000


def test_an_endless_file_is_refused():
    with pytest.raises(MemleakError, match="too large"):
        files.read(Path("/dev/zero"))


def merge(folder, *arguments, first=""):
    program = first + (
        "import sys; from pytest_memleak.__main__ import main; code = main(); "
        "assert 'torch' not in sys.modules; print('exit', code)"
    )
    command = [sys.executable, "-c", program, "report", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return done.stderr + done.stdout


def test_merging_shards(tmp_path):
    files.write_json(report(result("a", 0.0), result("gone")), tmp_path / "main.json")
    files.write_json(report(result("a", 3.0)), tmp_path / "A.json")
    files.write_json(report(result("b")), tmp_path / "B.json")
    (tmp_path / "memleak-report").mkdir()
    (tmp_path / "memleak-report/notes.txt").touch()
    assert merge(tmp_path, "A.json", "B.json").endswith("exit 0\n")
    assert list(load_report(tmp_path / "memleak-report")["nodeid"]) == ["a", "b"]
    assert (tmp_path / "memleak-report/notes.txt").exists()
    output = merge(tmp_path, "A.json", "B.json", "--baseline", "main.json")
    for part in ("0 MB per 1,000 steps before, 3 now", "New: b", "not run: gone", "exit 1"):
        assert part in output
    assert merge(tmp_path, "C.json") == "error: report C.json: the file does not exist\nexit 2\n"


def test_a_reader_that_has_left_changes_neither_the_files_nor_the_exit_code(tmp_path):
    files.write_json(report(result("a")), tmp_path / "a.json")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "pytest_memleak", "report", "a.json"]
    with open(writing, "wb") as pipe:
        done = subprocess.run(command, cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (tmp_path / "memleak-report/index.html").exists()
