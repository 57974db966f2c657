"""Adds a mark to the line or the function that `--step` names.

The mark is a call, which is added to the file's syntax tree as that is compiled. Unlike a tracer,
it slows nothing else, and leaves tracing to debuggers and to our own diagnosis. No changed code is
cached.
"""

import ast
import builtins
import functools
import importlib.machinery
import inspect
import itertools
import operator
import re
import runpy
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..compat.import_hook import after_import
from ..support import debug
from ..support.errors import MemleakError, from_a_signal_handler
from ..support.unpatched import os, read_bytes
from . import marks

# These decorators compile a function from its bytecode or source, and would fail on a mark.
_COMPILERS = re.compile(r"n?jit|(gu)?vectorize|cfunc|stencil|script")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Target(NamedTuple):
    """What `--step` names."""

    where: str  # a module, or a file or the end of its path
    what: str  # a function, or the number of a line

    @classmethod
    def parse(cls, option: str) -> "Target":
        where, _, what = option.rpartition(":")
        is_a_name = all(part.isidentifier() for part in what.split("."))
        if where.endswith(".py") and (is_a_name or re.fullmatch(r"[1-9][0-9]*", what)):
            return cls(os.path.normpath(where), what)
        if is_a_name and re.fullmatch(r"[\w-]+(\.\w+)*", where):
            return cls(where, what)
        raise MemleakError(f"step must be MODULE:FUNCTION or FILE.py:LINE, not {option!r}")

    @property
    def names_a_file(self) -> bool:
        return self.where.endswith(".py")

    @property
    def step_is(self) -> str:
        if self.what.isdigit():
            return f"a pass over {os.path.basename(self.where)}:{self.what}"
        return f"a call of {self.what}"

    def is_in(self, file: str, module: str) -> bool:
        if self.names_a_file:
            return os.path.realpath(file).endswith(os.path.join(os.sep, self.where))
        stem = os.path.basename(file).removesuffix(".py")
        return self.where == module or (module == "__main__" and self.where == stem)


def compile_with_a_mark(source: str | bytes, file: str, what: str) -> CodeType:
    """Compiles a file with a mark in the function, or before the line, that `what` names."""
    tree = ast.parse(source, file)
    if what.isdigit():
        block, statement = _statement_at(tree, int(what), file)
    else:
        block, statement = [], _definition(tree, what, file)
    _refuse_compiled(tree, statement, file)
    if isinstance(statement, _FUNCTIONS):
        # It goes at the start, since torch.compile could not break its graph inside a `try`.
        first = int(ast.get_docstring(statement) is not None)
        place = statement.body[min(first, len(statement.body) - 1)]
        statement.body.insert(first, ast.copy_location(marks.statement(marks.CALL), place))
    else:
        mark = ast.copy_location(marks.statement(marks.PASS), statement)
        block.insert(block.index(statement), mark)
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _statement_at(tree: ast.AST, line: int, file: str) -> tuple[list[ast.stmt], ast.stmt]:
    """Returns the innermost statement on a line, after the block that it is in."""
    blocks = (value for node in ast.walk(tree) for _, value in ast.iter_fields(node))
    around = [
        (block, statement)
        for block in blocks
        if type(block) is list
        for statement in block
        if isinstance(statement, ast.stmt) and _spans(statement, line)
    ]
    if not around:
        raise MemleakError(f"step names line {line} of {file}, which has no statement")
    block, statement = around[-1]
    if isinstance(statement, ast.For | ast.AsyncFor | ast.While):
        return statement.body, statement.body[0]  # This is passed once each time round.
    return block, statement


