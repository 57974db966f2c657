"""Nothing that runs in a forked copy reaches the world outside it."""

import ctypes
import mmap
import os
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest

from pytest_memleak.diagnose import sandbox, seal

pytestmark = pytest.mark.skipif(not seal.can_seal(), reason="needs Linux's seccomp")


@pytest.fixture(autouse=True)
def _beside_the_threads_of_xdist(monkeypatch):
    monkeypatch.setattr(sandbox, "_may_fork", lambda: True)


def in_a_copy(function):
    """Returns True if the copy lived to answer."""

    def work():
        yield from ()
        function()
        return True

    with pytest.raises(StopIteration) as end:
        next(sandbox.in_a_copy(bool, work(), 60))
    return end.value.value


def test_plain_work_and_threads_run():
    def work():
        thread = threading.Thread(target=np.ones, args=[10**7])
        thread.start()
        thread.join()

    assert in_a_copy(work)


@pytest.mark.parametrize(
    "call", ["unlink", "rename", "truncate", "creat", "chmod", "symlink", "mkdir", "system"]
)
def test_compiled_code_changes_no_file(tmp_path, call):
    (old := tmp_path / "old").write_text("kept")
    old, new, before = bytes(old), bytes(tmp_path / "new"), old.stat()
    arguments = {
        **dict.fromkeys(("rename", "symlink"), (old, new)),
        "mkdir": (new, 0o700),
        "system": (b"rm " + old,),
    }
    in_a_copy(lambda: getattr(ctypes.CDLL(None), call)(*arguments.get(call, (old, 0))))
    assert (os.listdir(tmp_path), os.stat(old)) == (["old"], before)


def test_open_files_and_sockets_lead_nowhere(tmp_path):
    near, far = socket.socketpair()
    with open(tmp_path / "log", "w+b", buffering=0) as file, near, far:
        assert in_a_copy(lambda: (file.write(b"copy"), os.write(near.fileno(), b"copy")))
        near.send(b"job")
        assert (file.tell(), (tmp_path / "log").read_bytes(), far.recv(100)) == (0, b"", b"job")


@pytest.mark.parametrize(("size", "answers"), [(4096, True), (200_000_000, None)])
def test_shared_memory_is_not_written(size, answers):
    with mmap.mmap(-1, size) as shared:
        assert in_a_copy(lambda: shared.write(b"copy")) is answers
        assert shared[:4] == bytes(4)


def test_no_other_process_is_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert in_a_copy(lambda: other.send_signal(signal.SIGKILL) or os.kill(other.pid, 9)) is None
    assert other.returncode == 0
