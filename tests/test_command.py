"""`pytest-memleak run` on jobs without torch: steps, signals, deaths and bad input."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from harness import SUITES, Watched, marked_line
from hypothesis import given, settings
from hypothesis import strategies as st

import pytest_memleak
from pytest_memleak import MemleakError
from pytest_memleak.command.names import script_name
from pytest_memleak.distributed import position
from pytest_memleak.steps.instrument import Target

STEP = "--step=serve:handle"
CULPRIT, LOOP = (marked_line(SUITES / "serve.py", tag) for tag in ("serve", "loop"))


@pytest.fixture
def start(tmp_path):
    shutil.copy(SUITES / "serve.py", tmp_path)
    started = []

    def start(*arguments, **options):
        started.append(Watched(tmp_path, *map(str, arguments), **options))
        return started[-1]

    yield start
    for watched in started:
        if watched.process.poll() is None:
            for process in psutil.Process(watched.process.pid).children(recursive=True):
                process.kill()
            watched.process.kill()
            watched.wait()


@pytest.mark.parametrize(
    ("step", "python"),
    [
        (STEP, ["serve.py"]),
        (STEP, ["-m", "serve"]),
        (STEP, ["-c", "import serve; serve.main()"]),
        (f"--step=serve.py:{LOOP}", ["serve.py"]),
        (
            f"--step=serve.py:{LOOP + 1}",
            ["-c", "import runpy; runpy.run_path('serve.py', None, '__main__')"],
        ),
    ],
)
def test_a_leak_has_its_rate_its_line_and_the_time_left(start, step, python):
    done = start(step, "--", "python", *python, 1000, 20_000).wait()
    done.assert_ended(1, "leak", "`kept` holds", r"that is in about \d+ \w+")
    assert done.entry["host_mb_per_1k"] == pytest.approx(20, rel=0.03)
    assert (done.entry["steps"], done.entry["findings"][0]["line"]) == (1000, CULPRIT)


def test_a_function_that_is_compiled(start):
    program = "import time\nfor _ in range(300): time.sleep(0)"
    done = start("--step=time:sleep", "python", "-c", program).wait()
    done.assert_ended(0, "pass")
    assert done.entry["steps"] == 300


def test_a_script_keeps_its_streams_and_its_secrets(start, tmp_path):
    (tmp_path / "train.sh").write_text(
        "mkdir elsewhere; cd elsewhere; export PYTHONPATH=/nowhere\n"
        'python ../serve.py 500 0 "print(input())" | cat'
    )
    (tmp_path / "input").write_text("typed\n")
    with open(tmp_path / "input") as typed:
        arguments = STEP, "--dir=page", "bash", "train.sh", "--token=s3cret"
        done = start(*arguments, stdin=typed, env={"TOKEN": "s3cret"}).wait()
    done.assert_ended(0, "pass")
    assert (done.stdout, done.entry["nodeid"]) == ("typed\n", "train.sh")
    written = [tmp_path / "out.json", *(tmp_path / "page").iterdir()]
    assert len(written) == 5
    assert not [file for file in written if "s3cret" in file.read_text("utf-8")]


def test_two_jobs_in_a_row(start):
    done = start(STEP, "sh", "-c", "python serve.py 500 0; python serve.py 500 20000").wait()
    done.assert_ended(1, "leak", "on rank 1 grows 20", "Rank 1 is serve.py", "budget: rank 0")


def test_a_cache_that_fills_is_neither_announced_nor_failed(start, tmp_path):
    source = (tmp_path / "serve.py").read_text()
    (tmp_path / "serve.py").write_text(source.replace("if size:", "if len(kept) < 300:"))
    done = start(STEP, "python", "serve.py", 3000, 20_000).wait()
    done.assert_ended(0, "pass", "levelled off")
    assert "leaks" not in done.stderr


def test_it_speaks_once_while_the_job_runs_and_outlives_it(start, tmp_path):
    watched = start(
        STEP,
        "--set=max_steps=500",
        "--dir=page",
        "python",
        "serve.py",
        2000,
        20_000,
        "time.sleep(300)",
    )
    watched.wait_until(lambda: "leaks" in watched.stderr and (tmp_path / "ready").exists())
    assert f"serve.py:{CULPRIT}" in watched.stderr
    assert watched.entry["verdict"] == "leak"
    os.kill(int((tmp_path / "ready").read_text()), signal.SIGKILL)
    watched.wait().assert_ended(137, "leak", "killed by SIGKILL")
    assert watched.stderr.count("this job leaks") == 1
    assert watched.entry["findings"][0]["line"] == CULPRIT
    assert watched.entry["ranks"][0]["signals"][0]["steps"][-1] > 1900
    assert "Plotly" in (tmp_path / "page/index.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("job", "code", "verdict", "said"),
    [
        ((500, 0, "sys.exit(7)"), 7, "error", "exited with code 7.*within the budget"),
        ((500, 0, "1 / 0"), 1, "error", "ZeroDivisionError.*code 1"),
        ((20, 30_000_000, "os.kill(os.getpid(), 9)"), 137, "leak", "grows (29,9|30,0).*SIGKILL"),
        ((5, 0), 1, "error", "Too few steps.*--step"),
        ((0, 0), 1, "error", "ran serve.py, but never reached --step"),
    ],
)
def test_a_job_that_fails_or_is_short_never_passes(start, job, code, verdict, said):
    start(STEP, "python", "serve.py", *job).wait().assert_ended(code, verdict, said)


@pytest.mark.parametrize(("size", "code", "verdict"), [(0, 0, "pass"), (20_000, 1, "leak")])
def test_stop_ends_all_that_the_job_started(start, tmp_path, size, code, verdict):
    source = (tmp_path / "serve.py").read_text()
    (tmp_path / "serve.py").write_text(
        source.replace("        handle()", "        handle(); time.sleep(1e-4)")
    )
    script = f"(setsid sleep 300 & echo $! > daemon); python serve.py {10**9} {size}; touch went-on"
    done = start("--stop", STEP, "--set=max_steps=500", "sh", "-c", script).wait()
    done.assert_ended(code, verdict)
    daemon = int((tmp_path / "daemon").read_text())
    assert not psutil.pid_exists(daemon) or psutil.Process(daemon).status() == "zombie"
    assert not (tmp_path / "went-on").exists()
    assert len(done.entry["findings"]) == code


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_job_once(start, tmp_path, send, number):
    waits = (
        f"signal.signal({int(number)}, note); open('armed', 'w'); signal.pause(); time.sleep(1.5)"
    )
    watched = start(
        *(STEP, "bash", "-c", f'python serve.py 500 0 "{waits}"; exit $?'),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    watched.wait_until((tmp_path / "armed").exists)
    send(watched.process.pid, number)
    watched.wait().assert_ended(*((0, "pass") if number == signal.SIGINT else (143, "error")))
    assert (tmp_path / "signals").read_text() == f"{number.name}\n"


FOLDER = "os.environ['PYTEST_MEMLEAK_JOB']"


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (
            "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",
            "File too large",
        ),
        (f"import shutil; shutil.rmtree({FOLDER})", "folder was removed"),
        (
            f"[open(f, 'a').write('[5, 1') for f in pathlib.Path({FOLDER}).glob('*.samples')]",
            "cannot be read",
        ),
    ],
)
def test_a_fault_of_ours_spares_the_job(start, harm, said):
    afterwards = f"{harm}\nfor _ in range(500): handle()\nprint('done')"
    done = start(STEP, "python", "serve.py", 500, 0, afterwards).wait()
    done.assert_ended(1, "error", f"could not be measured, and ran on: .*{said}")
    assert done.stdout == "done\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["python", "serve.py", 500, 0], "ran serve.py, but no optimizer.*--step"),
        (["python", "-S", "serve.py", 500, 0], "no Python that has pytest-memleak installed"),
        (
            ["--step=serve:absent", "python", "serve.py", 500, 0],
            "function absent, which .* does not define",
        ),
        (["--step=json:absent", "python", "serve.py", 500, 0], "has no attribute 'absent'"),
    ],
)
def test_nothing_measured_says_why(start, arguments, said):
    start(*arguments).wait().assert_ended(1, "error", said)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent-command"], "cannot start absent-command: No such file"),
        (["./serve.py"], "cannot start ./serve.py: Permission denied"),
        (["--"], "give the command"),
        (["--step=serve", "true"], "MODULE:FUNCTION or FILE.py:LINE"),
        (["--step=serve.py:2", "true"], "line 2 of serve.py, which has no statement"),
        (["--set=ranks=2", "true"], "ranks cannot be set"),
        (["--set=max_step=2", "true"], "did you mean 'max_steps'"),
        (["--dir=serve.py/page", "true"], "is a file, not a folder"),
        (["--baseline=absent.json", "true"], "does not exist"),
    ],
)
def test_bad_input_starts_nothing(start, tmp_path, arguments, said):
    done = start(*arguments).wait()
    assert done.code == 2
    assert said in done.stderr
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(("first", "verdict"), [(95_000, "leak"), (100_000, "pass")])
def test_a_leak_that_begins_late_in_a_long_job(start, tmp_path, first, verdict):
    (tmp_path / "late.py").write_text(
        f"kept = []\nfor i in range(100_000):\n    i < {first} or kept.append(bytes(50_000))"
    )
    start("--step=late.py:3", "python", "late.py").wait().assert_ended(verdict == "leak", verdict)


def test_a_trainer_left_in_the_background_is_watched_to_its_end(start):
    later = "time.sleep(1); size = 20_000"
    later += "\nfor _ in range(2000): kept.append(bytes(size)); handle()"
    script = f"python serve.py 300 0 '{later}' & until [ -e ready ]; do sleep 0.1; done; sleep 0.3"
    start(STEP, "sh", "-c", script).wait().assert_ended(1, "leak")


@pytest.mark.parametrize("before", ["true", "python serve.py 300 0"])
def test_a_trainer_that_starts_as_its_script_ends(start, before):
    script = f"{before}; (sleep 1; nohup python serve.py 1000 20000) &"
    start(STEP, "sh", "-c", script).wait().assert_ended(1, "leak")


def test_a_server_in_the_background_is_not_waited_for(start, tmp_path):
    script = "sleep 250 & echo $! > server; python serve.py 300 0"
    done = start(STEP, "sh", "-c", script).wait()
    server = psutil.Process(int((tmp_path / "server").read_text()))
    assert server.status() == "sleeping"
    server.kill()
    done.assert_ended(0, "pass")


@pytest.mark.parametrize(
    ("end", "code", "verdict", "said"),
    [
        ("time.sleep(0.3); os.kill(os.getpid(), 9)", 1, "error", "SIGKILL.*does not show that"),
        ("1 / 0", 1, "error", "uncaught ZeroDivisionError"),
        ("os._exit(0)", 0, "pass", "1 pass"),
    ],
)
def test_a_death_behind_a_pipe(start, end, code, verdict, said):
    done = start(STEP, "sh", "-c", f"python serve.py 500 0 '{end}' | tee log").wait()
    done.assert_ended(code, verdict, said)
    assert ("This pass saw" in str(done.entry["ranks"][0]["notes"])) == (verdict == "pass")


def test_a_cleaner_of_temporary_files_takes_the_idle_ones(start):
    cleans = f"[os.unlink({FOLDER} + '/' + name) for name in ('no-fault', 'job', 'step')]"
    script = f'python serve.py 300 0 "{cleans}; time.sleep(1)"; python serve.py 300 0'
    done = start(STEP, "sh", "-c", script).wait()
    done.assert_ended(0, "pass")
    assert len(done.entry["ranks"]) == 2


def test_a_package_installed_with_target(start, tmp_path):
    """The job's Python has an environment of its own, and finds all packages on PYTHONPATH."""
    venv.create(tmp_path / "bare")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('its own')")
    homes = (str(Path(module.__file__).parents[1]) for module in (pytest_memleak, pytest))
    env = {"PYTHONPATH": os.pathsep.join(["own", *homes])}
    done = start(STEP, "bare/bin/python", "serve.py", 500, 20_000, env=env).wait()
    done.assert_ended(1, "leak", f"serve.py:{CULPRIT}")
    assert done.stdout == "its own\n" * 2  # in the watcher, and in the job


