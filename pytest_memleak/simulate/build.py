"""Compiles the library in `native/` for the installed torch, once, and keeps it in a cache."""

import hashlib
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from ..support.errors import MemleakError
from ..support.unpatched import os, subprocess
from .toolkit import Toolkit

_SOURCES = Path(__file__).parent / "native"
# A job loads the driver and NVML by these names.
_OTHER_NAMES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1")
# A real one of these would be given handles that it did not make.
_REPLACED = re.compile(r"lib(cudart|cublas|cublasLt|cufft|cusolver|cusparse|cusparseLt|nccl)\.so")
_CALL = re.compile(r"_*cuda[A-Z]\w+|(cublas|cudnn|cufft|cusolver|cusparse|nccl)[A-Z]\w+")
# These answer without a GPU, so the real ones are left in place.
_NEEDS_NO_GPU = re.compile(
    r"(?!cuda).*Get(Version|Property|CudartVersion|(Error|Status)(Name|String))"
)
_VARIANT = re.compile(r"(_v\d)?(_pt[sd][sz])?$")  # Its leading arguments are those of the call.
# The runtime's wheel has all the headers that we need but this one.
_HOST_DEFINES = """\
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""
_BLOCK_NOTICE = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"  # See native/memory.c.
_SHOWN_CHARACTERS = 2000


def cache_folder() -> Path:
    return Path(platformdirs.user_cache_dir("pytest-memleak"))


def library(toolkit: Toolkit) -> Path:
    """Returns the built library. Processes that build it at the same time each get a whole one."""
    digest = hashlib.sha256(repr(toolkit).encode())
    for source in (Path(__file__), *sorted(_SOURCES.iterdir())):
        digest.update(source.read_bytes())
    folder = cache_folder() / f"gpu-{digest.hexdigest()[:16]}"
    path = folder / toolkit.runtime.name
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            _compile(toolkit, Path(name))
            for link in _OTHER_NAMES:
                Path(name, link).symlink_to(path.name)
            for built in (*_OTHER_NAMES, path.name):  # The last one says that all are there.
                os.replace(Path(name, built), folder / built)
    except OSError as error:
        raise MemleakError(
            f"the simulated GPU cannot be built in {folder} ({error.strerror}); set XDG_CACHE_HOME "
            "to a folder that you can write to"
        ) from None
    return path


def _compile(toolkit: Toolkit, folder: Path) -> None:
    name, compiler = toolkit.runtime.name, _compiler()
    allocator = toolkit.torch / "lib/libc10_cuda.so"
    if _BLOCK_NOTICE not in _symbols(folder, "--dynamic", "--undefined-only", allocator):
        raise MemleakError(
            f"the simulated GPU cannot follow the allocator of torch {toolkit.version}; upgrade "
            "pytest-memleak, or install an older torch"
        )
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(_HOST_DEFINES)
    _run(
        folder,
        *(*compiler, "-O3", "-fPIC", "-r", "-nostdlib", "-o", "provided.o"),
        *("-I.", "-isystem", toolkit.headers, f'-DLIBRARY_NAME="{name}"'),
        f'-DBLOCK_NOTICE="{_BLOCK_NOTICE}"',
        f"-DRUNTIME_VERSION={toolkit.runtime_version}",
        f"-DCUDNN_VERSION_NUMBER={toolkit.cudnn_version}",
        *sorted(_SOURCES.glob("*.c")),
    )
    provided = set(_symbols(folder, "--defined-only", "provided.o"))
    others = sorted(set(_calls(toolkit, folder)) - provided)
    variants = {call: base for call in others if (base := _VARIANT.sub("", call)) in provided}
    stubs = (_stub(call) for call in others if call not in variants)
    (folder / "stubs.c").write_text("int missing(const char *);\n" + "".join(stubs))
    (folder / "variants.ld").write_text("".join(f"{a} = {b};\n" for a, b in variants.items()))
    # torch asks for the runtime's calls by version.
    (folder / "versions").write_text(f"{name} {{ global: cuda*; __cuda*; }};\n")
    _run(
        folder,
        *(*compiler, "-fPIC", "-shared", "-o", name, "provided.o", "stubs.c", "variants.ld"),
        *("-ldl", "-lpthread", f"-Wl,-soname,{name},--version-script=versions,-Bsymbolic"),
    )


def _compiler() -> list[str]:
    usual = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    compiler = shlex.split(os.environ.get("CC", "")) or [usual]
    for tool in (compiler[0], "nm"):
        if not shutil.which(tool):
            raise MemleakError(
                f"a simulated GPU is built on first use with a C compiler, and `{tool}` was not "
                "found; install gcc, as with `apt-get install gcc`"
            )
    return compiler


def _calls(toolkit: Toolkit, folder: Path) -> Iterator[str]:
    """Yields each call that must not reach a real library."""
    replaced = [path for path in toolkit.libraries if _REPLACED.match(path.name)]
    exported = _symbols(folder, "--dynamic", "--defined-only", *replaced)
    used = _symbols(folder, "--dynamic", "--undefined-only", toolkit.torch / "lib/libtorch_cuda.so")
    calls = filter(_CALL.fullmatch, [*exported, *used])
    yield from (call for call in calls if not _NEEDS_NO_GPU.fullmatch(call))
    header = (toolkit.headers / "cuda.h").read_text(errors="replace")
    yield from re.findall(r"\bcu[A-Z]\w+", header)


def _stub(call: str) -> str:
    # cuBLAS works only in memory that it is given.
    result = "0" if call.startswith("cublas") else f'missing("{call}")'
    return f"int {call}(void) {{ return {result}; }}\n"


def _symbols(folder: Path, *arguments: object) -> list[str]:
    listed = _run(folder, "nm", "--portability", *arguments)
    return re.findall(r"^\w+(?=[ @])", listed, re.MULTILINE)


def _run(folder: Path, *command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise MemleakError(
            f"the simulated GPU could not be built, as `{words[0]}` failed; check that it can "
            f"compile C, or set CC to another compiler\n{done.stderr[-_SHOWN_CHARACTERS:]}"
        )
    return str(done.stdout)
