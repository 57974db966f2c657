"""The debug log. Its variable is read at import, so each test runs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_memleak.support.debug import VARIABLE, suppressed

IMPORTS = "import os, sys\nfrom pytest_memleak.support import debug\n"
RECORDINGS = Path(__file__).parent / "data/recordings"


class Line(NamedTuple):
    pid: int
    message: str


def start(program, folder, log):
    env = {name: value for name, value in os.environ.items() if name != VARIABLE}
    if log is not None:
        env[VARIABLE] = str(log)
    command = [sys.executable, "-B", "-c", IMPORTS + program]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)


def run(program, folder, log="debug.log"):
    with start(program, folder, log) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output


def lines(folder):
    """Fails unless each line is whole: a time, a process and a message."""
    content = (folder / "debug.log").read_text("utf-8")
    found = [re.fullmatch(r"\d+\.\d{3} (\d+) (.*)", line) for line in content.splitlines()]
    assert all(found), content
    return [Line(int(match[1]), match[2]) for match in found]


def test_a_decision_is_logged_with_each_signal(tmp_path):
    program = f"""
from pytest_memleak.command.journal import Journal
from pytest_memleak.settings import Settings
from pytest_memleak.verdict.decide import decide, warm_up_numpy
warm_up_numpy()
recording = Journal({str(RECORDINGS)!r}, "just_over").read().recording.as_if_over()
for budget in (5, 7):
    decide(recording, Settings(max_mb_per_1k=budget))
"""
    run(program, tmp_path)
    over, under = (line.message for line in lines(tmp_path))
    assert "OVER by live" in over and "UNDER by live" in under
    assert all(re.search(rf"{name} \S+ \+- \S+ UNDER", over) for name in ("resident", "threads"))


def test_a_suppressed_error_is_logged_with_its_place(tmp_path):
    program = """\
with debug.suppressed(KeyError):
    {}["absent"]
try:
    int("two\\nlines")
except ValueError as error:
    debug.log_suppressed(error)
"""
    run(program, tmp_path)
    first, second = (line.message for line in lines(tmp_path))
    assert first == "suppressed at __main__:4: KeyError: 'absent'"
    assert second.startswith("suppressed at __main__:6: ValueError")


def test_an_error_that_repeats_is_logged_three_times(tmp_path):
    run("for _ in range(100):\n    with debug.suppressed(KeyError): {}[0]", tmp_path)
    assert len(lines(tmp_path)) == 3


def test_other_errors_are_not_suppressed():
    with pytest.raises(ValueError), suppressed(KeyError):
        raise ValueError


def test_several_processes_append_whole_lines_to_one_file(tmp_path):
    (tmp_path / "debug.log").write_text("1.000 1 from an earlier run\n")
    program = "for number in range(200): debug.log(f'{number} ' + 'x' * 5000 + '\\nend')"
    processes = [start(program, tmp_path, "debug.log") for _ in range(3)]
    for process in processes:
        process.communicate()
    earlier, *logged = lines(tmp_path)
    assert earlier == (1, "from an earlier run")
    expected = [f"{number} {'x' * 5000}\\nend" for number in range(200)]
    for process in processes:
        assert [line.message for line in logged if line.pid == process.pid] == expected


def test_a_child_in_another_folder_finds_the_same_file(tmp_path):
    (tmp_path / "other").mkdir()
    program = f"""
import subprocess
os.chdir("other")
debug.log("parent")
subprocess.run([sys.executable, "-c", {IMPORTS + "debug.log('child')"!r}], check=True)
"""
    run(program, tmp_path)
    assert [line.message for line in lines(tmp_path)] == ["parent", "child"]


@pytest.mark.parametrize("path", ["absent/debug.log", "."])
def test_a_path_that_cannot_be_written_gives_a_clear_error(tmp_path, path):
    program = """
from pytest_memleak import MemleakError
debug.log("This is lost, and raises nothing.")
try:
    debug.check_writable()
except MemleakError as error:
    print(error)
"""
    said = run(program, tmp_path, path)
    assert re.fullmatch(rf"cannot write {VARIABLE}=(.*): \w[\w ]+\n", said)[1] == str(
        (tmp_path / path).resolve()
    )


@pytest.mark.parametrize("log", [None, ""])
def test_nothing_is_opened_without_the_variable(tmp_path, log):
    program = """
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments))
assert not debug.is_on()
debug.check_writable()
debug.log("unseen")
with debug.suppressed(KeyError):
    {}[0]
"""
    assert run(program, tmp_path, log) == ""
    assert not any(tmp_path.iterdir())
