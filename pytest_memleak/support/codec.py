"""Turns values into plain JSON ones and back, checking every type on the way in."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from .errors import MemleakError

T = TypeVar("T")
# Far from overflowing in any sum or product that a report makes.
Count = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Figure = Annotated[float, msgspec.Meta(gt=-1e100, lt=1e100)]


def encode(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=lambda number: number.item())  # for numpy's


def decode(kind: type[T], value: Any) -> T:
    """Unknown keys are ignored, so a later release may add some."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        missing = r"Object missing required field `(\w+)` - at `\$\.(.*)`"
        raise MemleakError(re.sub(missing, r"\2 has no '\1'", str(error))) from None