@pytest.mark.parametrize(
    ("env", "sharers"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8),
        ({}, 1),
    ],
)
def test_the_ranks_on_a_node_without_torchrun(monkeypatch, env, sharers):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert position.ranks_on_this_machine(position.Position()) == sharers


def test_a_step_that_is_sent_by_value_runs_elsewhere(start):
    receives = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    sends = (
        "import cloudpickle, subprocess; subprocess.run("
        f"[sys.executable, '-c', {receives!r}], input=cloudpickle.dumps(handle), env={{}})"
    )
    done = start(STEP, "python", "serve.py", 300, 0, sends).wait()
    done.assert_ended(0, "pass")
    assert done.stdout == "None\n"


def test_a_step_that_another_compiler_reads_is_refused(start, tmp_path):
    (tmp_path / "fast.py").write_text("@numba.njit(cache=True)\ndef kernel():\n    pass")
    done = start("--step=fast.py:kernel", "true").wait()
    assert (done.code, "which @numba.njit compiles" in done.stderr) == (2, True)


def test_a_local_rank_that_never_steps_is_an_error(start):
    done = start(STEP, "sh", "-c", "RANK=0 WORLD_SIZE=2 python serve.py 300 0").wait()
    done.assert_ended(1, "error", "Rank 1 measured nothing")


