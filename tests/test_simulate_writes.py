"""What a simulated command writes is thrown away, with privileges and without."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_memleak.simulate import writes

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or subprocess.run(["sh", "-c", "unshare -Urm true"]).returncode,
    reason="needs user namespaces",
)
NOBODY = 65534
SCRIPT = """
set -e
echo made up > weights; echo made up > new; echo made up > ../beside/weights; rm -r old
echo made up > "$HOME/in home"; ln -s "$PWD/../beside" link; echo made up > link/more
echo downloaded > "$HOME/.cache/huggingface/hub/model"; echo ours > ../ours/journal
cat weights ../beside/more; id -u
"""


@pytest.fixture
def folder():
    """Unlike `tmp_path`, another user can reach it."""
    with tempfile.TemporaryDirectory(suffix=" a,b:c") as name:
        for part in ("job/old", "beside", "home/.cache/huggingface/hub", "ours", "scratch"):
            Path(name, part).mkdir(parents=True)
        for file in ("job/weights", "job/old/weights", "beside/weights"):
            Path(name, file).write_text("real")
        yield Path(name)


def files_in(folder):
    found = (path for path in folder.rglob("*") if "scratch" not in path.parts and path.is_file())
    return {str(path.relative_to(folder)): path.read_text().strip() for path in found}


@pytest.mark.parametrize("user", sorted({os.geteuid(), os.geteuid() or NOBODY}))
def test_only_downloads_and_our_own_files_stay(folder, user):
    before, env = files_in(folder), {"HOME": str(folder / "home"), "PATH": os.defpath}
    throwaway = writes.ThrowawayWrites(
        folder / "scratch", [folder / "ours"], writes.download_caches(env)
    )
    for path in (folder, *folder.rglob("*")):
        shutil.chown(path, user, user if user == NOBODY else os.getegid())

    def enter():
        if user != os.geteuid():
            os.setgid(user), os.setuid(user)
            writes._libc.prctl(4, 1)  # A process that has changed its user is not dumpable.
        throwaway.enter()

    said = subprocess.check_output(
        ["sh", "-c", SCRIPT], cwd=folder / "job", env=env, preexec_fn=enter
    )
    assert said.decode().splitlines() == ["made up", "made up", str(user)]
    stay = {"home/.cache/huggingface/hub/model": "downloaded", "ours/journal": "ours"}
    assert files_in(folder) == before | stay


def test_a_kernel_that_forbids_it_is_a_refusal(folder, monkeypatch):
    monkeypatch.setattr(writes._libc, "unshare", lambda flags: -1)
    throwaway = writes.ThrowawayWrites(folder / "scratch", [], [])
    with pytest.raises(subprocess.SubprocessError):
        subprocess.run(["touch", "ran"], cwd=folder, preexec_fn=throwaway.enter)
    assert "(unshare: " in str(throwaway.refusal()) and "--keep-writes" in str(throwaway.refusal())
    assert not (folder / "ran").exists()


def test_a_folder_with_a_mount_below_it(folder):
    """The mount is made in a namespace of the test's own."""
    throwaway, before = writes.ThrowawayWrites(folder / "scratch", [], []), files_in(folder)

    def enter():
        writes._leave_the_namespace()
        writes._mount("none", Path("/"), flags=writes._RECURSIVE | writes._PRIVATE)
        writes._mount(folder / "beside", folder / "job/old", flags=writes._BIND)
        throwaway.enter()

    script = "cat weights old/weights; for file in weights new old/weights; do echo x > $file; done"
    said = subprocess.check_output(["sh", "-ec", script], cwd=folder / "job", preexec_fn=enter)
    assert (said, files_in(folder)) == (b"realreal", before)
