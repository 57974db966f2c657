"""Compares two inventories: which objects have gained, and which were only given new values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...phase_log import LEAST_GAIN_BYTES, FillingBuffer, HolderGain
from ...result import Finding
from ...support import text
from ...tracing import source
from ...tracing.loops import Assignment
from ...tracing.ownership import Place
from .. import naming, syntax_search
from ..causes import Cause
from ..heap_diff import holder_causes
from ..heap_diff.holder import Form
from ..wording import advice_on_a_high_limit
from .entries import Entry, Inventory

_LEAST_HOLDER_GAIN = LEAST_GAIN_BYTES / 4
_MOST_HOLDERS = 3
_FILL_LATER = "Make it smaller, store a smaller dtype, or keep it on disk with np.memmap."


@dataclass(frozen=True)
class Wording:
    """What is needed to put a holder into a report."""

    root: Path
    allow: tuple[str, ...]
    max_bytes: float  # that a holder with a limit may weigh when it is full
    lines: dict[str, Place]  # the lines that are known to feed holders, by their names


class Comparison:
    """Sorts what has changed from one inventory to a later one."""

    def __init__(self, before: Inventory, now: Inventory, wording: Wording) -> None:
        self._before, self._now, self._wording = before, now, wording
        by_identity = {entry.identity: entry for entry in before.entries}
        # An object may be reached by another name from another place in the job.
        same = {
            id(new): old
            for new in now.entries
            if (old := by_identity.get(new.identity)) and _is_the_same(old, new)
        }
        # One that has moved to another variable, as in `best = latest`, has left its old name free.
        moved = {id(same[id(new)]) for new in now.entries if id(new) in same and new.assignment}
        by_name = {(old.scope, old.name): old for old in before.entries if id(old) not in moved}
        self._lasting = {id(old) for old in same.values()}
        self._pairs = [
            (same.get(id(new)) or by_name.get((new.scope, new.name)), new) for new in now.entries
        ]
        self._growing = [(old, new) for old, new in self._pairs if old and _accumulates(old, new)]

    def holders(self) -> tuple[HolderGain, ...]:
        """Returns the objects that have kept what they had and gained more, the largest first."""
        own = {id(new): new.bytes - old.bytes for old, new in self._growing}
        for old, new in self._growing:
            if outer := next((entry for entry in _above(new) if id(entry) in own), None):
                own[id(outer)] -= new.bytes - old.bytes
        largest = sorted(self._growing, key=lambda pair: -own[id(pair[1])])[:_MOST_HOLDERS]
        return tuple(
            self._gain(old, new, own[id(new)])
            for old, new in largest
            if own[id(new)] >= _LEAST_HOLDER_GAIN
        )

    def replaced_bytes(self, is_another_training: bool) -> float:
        """Returns the gain of variables whose old values were let go.

        Within one training, those are the variables that the running code makes anew. From one fold
        or trial to the next, they are all that have another object.
        """
        growing = {id(entry) for _, new in self._growing for entry in (new, *_above(new))}
        matched = {id(old) for old, _ in self._pairs}
        gone = [(entry, None) for entry in self._before.entries if id(entry) not in matched]
        total, counted = self._now.batch_bytes - self._before.batch_bytes, set[int]()
        for old, new in (*self._pairs, *gone):
            entry = new or old
            assert entry
            is_within = any(id(outer) in counted for outer in _above(entry))
            lasts = id(new) in growing or bool(old and new and _is_the_same(old, new))
            if not entry.is_variable or lasts or is_within:
                continue
            is_remade = is_another_training or entry.assignment is Assignment.REMADE
            if is_remade or (old and new and self._was_assigned_anew(old, new)):
                total += (new.bytes if new else 0) - (old.bytes if old else 0)
                counted |= {id(old), id(new)}
        return total

    def filling_buffers(self) -> tuple[FillingBuffer, ...]:
        """Returns the large arrays of which more has become resident, the largest first."""
        found = []
        for old, new in self._pairs:
            if old and old.resident is not None and (new.resident or 0) > old.resident:
                resident, place = new.resident or 0, syntax_search.line_that_makes(new.name)
                holds = (
                    f"`{new.name}` is a {new.holder.contents.specimen.noun()} of "
                    f"{text.size(new.bytes)}, of which at least {text.size(resident)} is in use"
                )
                finding = self._finding("buffer", new, place or new.assigned_at, holds, _FILL_LATER)
                found.append(FillingBuffer(finding, int(new.bytes), resident))
        return tuple(sorted(found, key=lambda buffer: -buffer.size))

    def _was_assigned_anew(self, old: Entry, new: Entry) -> bool:
        """Whether a variable from outside the innermost loop has let go of its old value.

        The data of each epoch is such a variable, but a tensor that `torch.cat` lengthens is not.
        """
        if not new.assigned_at or new.assignment is not Assignment.OTHER:
            return False
        is_kept = id(old) in self._lasting or bool(old.is_alive and old.is_alive())
        return not (is_kept or syntax_search.is_fed(new.name, new.assigned_at))

    def _gain(self, old: Entry, new: Entry, gained: float) -> HolderGain:
        cause, module = _cause(old, new), new.holder.location.module
        place = self._wording.lines.get(new.name)
        if not place and new.assignment is Assignment.EXTENDED:
            place = new.assigned_at
        place = place or syntax_search.running_line_that_feeds(new.name)
        if place:  # Its loop may have ended by the next inventory.
            self._wording.lines[new.name] = place
        place = place or syntax_search.line_that_feeds(new.name, module)
        holds = f"`{new.name}` {_contents(cause, new)}, and weighs {text.size(new.bytes)}"
        limit = new.capacity or (place and syntax_search.length_limit(new.name, place))
        fix, is_limited = cause.advice(), False
        if limit and new.items and new.items <= limit:
            when_full = new.bytes / new.items * limit
            is_limited = when_full <= self._wording.max_bytes
            if not is_limited:
                fix = advice_on_a_high_limit(f"{limit:,} items", when_full)
        return HolderGain(
            self._finding(cause.kind, new, place, holds, fix),
            gained,
            (new.items or 0) - (old.items or 0),
            new.bytes,
            has_graph=new.nodes > old.nodes,
            is_limited=is_limited,
            is_allowed=naming.pattern_for(new.name, self._wording.allow) is not None,
        )

    def _finding(
        self, kind: str, entry: Entry, place: Place | None, holds: str, fix: str
    ) -> Finding:
        return Finding(
            kind,
            source.shown_name(place[0], self._wording.root) if place else None,
            place[1] if place else None,
            source.line(*place) if place else "",
            text.printable(entry.name),
            text.printable(holds),
            text.printable(fix),
        )


def containers_of(inventory: Inventory, least_bytes: float) -> Sequence[Entry]:
    """Returns the containers that are heavy enough to have kept so much, the lightest first."""
    heavy = (e for e in inventory.entries if e.items is not None and e.bytes >= least_bytes)
    return sorted(heavy, key=lambda entry: entry.bytes)


def _above(entry: Entry) -> Iterator[Entry]:
    while entry.parent:
        entry = entry.parent
        yield entry


def _is_the_same(old: Entry, new: Entry) -> bool:
    """An id alone may be that of a new object in the old one's place."""
    if old.identity != new.identity:
        return False
    if old.is_alive:
        return old.is_alive()
    return old.oldest == new.oldest if old.items is not None else old.bytes == new.bytes


