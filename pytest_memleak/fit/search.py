"""Chooses the next number to try. A peak is nearly linear in the batch, so it mostly predicts."""

import itertools
import math
from dataclasses import dataclass, field

_FIRST = 2  # Batch norm refuses a batch of one.
_GROWTH_IF_FLAT = 8
# A prediction from small batches is rough, and a far larger one might exhaust the host's memory.
_MOST_GROWTH = 64
_FIRST_STRIDE_SHARE = 1 / 128  # of a prediction that has failed


@dataclass
class Search:
    """Call `next_number`, and `add` the outcome, until there is no next one."""

    least: int
    most: int
    peaks: dict[int, float] = field(default_factory=dict)  # of the numbers that fit
    too_large: list[int] = field(default_factory=list)
    limit: float = math.inf  # what a peak may be, as far as that is known
    _misses: int = 0  # of predictions that lay outside what was already known

    @property
    def largest(self) -> int | None:
        """The largest that is known to fit."""
        return max(self.peaks, default=None)

    def add(self, number: int, peak: float | None) -> None:
        """`peak` is None if it did not fit."""
        if peak is None:
            self.too_large.append(number)
            self.peaks = {one: size for one, size in self.peaks.items() if one < number}
        else:
            self.peaks[number] = peak

    def next_number(self) -> int | None:
        low, high = self.largest, min(self.too_large, default=self.most + 1)
        if low is None:
            first = min(max(self.least, _FIRST), self.most)
            return next((one for one in (first, self.least) if one < high), None)
        if low + 1 >= high:
            return None
        return min(max(self._guess(low, high), low + 1), high - 1)

    def _guess(self, low: int, high: int) -> int:
        predicted, is_bounded = self._prediction(), bool(self.too_large)
        middle = round(math.sqrt(low * high))  # Between close numbers this is their mean.
        if predicted is None:
            return middle if is_bounded else low * _GROWTH_IF_FLAT
        if low < predicted < high:
            return min(predicted, low * _MOST_GROWTH)
        if predicted > low and not is_bounded:
            return min(self.most, low * _MOST_GROWTH)
        if is_bounded and (predicted > 2 * high or self._bends()):
            return middle
        # The allocator wastes more or less than it seemed to, so the answer lies near one end.
        self._misses += 1
        stride = math.ceil(_FIRST_STRIDE_SHARE * min(predicted, high)) * 4 ** (self._misses - 1)
        if predicted <= low:
            stride = 1 if self._misses == 1 else stride
            return min(low + stride, middle if is_bounded else high)
        return max(high - stride, middle)

    def _bends(self) -> bool:
        """Whether the peak has only just begun to rise, so that the line is too flat.

        For small batches the peak is the optimizer's, which does not depend on them.
        """
        points = sorted(self.peaks.items())[-3:]
        slopes = [(high - low) / (b - a) for (a, low), (b, high) in itertools.pairwise(points)]
        return slopes[-1] > 2 * slopes[0]

    def _prediction(self) -> int | None:
        """Returns where the line through the two largest that fit meets the limit."""
        if len(self.peaks) <= 1 or self.limit == math.inf:
            return None
        (smaller, lower), (larger, higher) = sorted(self.peaks.items())[-2:]
        slope = (higher - lower) / (larger - smaller)
        return larger + math.floor((self.limit - higher) / slope) if slope > 0 else None
