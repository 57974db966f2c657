"""All that the watcher learns of a job without its help, while it runs and after it has died."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..phase_log import HolderGain
from ..probes.job import Gpus
from ..result import Unfinished
from ..support import codec, text
from ..support.debug import suppressed
from ..support.errors import MemleakError
from ..support.unpatched import io
from ..timeline import Timeline, Track
from ..verdict import phase_rules, post_mortem
from ..verdict.post_mortem import Death
from . import driver, unfinished, whole_job
from .clock import Recorder
from .journal import RankState
from .processes import JobProcesses
from .stacks import Stacks

_ASKED_FROM_BYTES = 10_000_000  # A process without steps that has gained this much is asked why.
_START_UP_SECONDS = 3.0


class Outside:
    """Call `poll` often while the job runs, and once more when it has ended."""

    def __init__(self, job: JobProcesses, folder: str, root: Path, gpus: Gpus | None) -> None:
        self._recorder = Recorder(job.process.pid, job.has_our_variable, gpus)
        self._stacks = Stacks(root)
        self._folder = folder
        self._asked: set[int] = set()

    @property
    def timeline(self) -> Timeline:
        return self._recorder.timeline

    @property
    def resident(self) -> int:
        return sum(reading.resident for reading in self._recorder.latest)

    @property
    def memory_ran_out(self) -> bool:
        return bool(self._recorder.killed_for_memory)

    def close(self) -> None:
        self._recorder.reader.close()

    def poll(self, states: Sequence[RankState], is_the_last: bool) -> None:
        if is_the_last:
            self._recorder.read()
        elif self._recorder.read_if_due():
            self._stacks.follow(self._recorder.latest, {s.pid for s in states if not s.exited})
            self._ask_growing_drivers(states)

    def first_death(self, deaths: Mapping[int, str]) -> Death | None:
        """Returns the death that the others follow from. `deaths` say how each pid ended."""
        if victims := self._recorder.killed_for_memory:
            how = deaths.get(victims[0].pid, "was killed by SIGKILL")
            # Another program may have been killed at the moment that one of ours ended.
            if "SIGKILL" in how:
                return self._death(victims[0], how, is_for_memory=True)
        tracks = [track for pid in deaths if (track := self.timeline.track_of(pid))]
        # A launcher ends the other ranks with SIGTERM once one has died.
        first = min(tracks, key=lambda t: ("SIGTERM" in deaths[t.pid], t.times[-1]), default=None)
        return self._death(first, deaths[first.pid], is_for_memory=False) if first else None

    def holders_of_drivers(self) -> dict[int, tuple[HolderGain, ...]]:
        holders = {}
        for pid in self._asked:
            with suppressed(OSError, ValueError, MemleakError):
                answer = driver.answer_of(self._folder, pid)
                holders[pid] = codec.decode(tuple[HolderGain, ...], answer)
        return holders

    def unfinished(self, states: Sequence[RankState]) -> Unfinished:
        """Returns what a later reader of the report needs, should we be killed with the job."""
        last_seen = ""
        if largest := max(self._recorder.latest, key=lambda one: one.resident, default=None):
            track = self.timeline.track_of(largest.pid)
            assert track
            recording = next((s.recording for s in states if s.pid == largest.pid), None)
            phase = recording.phases.last_phase if recording else None
            doing = f" was in {phase_rules.name(phase)}" if phase else " was running"
            lines = post_mortem.last_seen(recording, track, self._stacks.line_of(track))
            last_seen = "\n  ".join([f"Its largest process, {_who(track)},{doing}.", *lines])
        return unfinished.of_this_watcher(
            self._recorder.kills_file, self._recorder.kills, last_seen
        )

    def _death(self, track: Track, how: str, is_for_memory: bool) -> Death:
        return Death(_who(track), how, is_for_memory, track, self._stacks.line_of(track))

    def _ask_growing_drivers(self, states: Sequence[RankState]) -> None:
        first_step = min((state.began for state in states), default=None)
        for track in whole_job.without_steps(self.timeline, states):
            if track.has_ended or track.pid in self._asked:
                continue
            since = track.times[0] + _START_UP_SECONDS
            if first_step and first_step > track.times[0]:
                since = min(since, first_step)
            _, levels = track.during(since, track.times[-1])
            if len(levels) and levels[-1] - levels[0] > _ASKED_FROM_BYTES:
                self._asked.add(track.pid)
                io.open(driver.request_file(self._folder, track.pid), "ab").close()


def _who(track: Track) -> str:
    return text.printable(f"{track.name} (pid {track.pid})")
