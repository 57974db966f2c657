"""Describes an object that keeps growth, and chooses the kind of cause to report for it."""

from __future__ import annotations

import enum
import types
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...tracing import ownership
from ...tracing.ownership import Place
from .. import objects, syntax_search
from ..causes import Bound, HeldGrowth, Specimen
from ..objects import UNNAMED, Edge
from ..tensors import specimen
from . import holder_causes as causes
from . import tables
from .holder_causes import Feeding
from .routes import Route
from .snapshot import Snapshot

# A few tensors in a tuple or a dict are one state and no history, if their graph gains enough.
_MAX_STATE_ITEMS = 8
_MIN_NODES_PER_ITEM = 0.25  # a step


class Form(enum.Enum):
    """What sort of object a holder is."""

    LEAF_TENSOR = enum.auto()
    TENSOR_OR_ARRAY = enum.auto()
    BUFFER = enum.auto()
    DICT = enum.auto()
    OTHER = enum.auto()


class Growth(enum.Enum):
    """How a holder grows."""

    MORE_OBJECTS = enum.auto()
    LARGER_OBJECTS = enum.auto()
    PLACES_FILL = enum.auto()  # It is a table of fixed length.


class Owner(enum.Enum):
    """Whose objects lead to a holder."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TEST_TOOL = enum.auto()


class Contents(NamedTuple):
    """Plain facts about a holder's value, which still stand when that has died."""

    specimen: Specimen
    items: int | None  # None if it is no container
    form: Form

    @classmethod
    def of(cls, value: Any, growth: Growth = Growth.MORE_OBJECTS) -> Contents:
        if growth is Growth.PLACES_FILL:
            return cls(specimen(value), tables.count_taken(value), Form.OTHER)
        items = objects.length(value) if objects.is_container(value) else None
        return cls(specimen(value), items, _form_of(value))


@dataclass
class Location:
    """Where a holder is, both in the heap and in the source."""

    path: str  # of its heaviest part, to look for in the source
    route: Route  # to that part
    parts: list[Route]  # each is watched for changes
    module: str = ""  # that defines the object or the function which has it
    nearby_ids: frozenset[int] = frozenset()  # of that object and of its parent
    owner: Owner = Owner.USER
    library_class: str | None = None  # that has it as a private part


class NewObjects(NamedTuple):
    """What a holder has gained."""

    heaviest: Specimen | None = None
    is_the_holder: bool = False  # The holder itself is replaced by a heavier one.
    is_nested: bool = False  # The heaviest is no item of the holder, but a part of one.
    include_tasks: bool = False  # of asyncio
    include_opaque: bool = False  # objects of a compiled type

    @classmethod
    def of(cls, heaviest: Any, holder: Any, kinds: Collection[type] = ()) -> NewObjects:
        """`kinds` are the classes of all the new objects."""
        return cls(
            None if heaviest is None else specimen(heaviest),
            is_the_holder=heaviest is holder,
            include_tasks=any(k.__name__ == "Task" and "asyncio" in k.__module__ for k in kinds),
            include_opaque=any(map(objects.is_opaque, kinds)),
        )


@dataclass
class Gain:
    """How much a holder gains in a step, and what."""

    rate: float = 0.0  # in bytes, as far as Python can see them
    nodes: float = 0.0  # of autograd graphs
    new: NewObjects = field(default_factory=NewObjects)
    growth: Growth = Growth.MORE_OBJECTS
    accelerates: bool = False


