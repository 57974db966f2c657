"""The protocol that every source of numbers implements."""

from collections.abc import Iterable
from typing import Protocol

from ..recording import Totals
from ..signals import Sample


class Probe(Protocol):
    """One source of numbers about a rank's memory.

    A probe is made before the first step. It is read at each sample, asked for its totals and notes
    whenever a verdict is wanted, and closed at the end. Only `add_to_sample` has no default.

    To add one, derive from this class and put an instance into the list in `ProbeSet`. A new kind
    of memory also needs a signal in `signals.py`. It is judged once it is one of `LIVE_PARTS`
    there, and `verdict/messages.py` has a name for it.
    """

    def add_to_sample(self, step: int, sample: Sample) -> None:
        """Adds this source's signals to `sample`, which holds those of the probes before it.

        This runs between the job's steps, so it has to be quick. It must not keep more memory from
        one call to the next, which would be measured as the job's.
        """

    def before_diagnosis(self, step: int) -> None:
        """Saves any figure that the diagnosis which is about to start would falsify."""
        return

    def add_to_totals(self, step: int, totals: Totals) -> Totals:
        """Returns `totals` with the figures that this source reads only for a verdict."""
        return totals

    def notes(self) -> Iterable[str]:
        """Returns a sentence for each thing that this source could not measure."""
        return ()

    def close(self) -> None:
        """Removes the probe's hooks and frees its handles. It may be called twice."""
        return
