"""Records the memory of all the job's processes by the clock, and notices kills for memory."""

from collections.abc import Callable, Sequence

from ..probes import limits
from ..probes.job import Gpus, JobReader, Reading
from ..support.unpatched import time
from ..timeline import Timeline, Track
from .names import script_name

_TIME_SHARE = 0.002  # of a core, for the readings
_FIRST_SECONDS = 0.5  # which they may take in any case, so that a short job has enough of them
_LONGEST_WAIT_SECONDS = 5.0
_LIMIT_SECONDS = 2.0  # between two looks at the limit and the count of kills


class Recorder:
    """Fills a `timeline`. Call `read_if_due` often; it keeps to its share of the time."""

    def __init__(
        self,
        pid: int,
        is_an_orphan: Callable[[int], bool] = lambda pid: False,
        gpus: Gpus | None = None,
    ) -> None:
        self.timeline = Timeline(time.time())
        self.reader = JobReader(pid, _name, is_an_orphan, gpus)
        self.latest: list[Reading] = []
        self.killed_for_memory: list[Track] = []
        self.kills_file = limits.kills_file(pid)
        self.kills = limits.kills(self.kills_file)
        self._running: dict[int, Track] = {}
        self._began, self._spent = time.monotonic(), 0.0
        self._due = self._limit_due = 0.0
        self._largest = 0  # a pid

    def read_if_due(self) -> bool:
        began, busy = time.monotonic(), time.thread_time()
        if began < self._due:
            return False
        self.read()
        cost = time.thread_time() - busy
        self._spent += cost
        has_time = self._spent < _FIRST_SECONDS + _TIME_SHARE * (began - self._began)
        self._due = began + (0 if has_time else min(cost / _TIME_SHARE, _LONGEST_WAIT_SECONDS))
        return True

    def read(self) -> None:
        self.add(time.time(), self.reader.read())
        largest = max(self.latest, key=lambda reading: reading.resident, default=None)
        if largest and (largest.pid != self._largest or time.monotonic() >= self._limit_due):
            self._largest, self._limit_due = largest.pid, time.monotonic() + _LIMIT_SECONDS
            self._read_the_limit(largest.pid)

    def add(self, now: float, readings: Sequence[Reading]) -> None:
        timeline, self.latest = self.timeline, list(readings)
        self._note_the_ended({reading.pid for reading in readings})
        family = {reading.pid: reading.resident for reading in readings}
        for reading in reversed(readings):
            if reading.parent in family:
                family[reading.parent] += family[reading.pid]
        for pid, parent, name, resident, gpu, peak, files in readings:
            if pid not in self._running:
                self._running[pid] = timeline.new_track(name, pid, parent)
            track = self._running[pid]
            track.name = track.name if track.is_shared else name
            track.peak, track.family_peak = (
                max(track.peak, peak),
                max(track.family_peak, family[pid]),
            )
            track.add(now, resident, gpu)
            timeline.libraries = max(timeline.libraries, min(files, limits.MOST_LIBRARY_BYTES))
        if readings:
            total = sum(reading.resident for reading in readings)
            timeline.total.add(now, total, sum(reading.gpu for reading in readings))
            timeline.total.peak = max(timeline.total.peak, total)

    def _note_the_ended(self, running: set[int]) -> None:
        ended = [self._running.pop(pid) for pid in self._running.keys() - running]
        for track in ended:
            track.has_ended = True
        if ended and (count := limits.kills(self.kills_file)) is not None:
            # The kernel kills the largest process.
            ended.sort(key=lambda track: -track.resident[-3:].max())
            self.killed_for_memory += ended[: max(count - (self.kills or 0), 0)]
            del self.killed_for_memory[1:]  # The first is the cause of the others.
            self.kills = count

    def _read_the_limit(self, pid: int) -> None:
        """A job may move into a cgroup of its own, so this goes by its largest process."""
        room, timeline = limits.machine_room(pid), self.timeline
        if file := limits.kills_file(pid):
            self.kills_file, self.kills = file, limits.kills(file)
        capacity = room.free + int(timeline.total.resident[-1])
        timeline.limit, timeline.capacity = room.limit, min(capacity, room.limit)


def _name(command: Sequence[str]) -> str:
    """A process that has set its own title has its arguments in the first word."""
    return script_name(command).partition(" ")[0]
