"""Sets up simulated GPUs for the processes that are started with their environment."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from ..result import Result
from ..settings import Settings
from ..support.errors import MemleakError
from ..support.gpu_models import MARGIN_MIB, MOST_GPUS, GpuChoice
from ..support.keywords import SIMULATION_VARIABLE
from ..support.unpatched import os
from . import build, events, toolkit
from .ledger import Ledger
from .review import review

_MIB = 2**20
# Made-up losses must not reach the records of real experiments.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
}
# These speak of real GPUs.
_DROPPED = ("CUDA_VISIBLE_DEVICES", "TRITON_CACHE_MANAGER", "TRITON_REMOTE_CACHE_BACKEND")


class Simulation:
    """One machine's simulated GPUs.

    The job's processes share them, and post events, through a folder. Its maker removes that.
    """

    def __init__(self, folder: Path, choice: str, ranks: int | None = None) -> None:
        """Builds the library if need be. It raises MemleakError if nothing can be simulated."""
        model, gpus = GpuChoice.parse(choice)
        if (gpus := gpus or ranks or 1) > MOST_GPUS:
            raise MemleakError(
                f"at most {MOST_GPUS} GPUs can be simulated, not one for {ranks} ranks"
            )
        found = toolkit.find()
        self._library = build.library(found)
        self.folder = folder
        self.ledger = Ledger(folder / "ledger", gpus, model.capacity_mib * _MIB)
        folder.mkdir()
        sizes = (mib * _MIB for mib in (model.capacity_mib, model.context_mib, MARGIN_MIB))
        numbers = (gpus, model.major, model.minor, model.multiprocessors, *sizes)
        # native/session.c reads this.
        (self.folder / "model").write_text(
            f"{' '.join(map(str, numbers))} {model.name} (simulated)"
        )
        (self.folder / "torch").symlink_to(found.torch)
        # LD_PRELOAD cannot hold a space, which the path of a home folder may have.
        (self.folder / "lib").symlink_to(self._library.parent)
        self.start_over()

    @property
    def cache(self) -> Path:
        """Where the library and the compilers' caches are kept."""
        return self._library.parent

    def start_over(self) -> None:
        """Forgets the events and the messages of an earlier job."""
        (self.folder / "events").write_text("")
        shutil.rmtree(self.folder / "messages", ignore_errors=True)
        (self.folder / "messages").mkdir()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        library = self.folder / "lib" / self._library.name
        ours = {
            SIMULATION_VARIABLE: str(self.folder),
            "LD_PRELOAD": _prepended(
                library.name if " " in str(library) else library, base, "LD_PRELOAD"
            ),
            "LD_LIBRARY_PATH": _prepended(library.parent, base, "LD_LIBRARY_PATH"),
            # Kernels that were tuned on made-up timings must not reach the caches of real jobs.
            "TORCHINDUCTOR_CACHE_DIR": str(self.cache / "torchinductor_simulated"),
            "TORCHINDUCTOR_FORCE_DISABLE_REMOTE_CACHES": "1",
            "TRITON_CACHE_DIR": str(self.cache / "triton"),
            "TRITON_LIBCUDA_PATH": str(self.cache),
            # torch would compile some plain operators with Triton. Their memory is the same.
            "TORCH_DISABLE_NATIVE_JIT": "1",
            # On an H100 it may prefer cuDNN's attention, whose workspace only cuDNN knows.
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
            "MLFLOW_TRACKING_URI": f"sqlite:///{self.folder}/mlflow.db",
        }
        kept = {name: value for name, value in base.items() if name not in _DROPPED}
        return kept | TRACKERS_OFF | ours

    def review(self, result: Result, settings: Settings, root: Path) -> Result:
        return review(result, events.read(str(self.folder)), settings, root)


def _prepended(entry: object, environment: Mapping[str, str], name: str) -> str:
    return os.pathsep.join(filter(None, (str(entry), environment.get(name))))
