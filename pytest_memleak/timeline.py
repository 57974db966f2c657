"""The memory of a job's processes by the clock, as plain values of bounded size."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .result import ProcessTimeline
from .settings import MB

_POINTS = 256  # of a track
_STRETCHES, _LATEST = 48, 32  # A full track keeps the extremes of so many stretches, and its end.
MOST_TRACKS = 128

Array = NDArray[np.float64]


class Track:
    """The readings of one process, in memory that does not grow with their number."""

    def __init__(self, name: str, pid: int, parent: int = 0) -> None:
        self.name, self.pid, self.parent = name, pid, parent
        self.has_ended = False
        self.is_shared = False  # It has the readings of several processes, one after the other.
        self.peak = 0  # the kernel's record, which includes mapped files
        self.family_peak = 0  # of its resident memory together with that of its descendants
        self._cells = np.full((3, _POINTS), np.nan)  # Its pages are resident from the start.
        self._length = 0

    @property
    def times(self) -> Array:
        """In seconds since 1970."""
        return self._cells[0, : self._length]

    @property
    def resident(self) -> Array:
        return self._cells[1, : self._length]

    @property
    def gpu(self) -> Array:
        return self._cells[2, : self._length]

    def add(self, time: float, resident: float, gpu: float) -> None:
        if self._length == _POINTS:
            kept = self._worth_keeping()
            self._cells[:, : len(kept)], self._length = self._cells[:, kept], len(kept)
        self._cells[:, self._length] = time, resident, gpu
        self._length += 1

    def during(self, start: float, end: float) -> tuple[Array, Array]:
        """Returns the times and the resident bytes from `start` to `end`."""
        inside = (self.times >= start) & (self.times <= end)
        return self.times[inside], self.resident[inside]

    def shown(self, began: float) -> ProcessTimeline:
        resident, gpu = (tuple(np.round(y / MB, 1).tolist()) for y in (self.resident, self.gpu))
        seconds = tuple(np.round(self.times - began, 2).tolist())
        return ProcessTimeline(self.name, self.pid, seconds, resident, gpu if any(gpu) else ())

    def _worth_keeping(self) -> list[int]:
        times = self.times
        stretch = (times - times[0]) * _STRETCHES // max(float(np.ptp(times)), 1e-9)
        kept = {0, *range(_POINTS - _LATEST, _POINTS)}
        for number in np.unique(stretch):
            inside = np.flatnonzero(stretch == number)
            for values in (self.resident[inside], self.gpu[inside]):
                kept |= {int(inside[values.argmin()]), int(inside[values.argmax()])}
        return sorted(kept)[-(_POINTS - 1) :]


@dataclass
class Timeline:
    """All that was read of a job from outside."""

    began: float  # in seconds since 1970
    tracks: list[Track] = field(default_factory=list)
    total: Track = field(default_factory=lambda: Track("all processes", 0))
    libraries: int = 0  # the resident bytes of the job's code, which its processes share
    limit: int | None = None  # of the machine or the cgroup
    capacity: int | None = None  # what other programs leave of that

    def track_of(self, pid: int) -> Track | None:
        return next((track for track in reversed(self.tracks) if track.pid == pid), None)

    def new_track(self, name: str, pid: int, parent: int) -> Track:
        """Beyond `MOST_TRACKS`, a new process goes on with the track of one that has ended."""
        ended = [track for track in self.tracks if track.has_ended]
        if len(self.tracks) < MOST_TRACKS or not ended:
            self.tracks.append(Track(name, pid, parent))
            return self.tracks[-1]
        track = min(ended, key=lambda track: (track.name != name, track.times[-1]))
        track.name = name if track.name == name else "other processes"
        track.pid, track.parent, track.has_ended, track.is_shared = pid, parent, False, True
        track.peak = track.family_peak = 0
        return track

    def shown(self) -> tuple[ProcessTimeline, ...]:
        """Leaves out the processes that never had a megabyte, such as shells."""
        tracks = (track for track in self.tracks if track.resident.max(initial=0) >= MB)
        return tuple(track.shown(self.began) for track in tracks)