def _definition(scope: Any, name: str, file: str) -> ast.stmt:
    """Returns the function with a dotted name. Of several, it is the last of the outermost."""
    for part in name.split("."):
        nodes = itertools.islice(ast.walk(scope), 1, None) if scope else ()
        found = [n for n in nodes if isinstance(n, (*_FUNCTIONS, ast.ClassDef)) and n.name == part]
        outermost = [node for node in found if node.col_offset == found[0].col_offset]
        scope = outermost[-1] if outermost else None
    if not isinstance(scope, _FUNCTIONS):
        raise MemleakError(f"step names the function {name}, which {file} does not define")
    return scope


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def _refuse_compiled(tree: ast.AST, statement: ast.stmt, file: str) -> None:
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    for function in (function for function in functions if _spans(function, statement.lineno)):
        for name in (ast.unparse(getattr(d, "func", d)) for d in function.decorator_list):
            is_numpys = name.startswith(("np.", "numpy."))  # Its `vectorize` only calls.
            if _COMPILERS.fullmatch(name.rpartition(".")[2]) and not is_numpys:
                raise MemleakError(
                    f"step is in {function.name} of {file}, which @{name} compiles; name the "
                    "function or the line that calls it"
                )


def add_marks(target: Target, on_error: Callable[[Exception], None]) -> None:
    """Sees to it that the target's code has its mark, whichever way that code is loaded."""
    marker = _Marker(target, on_error)
    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    loader.get_code = lambda self, name: marker.code_of(self.path, name) or get_code(self, name)
    # multiprocessing runs the main script again through runpy.
    vars(runpy)["compile"] = lambda *given, **named: (
        marker.code_of(given[1], "__main__") or compile(*given, **named)
    )
    if sys.argv and os.path.isfile(sys.argv[0]) and target.is_in(sys.argv[0], "__main__"):
        sys.setprofile(marker.replace_main)
    elif not target.names_a_file and target.where != "__main__":
        after_import(target.where, marker.mark_an_imported_function)


class _Marker:
    """Gives the code with the mark to each of the ways in which Python loads code."""

    def __init__(self, target: Target, on_error: Callable[[Exception], None]) -> None:
        self._target, self._on_error = target, on_error
        self._has_marked = False

    def code_of(self, file: str, module: str) -> CodeType | None:
        """Returns a file's code with the mark, or None if the target is not in that file."""
        if not self._target.is_in(file, module):
            return None
        try:
            code = compile_with_a_mark(read_bytes(file), file, self._target.what)
        except MemleakError as error:
            if module == "__main__" or self._target.names_a_file:  # A module may import it.
                self._on_error(error)
            return None
        except (SyntaxError, OSError) as error:  # Python is about to report it.
            debug.log_suppressed(error)
            return None
        self._has_marked = True
        return code

    def replace_main(self, frame: FrameType, event: str, _: object) -> None:
        """Python compiles its script in C. So as that begins to run, ours runs in its place."""
        if event == "call" and frame.f_globals is vars(sys.modules["__main__"]):
            sys.setprofile(None)
            if code := self.code_of(frame.f_code.co_filename, "__main__"):
                sys.call_tracing(exec, (code, frame.f_globals))
                raise SystemExit

    def mark_an_imported_function(self, module: ModuleType) -> None:
        """Marks a function that the module has from elsewhere, or that is written in C."""
        if self._has_marked:
            return
        *path, name = self._target.what.split(".")
        try:
            _mark_attribute(functools.reduce(getattr, path, module), name, self._target.what)
        except Exception as error:
            if from_a_signal_handler(error):
                raise
            self._on_error(error)


def _mark_attribute(owner: object, name: str, full_name: str) -> None:
    value = getattr(owner, name)
    function = inspect.unwrap(value)
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        function.__code__ = _code_with_a_mark(function)
    elif inspect.isbuiltin(value):
        setattr(owner, name, _wrapped_with_a_mark(value))
    else:
        raise MemleakError(f"step names {full_name}, which is no function")


def _code_with_a_mark(function: FunctionType) -> CodeType:
    old, name = function.__code__, function.__qualname__.replace(".<locals>", "")
    codes = [compile_with_a_mark(read_bytes(old.co_filename), old.co_filename, name)]
    for code in codes:
        codes += (part for part in code.co_consts if isinstance(part, CodeType))
    place = operator.attrgetter("co_name", "co_firstlineno")
    return next(code for code in codes if place(code) == place(old))


def _wrapped_with_a_mark(function: Any) -> Any:
    @functools.wraps(function)
    def marked(*arguments: Any, **keywords: Any) -> Any:
        vars(builtins)[marks.CALL]()
        return function(*arguments, **keywords)

    return marked
