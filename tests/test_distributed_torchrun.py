"""`torchrun -m pytest`: the processes already are the ranks."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from harness import ONLY_OURS, SUITES

TORCHRUN = ("-m", "torch.distributed.run", "--master-addr=127.0.0.1")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
RECORD_OUTCOMES = """
import os

def pytest_runtest_logreport(report):
    with open(f"outcomes{os.environ['RANK']}", "a") as file:
        print(report.nodeid, report.when, report.outcome, file=file)
"""
OWN_GROUP = """
import pytest
import torch.distributed as dist

@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    os.environ["GROUP"] = str(id(dist.group.WORLD))
    yield
    dist.barrier()
    print("THE GROUP IS ALIVE")
    dist.destroy_process_group()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--master-port={probe.getsockname()[1]}"


@pytest.mark.slow
def test_one_node_with_the_users_own_group(run_suite):
    suite = run_suite(
        "torchrun",
        *("-s", "-k", "not raises"),
        launcher=(*TORCHRUN, free_port(), "--nproc-per-node=2"),
        files={"conftest.py": RECORD_OUTCOMES + OWN_GROUP},
        env=LOOPBACK,
    )
    for name in ("clean[0]", "clean[2]", "group_is_the_conftests", "after_a_failure"):
        suite[name].assert_passed()
    for name in ("leak", "no_ranks"):
        suite[name].assert_failed("leak")
        assert [rank["verdict"] for rank in suite[name].entry["ranks"]] == ["pass", "leak"]
    assert not suite["no_ranks"].checks
    assert suite["other_size"].outcome == "skipped"
    assert "needs 4 ranks, and torchrun gave 2" in suite["other_size"].text
    assert suite.stdout.count("THE GROUP IS ALIVE") == 2
    assert (suite.folder / "outcomes0").read_text() == (suite.folder / "outcomes1").read_text()


@pytest.mark.slow
def test_two_nodes(tmp_path):
    port, agents = free_port(), []
    for node in (0, 1):
        folder = tmp_path / str(node)
        folder.mkdir()
        shutil.copy(SUITES / "torchrun.py", folder / "test_it.py")
        shutil.copy(SUITES / "support.py", folder)
        (folder / "conftest.py").write_text(RECORD_OUTCOMES)
        command = [sys.executable, *TORCHRUN, port, "--nnodes=2", f"--node-rank={node}"]
        command += ["-m", "pytest", "--memleak-json=out.json", "--junitxml=out.xml"]
        with open(folder / "log", "w") as log:
            env = os.environ | ONLY_OURS | LOOPBACK
            agents.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
    assert [agent.wait(300) for agent in agents] == [1, 1]
    for node in (0, 1):
        log = (tmp_path / f"{node}/log").read_text()
        assert "3 failed, 5 passed, 1 skipped" in log, log
        assert "Raised in step 9 of the memory test on rank 1" in log
    assert (tmp_path / "0/outcomes0").read_text() == (tmp_path / "1/outcomes1").read_text()
    assert [len(list((tmp_path / node).glob("out.*"))) for node in "01"] == [2, 0]