def test_a_process_that_only_warms_up_does_not_hold_the_verdict_up(start):
    forks = "if os.fork(): os.wait()\nwhile True: handle(); time.sleep(1e-4)"
    done = start("--stop", STEP, "python", "serve.py", 1, 0, forks).wait()
    done.assert_ended(0, "pass", "Not judged, as it took only a few steps")


def test_a_signal_that_the_command_handles_goes_no_further(start, tmp_path):
    waits = "signal.signal(15, note); open('armed', 'w'); signal.pause(); time.sleep(1)"
    script = f'python serve.py 500 0 "{waits}" & trap "kill $!" TERM; wait; wait'
    watched = start(STEP, "bash", "-c", script)
    watched.wait_until((tmp_path / "armed").exists)
    watched.process.terminate()
    watched.wait().assert_ended(0, "pass")
    assert (tmp_path / "signals").read_text() == "SIGTERM\n"


UNHARMED = {
    "an error from a signal handler": """
def late(*_):
    raise ZeroDivisionError
signal.signal(signal.SIGALRM, late)
for _ in range(30):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        for _ in range(10**6):
            handle()
    except ZeroDivisionError:
        continue
    sys.exit(3)
""",
    "closed descriptors": """
os.closerange(3, 64)
files = [open("serve.py", "rb") for _ in range(8)]
for _ in range(500):
    handle()
assert all(file.read() for file in files)
""",
}


