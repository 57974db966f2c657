"""Says which lines and modules hold a GPU's memory, from the stacks that torch has recorded."""

import ast
import collections
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..compat import torch_private
from ..result import PeakPart
from ..settings import MB
from ..tracing import ownership, source

_MAX_PARTS = 32


def by_origin(device: int, root: Path) -> tuple[PeakPart, ...]:
    """Returns nothing unless stacks are being recorded. What no `forward` made has no module."""
    if not torch_private.cuda_history_is_on():
        return ()
    class_at, sizes = functools.cache(_class_at), collections.Counter[tuple[str, int, str]]()
    for segment in torch_private.cuda_snapshot()["segments"]:
        for block in segment["blocks"] if segment["device"] == device else ():
            frames = block.get("frames", ())
            own = next((f for f in frames if ownership.is_user_file(f["filename"])), None)
            if own and block["state"] == "active_allocated":
                sizes[own["filename"], own["line"], _module(frames, class_at)] += block["size"]
    return tuple(
        PeakPart(round(size / MB, 2), *source.shown_line((file, line), root), module)
        for (file, line, module), size in sizes.most_common(_MAX_PARTS)
    )


def _module(frames: Sequence[Any], class_at: Callable[[str, int], str]) -> str:
    """Returns the class of the innermost `forward`. One of torch's own comes last."""
    forwards = [frame for frame in frames if frame["name"] == "forward"]
    forwards.sort(
        key=lambda f: (ownership.installed_package(f["filename"]) or ())[1:] == ("torch",)
    )
    return class_at(forwards[0]["filename"], forwards[0]["line"]) if forwards else ""


def _class_at(file: str, line: int) -> str:
    classes = (node for node in source.nodes(file) if isinstance(node, ast.ClassDef))
    around = [node.name for node in classes if node.lineno <= line <= (node.end_lineno or 0)]
    return around[-1] if around else "forward"
