"""Recognises holders that only follow suit, where the line that changes them is not the cause.

They are a chain of objects, the traceback of an exception, the buffer of `itertools.tee`, and
the state of an optimizer.
"""

import itertools
import traceback
import types
from collections.abc import Collection

from ...compat.torch_private import is_torch
from ...tracing import ownership, source
from ...tracing.ownership import Place
from .. import objects, syntax_search
from ..naming import Names
from ..objects import Edge
from . import holder_causes as causes
from .holder import Holder
from .snapshot import LONG, Snapshot

_CHAIN_DEPTH = 40  # No ordinary data is nested so deeply.


def recognise_an_optimizer(holder: Holder, snapshot: Snapshot, branch: int) -> None:
    """If the branch is an optimizer's state, has its parameters watched in place of that."""
    above = snapshot.links[branch][0]
    optimizer, state = snapshot.branches[above], snapshot.branches[branch]
    if not (is_torch(type(optimizer), "optim.Optimizer") and objects.is_container(state)):
        return
    attributes = objects.attributes(optimizer)
    if attributes.get("state") is state:
        groups = snapshot.route(above).then(Edge("attribute", "param_groups"))
        count = min(len(attributes.get("param_groups", ())), LONG)
        each = (groups.then(Edge("item", index)) for index in range(count))
        holder.location.parts = [groups, *(group.then(Edge("item", "params")) for group in each)]
        holder.recognised = causes.OptimizerState(parameters=objects.length(state))


def recognise_a_chain(
    holder: Holder, kinds: Collection[type], snapshot: Snapshot, names: Names
) -> Holder:
    """Returns the holder to report in place of this one. `kinds` are those of its new objects."""
    head = holder.find()
    if issubclass(type(head), BaseException) and types.TracebackType in kinds:
        holder.recognised, holder.place = causes.Traceback(), _raised_at(head)
        return holder
    if "_tee_dataobject" in (holder.contents.specimen.type, *(kind.__name__ for kind in kinds)):
        holder.name = holder.name or "itertools.tee"  # Its path may be too long to show.
        holder.recognised, holder.place = causes.Tee(), syntax_search.line_that_calls("tee")
        return holder
    branch = snapshot.branch_of(head)
    if not branch or snapshot.depth_below[branch] < _CHAIN_DEPTH:
        return holder
    if holder.location.route.identity and objects.is_container(head):
        # The container only follows: the cause is the variable that has the newest link.
        for _, item in objects.items(head, last=1):
            head, holder = item, _variable_that_has(item, holder, snapshot, names)
    holder.recognised = causes.Chain(link_type=type(head).__name__)
    if attribute := _linking_attribute(type(head), snapshot):
        holder.place = syntax_search.line_that_links(attribute, type(head).__module__)
    return holder


def _variable_that_has(link: object, holder: Holder, snapshot: Snapshot, names: Names) -> Holder:
    """Returns a holder with the same gain for a variable that has the link, or else `holder`."""
    for way in (snapshot.aliases.get(id(link)), snapshot.links[snapshot.branch_of(link)]):
        if way and way[1].is_variable:
            path, _ = names.path(snapshot.way_back(*way))
            variable = Holder.at(snapshot, *way, path)
            variable.gain = holder.gain
            return variable
    return holder


def _linking_attribute(kind: type, snapshot: Snapshot) -> str | None:
    """Returns the attribute by which an object of this class leads on to a long chain."""
    for (parent, edge), depth in zip(snapshot.links, snapshot.depth_below, strict=True):
        is_deep = depth >= _CHAIN_DEPTH
        if is_deep and edge.kind == "attribute" and type(snapshot.branches[parent]) is kind:
            return str(edge.key)
    return None


def _raised_at(error: BaseException) -> Place | None:
    entries = itertools.islice(traceback.walk_tb(error.__traceback__), _CHAIN_DEPTH)
    places = ((frame.f_code.co_filename, line) for frame, line in entries)
    users = (place for place in places if ownership.is_user_file(place[0]))
    return next((place for place in users if "raise " in source.line(*place)), None)
