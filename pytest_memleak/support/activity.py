"""Lets one part of the code ask whether another is in the middle of some work."""

import contextlib
from collections.abc import Iterator


class Activity:
    """A kind of work. Its blocks may be nested, and may run on any thread."""

    def __init__(self) -> None:
        self._open_blocks: list[None] = []  # Unlike a counter, a list needs no lock.

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        self._open_blocks.append(None)
        try:
            yield
        finally:
            self._open_blocks.pop()

    def is_under_way(self) -> bool:
        return bool(self._open_blocks)
