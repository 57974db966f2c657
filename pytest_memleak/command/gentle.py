"""Probes for a job that must not be disturbed."""

from .. import signals as s
from ..probes.rank import Probes
from ..unpatched import os
from .journal import Journal


class GentleProbes(Probes):
    """They collect no garbage, and write each sample to the journal."""

    def __init__(self, folder: str, journal: Journal, sharers: int) -> None:
        super().__init__(fresh=True, sharers=sharers, exact_peak=False)
        self.host.children.is_rank = lambda pid: os.path.exists(f"{folder}/rank-{pid}")
        self.peak_at_last_sample = 0
        self._journal = journal

    def _make_room(self) -> None:
        """The job's address space and its free heap stay as they are."""

    def collect(self, freeze: bool) -> None:
        pass

    def thaw(self) -> None:
        pass

    def read(self, step: int, whole: bool = True) -> s.Sample:
        sample = super().read(step, whole)
        self.peak_at_last_sample = self.host.status.peak
        self._journal.add(step, sample)
        return sample
