"""Says whether a search records each allocation, which makes other work of ours far slower."""

import contextlib
from collections.abc import Iterator

_open_blocks: list[None] = []


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Marks a block in which tracemalloc or memray runs for us."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


def are_in_place() -> bool:
    return bool(_open_blocks)
