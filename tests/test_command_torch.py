"""`pytest-memleak run` on real training: launchers, nodes, and that it changes no number."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from harness import JOB, SUITES, Watched, marked_line, slow

from pytest_memleak import load_report

KEPT, NATIVE = (marked_line(SUITES / "job.py", tag) for tag in ("kept", "native"))


@pytest.fixture
def folder(tmp_path):
    shutil.copy(SUITES / "job.py", tmp_path)
    return tmp_path


@pytest.mark.slow
def test_a_diagnosis_changes_no_weight(folder):
    job = ["python", "job.py", "native", "2000", "20000"]
    done = Watched(folder, *job).wait()
    done.assert_ended(1, "leak", f"job.py:{NATIVE} .*Native memory", "A step is an optimizer step")
    assert (done.entry["steps"], done.entry["host_mb_per_1k"]) == (
        2000,
        pytest.approx(20, rel=0.03),
    )
    assert done.stdout == subprocess.check_output(job, cwd=folder, env=os.environ | JOB, text=True)


@pytest.mark.slow
def test_endless_inference_with_a_loader(folder):
    done = Watched(folder, "--stop", "python", "job.py", "infer", str(10**9), "0").wait()
    done.assert_ended(0, "pass", "A step is an outermost call of a module")
    (rank,) = done.entry["ranks"]
    assert "children" in [signal["name"] for signal in rank["signals"]]


RESTARTS = """
import os, torch
model = torch.nn.Linear(8, 8)
for step in range(400):
    model(torch.ones(8))
    assert step < 5 or os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
"""


@pytest.mark.slow
def test_a_job_that_torchrun_restarts(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTS)
    torchrun = "python -m torch.distributed.run --max-restarts=1 --rdzv-backend=c10d"
    done = Watched(tmp_path, *torchrun.split(), "--rdzv-endpoint=127.0.0.1:0", "job.py").wait()
    done.assert_ended(0, "pass", "restarted the job 1 time")
    assert (len(done.entry["ranks"]), done.entry["steps"]) == (1, 400)


COLLECTIVES = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for step in range(600):
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
"""


def test_the_flight_recorder_is_no_growth(tmp_path):
    (tmp_path / "job.py").write_text(COLLECTIVES)
    done = Watched(tmp_path, "--step=job.py:4", "python", "job.py").wait()
    done.assert_ended(0, "pass")
    assert done.entry["host_mb_per_1k"] == pytest.approx(0, abs=0.5)


@pytest.mark.slow
def test_spawned_ranks(folder):
    done = Watched(folder, "python", "job.py", "spawn", "400", "20000").wait()
    done.assert_ended(1, "leak", f"on rank 1 grows 2.*Within the budget: rank 0.*job.py:{KEPT}")
    assert (len(done.entry["ranks"]), done.entry["checks"]) == (2, [])


@pytest.fixture
def namespaces():
    """Two hosts on a cable, which is called eth0 in each."""
    names = [f"memleak{os.getpid()}{end}" for end in "ab"]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces take root and iproute2")
        ip(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.99.0.{number}/24 dev eth0")
            for device in ("lo", "eth0"):
                ip(f"-n {name} link set {device} up")
        yield names


@pytest.mark.slow
def test_two_nodes_are_merged_by_global_rank(folder, namespaces):
    nodes = []
    for node, name in enumerate(namespaces):
        (folder / name).mkdir()
        torchrun = f"python -m torch.distributed.run --nnodes=2 --node-rank={node}"
        job = f"{torchrun} --master-addr=10.99.0.1 ../job.py train 400 20000".split()
        inside = ["ip", "netns", "exec", name]
        nodes.append(
            Watched(folder / name, *job, prefix=inside, env={"GLOO_SOCKET_IFNAME": "eth0"})
        )
    nodes[0].wait().assert_ended(0, "pass", "Not measured here: rank 1")
    nodes[1].wait().assert_ended(1, "leak", "on rank 1 grows")

    def merge(*files):
        command = [sys.executable, "-m", "pytest_memleak", "report", *files]
        assert subprocess.run(command, cwd=folder, capture_output=True).returncode == 1
        ((verdict, message),) = load_report(folder / "memleak-report")[
            ["verdict", "message"]
        ].values
        return verdict, message

    verdict, message = merge(*folder.glob("*/out*.json"))
    assert verdict == "leak"
    assert all(part in message for part in ("on rank 1", "budget: rank 0", f"job.py:{KEPT}"))
    assert "Not measured here" not in message
    verdict, message = merge(nodes[0].folder / "out.json")
    assert (verdict, message.splitlines()[0]) == (
        "error",
        "Rank 1 measured nothing: its node's file is missing.",
    )


@pytest.mark.parametrize(
    ("situation", "options", "code", "verdict", "said"),
    [
        slow("epoch_climb", "max_steps=300", 1, "leak", "In DataLoader worker 0: `dataset.cache`"),
        ("native_attention", "max_steps=300", 1, "leak", r"libc.malloc\(10_000\)"),
        slow("two_ranks", "", 0, "pass", r"\[group-unused\]"),
        slow("no_sampler", "", 0, "pass", r"\[same-batches\]"),
        slow(
            "fine_tune_peak",
            "max_peak_host_mb=750 steps=6 max_mb_per_1k=inf",
            1,
            "over_peak",
            "peaks at 1,",
        ),
    ],
)
def test_the_situations_as_scripts(tmp_path, situation, options, code, verdict, said):
    script = SUITES.parents[1] / "examples/scripts/train.sh"
    options = [f"--set={option}" for option in options.split()]
    done = Watched(tmp_path, "--stop", *options, "bash", script, situation, "broken").wait()
    done.assert_ended(code, verdict, said)
    names = {check["name"] for check in done.entry["checks"]}
    assert len(names - {"event-not-covered"}) == (verdict == "pass")  # 300 steps miss the epoch
