"""Keep a diagnosis that runs during the measurement out of its samples."""

from .. import signals as s

_DISTURBED = (
    *(s.HEAP, s.OBJECTS, s.CHILDREN, s.RESIDENT, s.CHILDREN_RESIDENT),
    *(s.ADDRESS, s.MAPPED, s.FREE_HEAP),
)


class DiagnosisOverhead:
    def __init__(self) -> None:
        self._last: tuple[int, s.Sample] = 0, {}
        self._line: tuple[int, s.Sample, s.Sample] | None = None  # a step, its sample, the rates
        self._ours: s.Sample = {}  # what diagnoses have left behind

    @property
    def at_work(self) -> bool:
        return self._line is not None

    def begin(self, rates: s.Sample) -> None:
        """Until the end, whatever lies above the line so far is taken for the diagnosis's own."""
        self._line = (*self._last, rates)

    def end(self, step: int, sample: s.Sample) -> None:
        self._ours, self._line = self._excess(step, sample), None

    def applied(self, step: int, sample: s.Sample) -> s.Sample:
        for spec, excess in self._excess(step, sample).items():
            if spec in sample:
                sample[spec] -= excess
        self._last = step, sample
        return sample

    def _excess(self, step: int, sample: s.Sample) -> s.Sample:
        if not self._line:
            return self._ours
        since, then, rates = self._line
        line = {
            k: then[k] + max(rates.get(k, 0), 0) * (step - since) for k in _DISTURBED if k in then
        }
        return self._ours | {
            spec: max(round(sample[spec] - line[spec]), self._ours.get(spec, 0))
            for spec in line.keys() & sample
        }
