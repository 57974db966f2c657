"""Systems and libraries that behave unlike this one, each met or imitated at its boundary."""

import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pytest_memleak
from pytest_memleak import measure
from pytest_memleak.compat import torch_private
from pytest_memleak.probes import heap, limits, process
from pytest_memleak.probes.collector import objects_but_tuples

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and glibc")


def test_the_counters_of_an_old_glibc_are_followed_past_4_gib():
    read = heap._unwrapped(heap._glibc(ctypes.PyDLL(None).mallinfo, ctypes.c_uint))
    before, kept = read().used, []
    for count in range(1, 6):
        kept.append(torch.empty(2**30, dtype=torch.uint8))
        assert read().used - before == pytest.approx(count * 2**30, rel=0.01)


READS_OBJECTS = """
import json, sys, types
# This Python may have no numpy, which these two import and the reader does not need.
for name in ("pytest_memleak.signals", "pytest_memleak.probes.probe"):
    sys.modules[name] = types.SimpleNamespace(Sample=dict, Probe=object)
from pytest_memleak.probes.objects import python_objects
before = python_objects().read().used
kept = [bytes(20_000) for _ in range(1000)]
print(json.dumps([python_objects().mimalloc, python_objects().read().used - before]))
"""


def test_large_objects_are_seen_in_mimalloc():
    python = sys.executable if sys.version_info >= (3, 13) else shutil.which("python3.13")
    env = os.environ | {"PYTHONMALLOC": "mimalloc", "PYENV_VERSION": "3.13"}
    if not python or subprocess.run([python, "-c", ""], env=env).returncode:
        pytest.skip("needs Python 3.13")
    env["PYTHONPATH"] = str(Path(pytest_memleak.__file__).parents[1])
    output = subprocess.check_output([python, "-BPc", READS_OBJECTS], env=env)
    assert json.loads(output) == [True, pytest.approx(20e6, rel=0.05)]


def test_a_zombie_under_gvisor_is_gone(monkeypatch):
    status = b"State:\tZ\nVmSize:\t0 kB\nVmRSS:\t0 kB\nVmData:\t0 kB\nThreads:\t1\n"
    monkeypatch.setattr(process, "read_bytes", lambda path: status)
    with pytest.raises(ProcessLookupError):
        process.Process(1).status()


def test_what_gvisor_cannot_tell_is_said(monkeypatch):
    monkeypatch.setattr(process, "TELLS_ANONYMOUS", False)
    monkeypatch.setattr(process, "TELLS_PRIVATE", False)
    said = " ".join(measure(int, steps=8).ranks[0].notes)
    assert "includes mapped files" in said
    assert "Copy-on-write is not measured" in said


def test_kills_for_memory_are_counted_in_the_nearest_cgroup(tmp_path):
    group = tmp_path / "sys/fs/cgroup/job"
    for folder in (group, tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    assert limits.kills(limits.kills_file(root=tmp_path)) is None
    (tmp_path / "proc/vmstat").write_text("nr_free_pages 1\noom_kill 9\n")
    assert limits.kills(limits.kills_file(root=tmp_path)) == 9
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    (group / "memory.events").write_text("oom 5\noom_kill 2\noom_group_kill 0\n")
    assert limits.kills(limits.kills_file(root=tmp_path)) == 2


def test_the_flight_recorder_of_torchcomms_is_not_taken_for_torchs(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "FlightRecorderHook", object, raising=False)
    assert torch_private.records_unregistered_groups()


def test_a_list_of_all_objects_keeps_none_once_it_is_dropped():
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        found = objects_but_tuples()
        assert any(each is tensor for each in found)
        assert tuple not in map(type, found)
        del found, tensor
        assert alive() is None
    finally:
        gc.enable()