@dataclass
class Holder:
    """An object that keeps growth, or several whose paths differ only in numbers.

    `comparison` makes it, `blame` gives it its `place`, `bounds` gives it its `bound`, and `cause`
    turns it into a finding. That takes several steps, so it refers to none of the user's objects.
    """

    name: str  # as it is reported
    location: Location
    contents: Contents
    gain: Gain
    recognised: HeldGrowth | None = None  # its kind of cause, if only the snapshot could tell that
    place: Place | None = None
    fed_by_another_thread: bool = False
    bound: Bound | None = None

    @classmethod
    def at(cls, snapshot: Snapshot, branch: int, edge: Edge | None, path: str) -> Holder:
        """Describes a branch, or with an `edge` its variable or attribute."""
        above, edge_above = snapshot.links[branch]
        node, parent = snapshot.branches[branch], snapshot.branches[above]
        value, has_it = (objects.follow(node, edge), node) if edge else (node, parent)
        is_private = (edge or edge_above) == UNNAMED or path.rpartition(".")[2].startswith("_")
        defined = has_it if type(has_it) is types.FunctionType else type(has_it)
        route = snapshot.route(branch).then(edge)
        location = Location(
            path,
            route,
            parts=[route],
            module=str(defined.__module__),
            nearby_ids=frozenset((id(node), id(parent))),
            library_class=_library_class(type(has_it)) if is_private else None,
        )
        return cls(path, location, Contents.of(value), Gain())

    def find(self) -> Any:
        """Returns its value at this moment, or None if that cannot be reached any more."""
        return self.location.route.find()

    def library_cache(self) -> Any:
        """Returns the `lru_cache` of a library's whose table it is, or None."""
        above = self.location.route.parent
        cache = above.find() if above and self.location.owner is Owner.LIBRARY else None
        return cache if type(cache) is objects.LRU_CACHE else None

    def count_items(self) -> int | None:
        """Returns its length at this moment, if it is a container that can still be reached."""
        value = None if self.gain.growth is Growth.PLACES_FILL else self.find()
        return objects.length(value) if objects.is_container(value) else None

    @property
    def is_unweighed(self) -> bool:
        """Whether what it gains is of a compiled type, so that its rate is not known."""
        return isinstance(self.recognised, causes.OpaqueItems)

    @property
    def lacks_evidence(self) -> bool:
        """Whether it is a library's, and neither a weight nor a line ties it to the leak.

        Any library's cache may gain a few items. Our own patterns make `re._cache` grow.
        """
        is_fed = self.place or self.fed_by_another_thread
        return self.is_unweighed and self.location.owner is not Owner.USER and not is_fed

    def cause(self) -> HeldGrowth:
        kind = self.recognised
        if (cache := self.library_cache()) is not None:
            info = cache.cache_info()
            kind = causes.LibraryCache(items=info.currsize, maxsize=info.maxsize)
        return replace(
            kind or self._kind_of_cause(),
            place=self.place,
            rate=None if self.is_unweighed else self.gain.rate,
            holder=self.name,
            bound=self.bound,
            belongs_to_a_test_tool=self.location.owner is Owner.TEST_TOOL,
        )

    def _kind_of_cause(self) -> HeldGrowth:
        value = self.find()
        contents = self.contents if value is None else Contents.of(value, self.gain.growth)
        if self.gain.new.include_tasks:
            return causes.Tasks()
        if graph := self._as_a_graph(contents):
            return graph
        if contents.form in (Form.LEAF_TENSOR, Form.TENSOR_OR_ARRAY):
            return causes.GrowingTensor(tensor=contents.specimen)
        if contents.form is Form.BUFFER:
            return causes.Buffer(type_name=contents.specimen.type)
        if contents.items is not None and self.location.path.endswith("_hooks"):
            return causes.Hooks(hooks=contents.items)
        return causes.Container(
            type_name=contents.specimen.type,
            items=contents.items,
            is_dict=contents.form is Form.DICT,
            example=None if self.gain.new.is_the_holder else self.gain.new.heaviest,
            example_is_nested=self.gain.new.is_nested,
            feeding=self._feeding(contents),
            library_class=self.location.library_class,
        )

    def _as_a_graph(self, contents: Contents) -> causes.Graph | None:
        """Returns None unless it is a tensor or a small state whose autograd graph grows."""
        nodes, tensor, items = self.gain.nodes, self.gain.new.heaviest, contents.items
        if not (nodes and tensor and tensor.is_tensor):
            return None
        if items is not None and (items > _MAX_STATE_ITEMS or nodes <= _MIN_NODES_PER_ITEM * items):
            return None
        added = syntax_search.added_name(self.place) if self.place and tensor.is_a_number else None
        is_leaf = contents.form is Form.LEAF_TENSOR
        return causes.Graph(nodes=nodes, hangs_from_grad=is_leaf, added_name=added)

    def _feeding(self, contents: Contents) -> Feeding:
        if self.gain.growth is Growth.LARGER_OBJECTS and contents.items is not None:
            return Feeding.ITEMS_GET_LARGER
        if self.fed_by_another_thread:
            return Feeding.BY_ANOTHER_THREAD
        return Feeding.PLAIN if self.location.owner is Owner.USER else Feeding.THROUGH_A_LIBRARY


def _form_of(value: Any) -> Form:
    if objects.is_tensor(value):
        return Form.LEAF_TENSOR if value.is_leaf else Form.TENSOR_OR_ARRAY
    if issubclass(type(value), np.ndarray):
        return Form.TENSOR_OR_ARRAY
    if type(value) in objects.BUFFERS:
        return Form.BUFFER
    return Form.DICT if issubclass(type(value), dict) else Form.OTHER


def _library_class(kind: type) -> str | None:
    """Returns the name of a library's class, whose private parts the user cannot clear."""
    is_plain = kind.__module__ in ("builtins", "functools")
    if is_plain or ownership.is_user_module_name(kind.__module__):
        return None
    return f"{kind.__module__}.{kind.__name__}"
