"""Counts a step at each mark that `--step` has added, with or without torch.compile around it."""

import ast
import builtins
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..compat import frames
from ..compat.torch_private import never_compile, without_compiler

# These are the names of two builtins, for a pass over a line and for a call of a function.
PASS, CALL = "__memleak_pass__", "__memleak_call__"


def statement(name: str) -> ast.stmt:
    """Returns the code to add. It does nothing in a Python that the function is sent to."""
    added = ast.parse(f"try: {name}\nexcept NameError: pass\nelse: {name}()").body[0]
    for node in ast.walk(added):
        for position in node._attributes:
            delattr(node, position)
    return added


class StepMarks:
    """Provides the builtins that the marks call, and passes each step on to `tick`."""

    def __init__(self, step_is: str, tick: Callable[[str], None]) -> None:
        self.step_is, self._tick = step_is, tick
        self._in_compiled_call: set[int] = set()  # the threads that are
        self._install(is_compiling=lambda: False)

    def hook_torch(self, torch: Any, tick: Callable[[str], None]) -> None:
        """The compiler traces a mark away, so a compiled function is counted from outside."""
        self._tick = tick
        self._install(torch.compiler.is_compiling)
        compile_ = torch.compile

        @functools.wraps(compile_)
        def compile_and_count(model: Any = None, **options: Any) -> Any:
            compiled = compile_(model, **options)
            if CALL not in _names_in(model, torch.nn.Module):
                return compiled
            if isinstance(compiled, torch.nn.Module):
                compiled.forward = self._counted(compiled.forward)
                return compiled
            return self._counted(compiled)

        torch.compile = compile_and_count

    def _install(self, is_compiling: Callable[[], bool]) -> None:
        count_pass = without_compiler(self._count_pass)
        count_call = without_compiler(self._count_call)

        def on_pass() -> None:
            if not is_compiling():
                count_pass()

        def on_call() -> None:
            if not is_compiling():
                count_call(sys._getframe(1))

        for name, mark in ((PASS, on_pass), (CALL, on_call)):
            never_compile(mark)
            vars(builtins)[name] = mark

    def _count_pass(self) -> None:
        self._tick(self.step_is)

    def _count_call(self, frame: FrameType) -> None:
        recurses = any(outer.f_code is frame.f_code for outer in frames.stack(frame.f_back))
        if not (recurses or threading.get_ident() in self._in_compiled_call):
            self._tick(self.step_is)

    def _counted(self, compiled: Any) -> Any:
        count, inside = without_compiler(self._count_pass), self._in_compiled_call
        is_compiling = sys.modules["torch"].compiler.is_compiling

        @functools.wraps(compiled)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            if is_compiling() or threading.get_ident() in inside:
                return compiled(*arguments, **keywords)
            count()
            inside.add(threading.get_ident())  # Where the compiler gives up, the mark runs too.
            try:
                return compiled(*arguments, **keywords)
            finally:
                inside.discard(threading.get_ident())

        never_compile(counted)
        return counted


def _names_in(model: Any, module_class: type) -> tuple[str, ...]:
    """Returns the global names in the function that a call of `model` comes to."""
    while isinstance(model, functools.partial):
        model = model.func
    owner = getattr(model, "__self__", model)
    if isinstance(owner, module_class) and getattr(model, "__name__", "_call").startswith("_call"):
        model = owner.forward  # type: ignore[attr-defined]
    code = getattr(inspect.unwrap(model), "__code__", None) if callable(model) else None
    return code.co_names if code else ()
