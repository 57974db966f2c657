"""Reads the shared memory of a rank and its children, whether it is mapped or lies in a file."""

from collections.abc import Iterator

from .. import signals as s
from ..support import text
from .children import ChildrenProbe
from .probe import Probe
from .process import PROC, ProcessProbe
from .ram_files import FOLDER, RamFiles

# Files of other processes are worth a note once they have gained this much.
_NOTED_UNCLAIMED_BYTES = 1_000_000


class SharedMemoryProbe(Probe):
    """Reads `shared` and `ram_files`. A segment counts once, however many processes have it.

    It is read after the two probes that it is given, whose readings it uses.
    """

    def __init__(self, own: ProcessProbe, children: ChildrenProbe) -> None:
        self._own, self._children = own, children
        self._files = RamFiles(children.family) if PROC else None

    def add_to_sample(self, step: int, sample: s.Sample) -> None:
        if self._files:
            segments = self._children.segments | self._own.shared_segments()
            mapped_inodes = {int(inode) for inode, _ in segments}
            sample[s.SHARED] = sum(segments.values())
            sample[s.RAM_FILES] = self._files.read(self._own.descriptors, mapped_inodes)

    def notes(self) -> Iterator[str]:
        if not self._files:
            yield "Shared memory is not measured on this system."
        elif (unclaimed := self._files.unclaimed()) > _NOTED_UNCLAIMED_BYTES:
            yield (
                f"{FOLDER} gained {text.size(unclaimed)} in files that were not shown to be this "
                "test's, so they are not counted."
            )

    def close(self) -> None:
        if self._files:
            self._files.close()
