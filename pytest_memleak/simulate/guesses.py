"""Stands in for the results of operators whose inputs were not computed.

Each guess lets a healthy job go on, and needs as much memory as the real result could.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# Takes an operator's arguments by name and an output of whole numbers, and returns its values.
Guess = Callable[[Mapping[str, Any], Tensor], Tensor | None]

# The tokens that end a text lie at either end of a vocabulary, so a made-up choice lies in between.
_CHOICE_SHARE = 0.618


def _choices(arguments: Mapping[str, Any], output: Tensor) -> Tensor:
    """Returns valid indices. They differ within a row, and from one row to the next."""
    scores, dim = arguments["self"], arguments.get("dim", -1)
    count = scores.numel() if dim is None or not scores.dim() else scores.shape[dim]
    chosen = torch.arange(output.numel(), device="cpu").add_(int(_CHOICE_SHARE * count))
    chosen %= max(count, 1)
    if dim is None or output.dim() != scores.dim() or not output.dim():
        return chosen.view(output.shape)
    return chosen.view(output.movedim(dim, -1).shape).movedim(-1, dim)


def _constant(value: bool) -> Guess:
    return lambda arguments, output: torch.tensor(value, device="cpu")


def _all_are_set(arguments: Mapping[str, Any], output: Tensor) -> Tensor | None:
    """Counts a mask as `nonzero` does."""
    mask = arguments["self"]
    return torch.tensor(mask.numel() // max(output.numel(), 1), device="cpu")


# For a blank input. So `isfinite(x).all()` is true, and `isnan(x).any()` is false.
FOR_BLANK: dict[str, Guess] = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "median", "mode", "kthvalue"), _choices),
    **dict.fromkeys(("topk", "sort", "multinomial"), _choices),
    "all": _constant(True),
    "any": _constant(False),
}
# For a mask that is blank or guessed.
FOR_A_MASK: dict[str, Guess] = dict.fromkeys(("sum", "count_nonzero"), _all_are_set)

_UNIQUE = ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
# A kernel of these reads the size of its output back from the device.
SIZED_BY_VALUES = ("nonzero", *_UNIQUE)


def largest_shapes(name: str, arguments: Mapping[str, Any]) -> list[tuple[int, ...] | None]:
    """Returns a shape for each output of `SIZED_BY_VALUES`, or None where it does not vary."""
    source, dim = arguments["self"], arguments.get("dim")
    if name == "nonzero":
        return [(source.numel(), source.dim())]
    count = source.numel() if dim is None else source.shape[dim]
    values = (count,) if dim is None else tuple(source.shape)
    return [values, None, (count,) if arguments.get("return_counts") else None]
