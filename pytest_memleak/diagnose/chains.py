"""Recognise a holder whose objects each refer to the one before, and find what links them."""

import itertools
import linecache
import traceback
import types
from collections.abc import Collection
from dataclasses import replace

from ..support.debug import suppressed
from ..tracing import ownership
from ..tracing.ownership import Place
from . import objects, source
from .holder import Holder
from .naming import Names
from .snapshot import Snapshot

_DEPTH = 40


def recognise(
    holder: Holder, kinds: Collection[type], last: Snapshot, depths: list[int], names: Names
) -> Holder:
    """`kinds` are those of its new objects, and `depths` says how deep each branch is."""
    head = container = holder.route.find()
    if issubclass(type(head), BaseException) and types.TracebackType in kinds:
        return replace(holder, cause="traceback", place=_raised_at(head))
    top = _branch_of(last, head)
    if not top or depths[top] < _DEPTH:
        return holder
    if holder.route.identity and objects.container_base(type(container)):
        # The container only follows: the cause is the variable that has the newest link.
        for _, head in objects.items(container, 0, 1):
            variables = [last.links[_branch_of(last, head)], last.aliases.get(id(head))]
            for parent, edge in filter(None, variables):
                if edge.kind in ("name", "attribute"):
                    name, _ = names.path(last.way_back(parent, edge))
                    found = Holder.at(last, parent, edge, name)
                    holder = replace(found, rate=holder.rate, example=holder.example)
    links = (
        edge.key
        for (parent, edge), depth in zip(last.links, depths, strict=True)
        if depth >= _DEPTH
        and edge.kind == "attribute"
        and type(last.branches[parent]) is type(head)
    )
    link = next(links, None)
    place = link and source.line_that_links(link, type(head).__module__)
    return replace(holder, cause="chain", link=type(head).__name__, place=place)


def _branch_of(snapshot: Snapshot, value: object) -> int:
    """Returns 0, which stands for no branch, for an object that refers to no other."""
    with suppressed(ValueError):
        return snapshot.ids.index(id(value))
    return 0


def _raised_at(error: BaseException) -> Place | None:
    entries = itertools.islice(traceback.walk_tb(error.__traceback__), _DEPTH)
    places = ((frame.f_code.co_filename, line) for frame, line in entries)
    users = (place for place in places if ownership.is_user_file(place[0]))
    return next((place for place in users if "raise " in linecache.getline(*place)), None)
