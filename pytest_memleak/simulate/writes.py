"""Throws away what a command writes, since a simulated job saves made-up weights.

The command gets a mount namespace with a root of its own. There each folder is an overlay, which
reads the real files and writes to a scratch folder. The kernel cannot overlay a folder that has
mounts below it, so such a folder is rebuilt from its entries.
"""

import ctypes
import itertools
import os
import re
import shutil
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..support.debug import suppressed
from ..support.errors import MemleakError

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # flags of unshare
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18  # flags of mount
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # A remount must repeat these.
_OF_THE_KERNEL = ("/dev", "/proc", "/sys")
_MOST_COPIED_BYTES = 10_000_000  # A larger file in a rebuilt folder is read-only.
_libc = ctypes.CDLL(None, use_errno=True)


def download_caches(environment: Mapping[str, str]) -> list[Path]:
    """Returns where Hugging Face and torch keep what they download. A job computes none of it."""

    def folder(variable: str, usual: Path) -> Path:
        return Path(environment.get(variable) or usual).expanduser().absolute()

    cache = folder("XDG_CACHE_HOME", folder("HOME", Path("~")) / ".cache")
    hugging_face = folder("HF_HOME", cache / "huggingface")
    return [
        folder("HF_HUB_CACHE", folder("HUGGINGFACE_HUB_CACHE", hugging_face / "hub")),
        folder("HF_XET_CACHE", hugging_face / "xet"),
        folder("HF_DATASETS_CACHE", hugging_face / "datasets") / "downloads",
        folder("TORCH_HOME", cache / "torch") / "hub",
    ]


class ThrowawayWrites:
    """Call `enter` in a child between its fork and its exec. If that raises, call `refusal`."""

    def __init__(self, scratch: Path, kept: Sequence[Path], caches: Sequence[Path]) -> None:
        """Writes to the `kept` paths and to the `caches` are real."""
        self._scratch, self._root = scratch.resolve(), scratch.resolve() / "root"
        self._root.mkdir(parents=True)
        self._numbers = itertools.count()
        self._mounts: list[str] = []
        self._kept, self._caches = [path.resolve() for path in kept], list[Path]()
        for cache in caches:
            with suppressed(OSError):
                cache.mkdir(parents=True, exist_ok=True)
                self._caches.append(cache.resolve())

    def enter(self) -> None:
        reason = os.open(self._scratch / "reason", os.O_WRONLY | os.O_CREAT)
        try:
            self._enter()
        except OSError as error:
            os.write(reason, os.fsencode(f"{error.filename}: {error.strerror}"))
            raise

    def refusal(self) -> MemleakError:
        reason = (self._scratch / "reason").read_text(errors="replace")
        return MemleakError(
            "what this run saves must not replace your files, and this system does not let us "
            f"throw its writes away ({reason}); if it overwrites nothing that you need, add "
            "--keep-writes"
        )

    def _enter(self) -> None:
        folder = Path.cwd()
        _leave_the_namespace()
        _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)  # No mount below reaches others.
        table = Path("/proc/self/mountinfo").read_bytes().splitlines()
        self._mounts = [_unescaped(row.split()[4]) for row in table]
        self._choose_the_layers()
        self._rebuild(Path("/"))
        # An overlay cannot write below a folder of another user's, unless it begins there.
        for own in dict.fromkeys((Path.home().resolve(), folder)):
            if own.is_dir() and not self._has_mounts_below(own) and not _is_ours_all_the_way(own):
                self._overlay(own)
        # A cache that holds the working folder, as with HF_HUB_CACHE=., would hold checkpoints too.
        caches = (cache for cache in self._caches if not folder.is_relative_to(cache))
        for path in (*caches, *self._kept):
            _mount(path, self._inside(path), flags=_BIND | _RECURSIVE * (path in self._caches))
        os.chroot(self._root)
        os.chdir(folder)

    def _choose_the_layers(self) -> None:
        """They lie in memory if the scratch folder cannot hold them, as in a Docker container."""
        self._layers = self._scratch / "layers"
        (trial := self._scratch / "trial").mkdir()
        self._layers.mkdir()
        with suppressed(OSError):
            return self._overlay(trial, trial)
        _mount("tmpfs", self._layers, "tmpfs", options="size=25%")
        return self._overlay(trial, trial)

    def _rebuild(self, folder: Path) -> None:
        for entry in _entries(folder):
            inside = self._inside(entry)
            with suppressed(OSError):  # It is missing then, and so cannot be written to.
                info = entry.lstat()
                if stat.S_ISLNK(info.st_mode):
                    inside.symlink_to(entry.readlink())
                elif stat.S_ISDIR(info.st_mode):
                    self._add_folder(entry, stat.S_IMODE(info.st_mode))
                elif stat.S_ISREG(info.st_mode) and info.st_size <= _MOST_COPIED_BYTES:
                    shutil.copy2(entry, inside)
                else:
                    inside.touch()
                    _bind_read_only(entry, inside)

    def _add_folder(self, folder: Path, mode: int) -> None:
        (inside := self._inside(folder)).mkdir(mode | stat.S_IRWXU)
        if str(folder) in _OF_THE_KERNEL:
            _mount(folder, inside, flags=_BIND | _RECURSIVE)
        elif self._has_mounts_below(folder):
            self._rebuild(folder)
        else:
            try:
                self._overlay(folder)
            except OSError:  # Some file systems cannot lie under an overlay.
                _bind_read_only(folder, inside)

    def _overlay(self, folder: Path, at: Path | None = None) -> None:
        (layer := self._layers / str(next(self._numbers))).mkdir()
        (layer / "upper").mkdir()
        (layer / "upper").chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
        (layer / "work").mkdir()
        parts = {"lower": folder, "upper": layer / "upper", "work": layer / "work"}
        escaped = {name: re.sub(r"[,:\\]", r"\\\g<0>", str(path)) for name, path in parts.items()}
        options = ",".join(f"{name}dir={path}" for name, path in escaped.items())
        # Without privileges, only this option lets a job remove a folder that has real files.
        with suppressed(OSError):
            return _mount(
                "overlay", at or self._inside(folder), "overlay", options=f"{options},userxattr"
            )
        return _mount("overlay", at or self._inside(folder), "overlay", options=options)

    def _has_mounts_below(self, folder: Path) -> bool:
        return any(mount.startswith(os.path.join(folder, "")) for mount in self._mounts)

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")


def _leave_the_namespace() -> None:
    """Without privileges it takes a user namespace too, in which the job keeps its own ids."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS):
        _check(_libc.unshare(_NEW_USERS | _NEW_MOUNTS), "unshare")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _is_ours_all_the_way(folder: Path) -> bool:
    """Whether we own a folder and those above it, as far as the one that has an overlay."""
    below_the_top = (folder, *folder.parents)[:-2]
    return all(one.stat().st_uid == os.geteuid() for one in below_the_top)


def _entries(folder: Path) -> list[Path]:
    with suppressed(OSError):
        return list(folder.iterdir())
    return []


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field))


def _bind_read_only(source: Path, target: Path) -> None:
    _mount(source, target, flags=_BIND)
    try:
        _mount(
            "none",
            target,
            flags=_BIND | _REMOUNT | _READ_ONLY | os.statvfs(target).f_flag & _KEPT_FLAGS,
        )
    except OSError:
        if _libc.umount(os.fsencode(target)):
            raise SystemError(f"{source} would stay writable") from None
        raise


def _mount(
    source: Path | str, target: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(
        _libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)), f"mount {kind or source}"
    )


def _check(status: int, call: str) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), call)