def _accumulates(old: Entry, new: Entry) -> bool:
    if new.bytes <= old.bytes or new.objects != old.objects:
        return False
    if old.items is not None and new.items is not None and new.items > old.items:
        return old.oldest == new.oldest
    if new.assignment is Assignment.OTHER and new.items is None and old.identity == new.identity:
        return syntax_search.running_line_that_feeds(new.name) is not None  # such as a BytesIO
    if new.assignment is not None:
        return new.assignment is Assignment.EXTENDED
    # An attribute or an item is replaced by a longer one, as in `self.x = cat([self.x, new])`.
    is_plain = new.holder.contents.form is not Form.OTHER
    return is_plain and syntax_search.line_that_feeds(new.name, "") is not None


def _cause(old: Entry, new: Entry) -> Cause:
    contents = new.holder.contents
    if new.items is None and new.nodes > old.nodes:
        return holder_causes.Graph(nodes=new.nodes - old.nodes)
    if contents.form in (Form.LEAF_TENSOR, Form.TENSOR_OR_ARRAY):
        return holder_causes.GrowingTensor(tensor=contents.specimen)
    return holder_causes.Container(
        holder=new.name,
        type_name=contents.specimen.type,
        items=new.items,
        is_dict=contents.form is Form.DICT,
        example=new.example,
        example_is_nested=new.example_is_nested,
        library_class=new.holder.location.library_class,
    )


def _contents(cause: Cause, entry: Entry) -> str:
    if isinstance(cause, holder_causes.Container):
        return cause.contents()
    if isinstance(cause, holder_causes.Graph):
        return f"holds an autograd graph of {entry.nodes:,} nodes"
    return f"is one {entry.holder.contents.specimen.noun()} that gets longer"
