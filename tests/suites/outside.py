import ctypes
import itertools
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import uuid
from multiprocessing import shared_memory

import pytest
import torch
from support import libc, net
from torch.utils.data import DataLoader, Dataset

from pytest_memleak.probes import writers

pytestmark = pytest.mark.memleak(max_steps=300, diagnose_seconds=0, device="cpu")
diagnosed = pytest.mark.memleak(diagnose_seconds=60)


@pytest.fixture(params=["kernel", "container"])
def witness(request, monkeypatch):
    if request.param == "container":  # whose seccomp profile refuses fanotify
        monkeypatch.setattr(writers, "libc", object)
        return
    try:
        writers.Fanotify().close()
    except OSError:
        pytest.skip("this system refuses fanotify")


@pytest.fixture
def folder():
    path = tempfile.mkdtemp(dir="/dev/shm")
    yield path
    shutil.rmtree(path)


@diagnosed
def test_segments(memleak, witness):
    prefix, count = uuid.uuid4().hex, itertools.count()

    def step():
        name = f"{prefix}{next(count)}"
        segment = shared_memory.SharedMemory(name, create=True, size=16384)  # culprit: segments
        segment.close()

    try:
        memleak(step)
    finally:
        for number in range(next(count)):
            shared_memory.SharedMemory(f"{prefix}{number}").unlink()


def test_appended(memleak, witness, folder):
    open(f"{folder}/log", "w").close()
    neighbours = pathlib.Path(folder, "more is freed than the test writes")
    neighbours.write_bytes(bytes(20_000_000))

    def step():
        neighbours.unlink(missing_ok=True)
        with open(f"{folder}/log", "ab") as file:
            file.write(bytes(16384))

    memleak(step)


@pytest.mark.parametrize("witness", ["kernel"], indirect=True)
def test_compiled_code(memleak, witness, folder):
    libc.fopen.restype = ctypes.c_void_p
    for index in memleak.steps():
        os.mkdir(f"{folder}/{index}")
        file = ctypes.c_void_p(libc.fopen(f"{folder}/{index}/data".encode(), b"w"))
        libc.fwrite(bytes(16384), 1, 16384, file)
        libc.fclose(file)


def test_memfd(memleak):
    descriptor = ctypes.CDLL(None).memfd_create(b"log", 0)  # not every Python has it in `os`
    memleak(lambda: os.write(descriptor, bytes(16384)))


def test_system_v(memleak):
    made = []
    try:
        memleak(lambda: made.append(libc.shmget(0, 16384, 0o1600)))
    finally:
        for segment in made:
            libc.shmctl(segment, 0, None)


def test_mapped_counts_once(memleak, folder):
    kept = []
    for index in memleak.steps():
        kept.append(torch.from_file(f"{folder}/{index}", True, 16384, dtype=torch.uint8))


NEIGHBOUR = """
import os, sys, time
if os.fork():
    sys.exit()
os.setsid()
print(flush=True)
for number in range(10**5):  # until its folder is moved away
    for name in (number, "log"):
        with open(f"{sys.argv[1]}/{name}", "ab") as file:
            file.write(bytes(20_000))
    time.sleep(0.002)
"""


def test_neighbour(memleak, witness, folder):
    os.mkdir(busy := f"{folder}/busy")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, busy], **pipes) as neighbour:
        neighbour.stdout.readline()
    try:
        for index in memleak.steps():
            while not os.path.exists(f"{busy}/{index}"):
                pass
            with open(f"{busy}/{index}", "r+b") as file, open(f"{busy}/mine", "wb") as mine:
                mine.write(file.read())
    finally:
        os.rename(busy, f"{folder}/over")


@diagnosed
def test_zombies(memleak):
    def step():
        if not os.fork():  # culprit: zombies
            os._exit(0)

    memleak(step)


def test_children_that_are_waited_for(memleak):
    memleak(lambda: subprocess.run(["true"]))


def test_daemons(memleak):
    memleak(lambda: os.system("sleep 60 &"))  # the launcher ends the rank's whole group


class Images(Dataset):
    def __init__(self, length, size):
        self.length, self.size, self.seen = length, size, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.seen += [torch.ones(self.size)] * bool(self.size)  # culprit: workers
        return torch.ones(16)


@diagnosed
@pytest.mark.memleak(max_steps=2000)
@pytest.mark.parametrize(("batches", "size"), [(20, 50_000), (40, 50_000), (300, 50_000), (40, 0)])
def test_workers(memleak, batches, size):
    memleak.forward(net(), data=DataLoader(Images(batches, size), num_workers=2))


@diagnosed
@pytest.mark.memleak(max_steps=2000)
def test_sawtooth(memleak):
    scores = []
    for index in memleak.steps():
        scores.append(torch.ones(10_000))  # culprit: sawtooth
        if index % 100 == 99:
            scores.clear()


@pytest.mark.memleak(max_steps=2000, look_ahead=False)
def test_slower_after_a_warm_up(memleak):
    kept = []
    for index in memleak.steps():
        kept.append(bytes(35_000 if index < 170 else 3000))
