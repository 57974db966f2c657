"""Recognise a holder whose objects each refer to the one before, and find what links them."""

import itertools
import linecache
import traceback
import types
from dataclasses import replace

from . import objects, source, tracing
from .case import Place
from .holder import Holder
from .snapshot import Snapshot

_DEPTH = 40


def recognise(holder: Holder, last: Snapshot, where: dict[int, int], depths: list[int]) -> Holder:
    """`where` gives each object's branch, and `depths` how deep each branch is."""
    head = holder.value
    if issubclass(type(head), BaseException) and types.TracebackType in holder.kinds:
        return replace(holder, cause="traceback", place=_raised_at(head))
    top = where.get(id(head), 0)
    if not top or depths[top] < _DEPTH:
        return holder
    if holder.edge is None and objects.container_base(type(head)):
        # The container only follows: the cause is the variable that has the newest link.
        for _, head in objects.items(holder.owner, 0, 1):
            names = [last.links[where.get(id(head), 0)], last.aliases.get(id(head))]
            for parent, edge in filter(None, names):
                if edge.kind in ("name", "attribute"):
                    owner, name = last.branches[parent], last.path(parent, edge)
                    holder = replace(holder, name=name, owner=owner, edge=edge)
                    holder.slots = [(owner, edge)]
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


def _raised_at(error: BaseException) -> Place | None:
    entries = itertools.islice(traceback.walk_tb(error.__traceback__), _DEPTH)
    places = ((frame.f_code.co_filename, line) for frame, line in entries)
    users = (place for place in places if tracing.is_user_file(place[0]))
    return next((place for place in users if "raise " in linecache.getline(*place)), None)
