"""Finds the CUDA build of torch that this Python has, without importing it."""

import importlib.util
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ..support.errors import MemleakError

OLDEST_TORCH = (2, 9)  # It has `torch.library.get_kernel`.
_HOW_TO_INSTALL = "install PyPI's build with `pip install --force-reinstall torch`"


@dataclass(frozen=True)
class Toolkit:
    """torch, and the libraries of NVIDIA's that pip has installed for it."""

    torch: Path
    version: str
    runtime: Path  # libcudart.so.N
    headers: Path
    runtime_version: int  # as in 13000
    cudnn_version: int  # as in 92400
    libraries: tuple[Path, ...]


def find() -> Toolkit:
    """Raises MemleakError with one sentence on what to do, if nothing can be simulated here."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise MemleakError(
            "a GPU can be simulated only on Linux for x86-64 or ARM64; use a Linux container or WSL"
        )
    torch = torch_folder()
    facts = (torch / "version.py").read_text()
    version, cuda = (_assigned(name, facts) for name in ("__version__", "cuda"))
    if not cuda:
        raise MemleakError(
            f"a simulated GPU needs a CUDA build of torch, and {version} is not one; "
            f"{_HOW_TO_INSTALL}, which needs no GPU"
        )
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise MemleakError(
            f"a simulated GPU needs torch {'.'.join(map(str, OLDEST_TORCH))} or newer, and this is "
            f"{version}; upgrade it with `pip install --upgrade torch`"
        )
    major = cuda.partition(".")[0]
    roots = dict.fromkeys(Path(folder, "nvidia") for folder in (str(torch.parent), *sys.path))
    libraries = tuple(path for root in roots for path in sorted(root.glob("*/lib/lib*.so.*")))
    runtime = next((path for path in libraries if path.name == f"libcudart.so.{major}"), None)
    cudnn = next((path for root in roots for path in root.glob("*/include/cudnn_version.h")), None)
    if not (runtime and cudnn):
        raise MemleakError(
            "a simulated GPU is built from the headers in NVIDIA's wheels, which this torch came "
            f"without; {_HOW_TO_INSTALL}"
        )
    headers, defined = runtime.parents[1] / "include", cudnn.read_text()
    parts = (_defined(f"CUDNN_{part}", defined) for part in ("MAJOR", "MINOR", "PATCHLEVEL"))
    return Toolkit(
        torch,
        version,
        runtime,
        headers,
        _defined("CUDART_VERSION", (headers / "cuda_runtime_api.h").read_text()),
        sum(part * weight for part, weight in zip(parts, (10_000, 100, 1), strict=True)),
        libraries,
    )


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        raise MemleakError("a simulated GPU needs torch; install it with `pip install torch`")
    return Path(spec.origin).resolve().parent


def _assigned(name: str, source: str) -> str:
    found = re.search(rf"^{name}\b[^=\n]*= *['\"](.*)['\"]", source, re.MULTILINE)
    return found[1] if found else ""


def _defined(name: str, header: str) -> int:
    return int(re.findall(rf"#define\s+{name}\s+(\d+)", header)[0])
