"""Counts a step that was captured into a CUDA graph each time that the graph is replayed.

A replay calls no hook. And while a graph is captured, no step is really taken, and asking CUDA for
its memory could spoil the capture.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..compat.torch_private import loaded, never_compile, without_compiler

Count = Callable[..., None]


@contextlib.contextmanager
def counting_replays(count: Count) -> Iterator[Count]:
    """Yields the function to call in place of `count`."""
    captured: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
    capturing: list[list[Any]] = []

    def count_or_note(*arguments: Any) -> None:
        __tracebackhide__ = True
        if capturing:
            capturing[-1].append(arguments)
        else:
            count(*arguments)

    def replayed(graph: Any) -> None:
        __tracebackhide__ = True
        for arguments in captured.get(graph, ()):
            count_or_note(*arguments)

    def ended(graph: Any) -> None:
        captured[graph] = capturing.pop() if capturing else []

    around: dict[str, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
        "capture_begin": (_nothing, lambda graph: capturing.append([])),
        "capture_end": (ended, _nothing),
        "replay": (_nothing, replayed),
    }
    graph_class = loaded().cuda.CUDAGraph
    with contextlib.ExitStack() as patches:
        for name, (before, after) in around.items():
            patches.callback(setattr, graph_class, name, method := getattr(graph_class, name))
            setattr(graph_class, name, _between(before, method, after))
        yield count_or_note


def _nothing(graph: Any) -> None:
    pass


def _between(before: Callable[[Any], object], method: Any, after: Callable[[Any], object]) -> Any:
    before, after = without_compiler(before), without_compiler(after)

    @functools.wraps(method)
    def call(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        before(graph)
        result = method(graph, *arguments, **keywords)
        after(graph)
        return result

    never_compile(call)
    return call