@pytest.mark.parametrize("afterwards", UNHARMED)
def test_the_job_is_not_harmed_by(start, afterwards):
    start(STEP, "python", "serve.py", 300, 0, UNHARMED[afterwards]).wait().assert_ended(0, "pass")


def test_a_function_that_a_module_imports_stays_itself(start, tmp_path):
    (tmp_path / "api.py").write_text("from serve import handle\nfrom pathlib import Path")
    program = "import api, pickle, serve; pickle.dumps(api.handle); serve.main()"
    done = start("--step=api:handle", "python", "-c", program, 300, 0).wait()
    done.assert_ended(0, "pass")
    assert done.entry["steps"] == 300
    done = start("--step=api:Path", "python", "-c", program, 300, 0).wait()
    done.assert_ended(1, "error", "Path, which is no function")


def test_a_baseline(start, tmp_path):
    start(STEP, "python", "serve.py", 2000, 0).wait().assert_ended(0, "pass")
    (tmp_path / "out.json").rename(tmp_path / "main.json")
    done = start(STEP, "--baseline=main.json", "python", "serve.py", 2000, 3000).wait()
    done.assert_ended(1, "regression", "grows more than in the baseline")


def test_a_trainer_installed_with_pip_is_the_users_code(start, tmp_path):
    package = tmp_path / "site-packages/trainer"
    package.mkdir(parents=True)
    (tmp_path / "serve.py").rename(package / "__main__.py")
    step = "--step=trainer.__main__:handle"
    done = start(
        step, "python", "-m", "trainer", 500, 20_000, env={"PYTHONPATH": "site-packages"}
    ).wait()
    done.assert_ended(1, "leak", f"__main__.py:{CULPRIT}")


def test_a_python_that_is_not_watched_imports_nothing_of_ours():
    assert (Path(pytest.__file__).parents[1] / "pytest_memleak.pth").exists()
    program = "import json, sys; print(json.dumps([m for m in sys.modules if 'memleak' in m]))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == []


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("bash jobs/train.sh --token x", "train.sh"),
        ("python -m pkg.train cfg.py", "pkg.train"),
        ("python -m torch.distributed.run --rdzv-conf=a.py train.py", "train.py"),
        ("/usr/bin/python -c token.py", "python"),
        ("train -m secret", "train"),
        ("python ./tool -m secret train.py", "tool"),
    ],
)
def test_names(command, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    for file in ("jobs/train.sh", "train.py", "tool"):
        (tmp_path / file).touch()
    assert script_name(command.split()) == name


@settings(derandomize=True, database=None)
@given(st.text("ab.py:/10- ", max_size=12))
def test_any_step_is_understood_or_refused(said):
    try:
        target = Target.parse(said)
    except MemleakError as error:
        assert repr(said) in str(error)
    else:
        assert Target.parse(":".join(target)) == target
