"""Probes for a job that must not be disturbed, and that is diagnosed while it is measured."""

from .. import signals as s
from ..probes import heap, process
from ..probes.rank import Probes
from ..unpatched import os
from .journal import Journal

_DISTURBED = (
    *(s.HEAP, s.OBJECTS, s.CHILDREN, s.RESIDENT, s.CHILDREN_RESIDENT),
    *(s.ADDRESS, s.MAPPED, s.FREE_HEAP),
)


class GentleProbes(Probes):
    """They collect no garbage, and write each sample to the journal."""

    def __init__(self, folder: str, journal: Journal, sharers: int) -> None:
        super().__init__(fresh=True, sharers=sharers, exact_peak=False)
        self.host.children.is_rank = lambda pid: os.path.exists(f"{folder}/rank-{pid}")
        self.peak_before_diagnosis = self.peak_at_last_sample = 0
        self._journal = journal
        self._last: tuple[int, s.Sample] = 0, {}
        self._line: tuple[int, s.Sample, s.Sample] | None = None  # a step, its sample, the rates
        self._ours: s.Sample = {}  # what diagnoses have left behind

    def collect(self, freeze: bool) -> None:
        pass

    def thaw(self) -> None:
        pass

    def read(self, step: int, whole: bool = True) -> s.Sample:
        sample = self._corrected(step, whole)
        if self._line:
            sample |= {
                spec: sample[spec] - over for spec, over in self._excess(step, sample).items()
            }
        self._last, self.peak_at_last_sample = (step, sample), self.host.status.peak
        self._journal.add(step, sample)
        return sample

    def begin_diagnosis(self, rates: s.Sample) -> None:
        """Until it ends, whatever lies above the line so far is taken for the diagnosis's own."""
        self._line = (*self._last, rates)
        self.peak_before_diagnosis = max(self.peak_before_diagnosis, process.peak_resident())

    def end_diagnosis(self, step: int) -> None:
        heap.trim()
        for spec, over in self._excess(step, self._corrected(step)).items():
            self._ours[spec] = self._ours.get(spec, 0) + over
        self._line = None
        if process.peak_resident() > self.peak_before_diagnosis:
            process.reset_peak_resident()

    def _corrected(self, step: int, whole: bool = True) -> s.Sample:
        sample = super().read(step, whole)
        return sample | {
            spec: sample[spec] - ours for spec, ours in self._ours.items() if spec in sample
        }

    def _excess(self, step: int, sample: s.Sample) -> s.Sample:
        assert self._line
        since, then, rates = self._line
        return {
            spec: round(max(value - then[spec] - max(rates.get(spec, 0), 0) * (step - since), 0))
            for spec, value in sample.items()
            if spec in then and spec in _DISTURBED
        }
