"""Hooks torch in a process that has the simulated GPU. pytest_memleak.pth calls `activate`."""

import functools
from typing import Any, NoReturn

from ..compat.import_hook import after_import
from ..support.keywords import SIMULATION_VARIABLE
from ..support.unpatched import os

_UPLOADS = ("create_commit", "preupload_lfs_files", "upload_large_folder")  # All others call these.


@functools.cache  # A .pth file can be read twice.
def activate() -> None:
    if folder := os.environ.get(SIMULATION_VARIABLE):
        after_import("torch", functools.partial(_hook_torch, folder))
        after_import("huggingface_hub.hf_api", _refuse_uploads)


def _hook_torch(folder: str, torch: Any) -> None:
    from . import events

    built_for, own = os.path.realpath(f"{folder}/torch"), os.path.realpath(torch.__path__[0])
    if own == built_for:
        from ..probes import block_stacks
        from . import operators

        operators.install(folder)
        block_stacks.start_with_cuda()
    else:
        message = (
            f"The job imports the torch in {own}, but the simulated GPU was built for the one in "
            f"{built_for}. Start pytest-memleak from the job's own environment."
        )
        events.post(folder, events.Failure(message))


def _refuse_uploads(module: Any) -> None:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise PermissionError(
            "pytest-memleak keeps a job on a simulated GPU from uploading to the Hugging Face Hub, "
            "since its weights are made up. Turn the upload off for this run."
        )

    for name in _UPLOADS:
        setattr(module.HfApi, name, refuse)
        setattr(module, name, refuse)
