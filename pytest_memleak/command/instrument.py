"""Count the passes over a line or the calls of a function, as `--step` asks.

A call is added to the file's syntax tree as it is compiled. Unlike a tracer, that slows nothing
else, and leaves tracing to debuggers and to our own diagnosis. No changed code is cached.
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
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..support.errors import MemleakError
from ..support.unpatched import os, read_bytes
from . import faults, marks

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric", "srun", "mpirun", "env", "uv")
# These compile a function from its bytecode or its source, and would choke on our call or drop it.
_COMPILERS = re.compile(r"n?jit|(gu)?vectorize|cfunc|stencil|script")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Target(NamedTuple):
    home: str  # a module, or a file or the end of its path
    spot: str  # a function, or a line

    @classmethod
    def parse(cls, said: str) -> "Target":
        home, _, spot = said.rpartition(":")
        named = all(part.isidentifier() for part in spot.split("."))
        if home.endswith(".py") and (named or re.fullmatch(r"[1-9][0-9]*", spot)):
            return cls(os.path.normpath(home), spot)
        if named and re.fullmatch(r"[\w-]+(\.\w+)*", home):
            return cls(home, spot)
        raise MemleakError(f"step must be MODULE:FUNCTION or FILE.py:LINE, not {said!r}")

    @property
    def step_is(self) -> str:
        if self.spot.isdigit():
            return f"a pass over {os.path.basename(self.home)}:{self.spot}"
        return f"a call of {self.spot}"

    def is_in(self, file: str, module: str) -> bool:
        if self.home.endswith(".py"):
            return os.path.realpath(file).endswith(os.path.join(os.sep, self.home))
        stem = os.path.basename(file).removesuffix(".py")
        return self.home == module or (module == "__main__" and self.home == stem)


def counting(source: str | bytes, file: str, spot: str) -> CodeType:
    tree = ast.parse(source, file)
    if spot.isdigit():
        blocks = (b for node in ast.walk(tree) for _, b in ast.iter_fields(node) if type(b) is list)
        statements = [(b, s) for b in blocks for s in b if isinstance(s, ast.stmt)]
        around = [(b, s) for b, s in statements if s.lineno <= int(spot) <= (s.end_lineno or 0)]
        if not around:
            raise MemleakError(f"step names line {spot} of {file}, which has no statement")
        block, statement = around[-1]  # the innermost
        if isinstance(statement, ast.For | ast.AsyncFor | ast.While):
            block, statement = statement.body, statement.body[0]  # passed once each time round
        if not isinstance(statement, _FUNCTIONS):
            added = ast.copy_location(marks.statement(marks.PASS), statement)
            block.insert(block.index(statement), added)
    else:
        statement = _definition(tree, spot, file)
    _refuse_compiled(tree, statement, file)
    if isinstance(statement, _FUNCTIONS):
        # At its start: torch.compile could not break its graph inside a `try` around the body.
        first = int(ast.get_docstring(statement) is not None)
        place = statement.body[min(first, len(statement.body) - 1)]
        statement.body.insert(first, ast.copy_location(marks.statement(marks.CALL), place))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _refuse_compiled(tree: ast.AST, statement: ast.stmt, file: str) -> None:
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    for function in (f for f in functions if f.lineno <= statement.lineno <= (f.end_lineno or 0)):
        for name in (ast.unparse(getattr(d, "func", d)) for d in function.decorator_list):
            if _COMPILERS.fullmatch(name.rpartition(".")[2]) and not name.startswith(
                ("np.", "numpy.")
            ):
                raise MemleakError(
                    f"step is in {function.name} of {file}, which @{name} compiles; name the "
                    "function or the line that calls it"
                )


def _definition(scope: Any, name: str, file: str) -> Any:
    for part in name.split("."):
        kinds = (*_FUNCTIONS, ast.ClassDef)
        nodes = itertools.islice(ast.walk(scope), 1, None)
        found = [node for node in nodes if isinstance(node, kinds) and node.name == part]
        if not found:
            break
        *_, scope = (node for node in found if node.col_offset == found[0].col_offset)
    if not found or not isinstance(scope, _FUNCTIONS):
        raise MemleakError(f"step names the function {name}, which {file} does not define")
    return scope


def count(target: Target, folder: str) -> None:
    """Adds the marks to the target's code, whichever way that is loaded."""
    compiled = []

    def changed(file: str, module: str) -> CodeType | None:
        if target.is_in(file, module):
            try:
                compiled.append(counting(read_bytes(file), file, target.spot))
                return compiled[-1]
            except MemleakError as error:
                if module == "__main__" or target.home.endswith(".py"):
                    faults.post(folder, error)
            except (SyntaxError, OSError):  # which Python is about to report
                pass
        return None

    def wrap_if_defined_elsewhere(module: ModuleType) -> None:
        """A function that the module imports, or a compiled one."""
        with faults.kept_from_the_job(folder):
            *path, name = target.spot.split(".")
            if not compiled:
                owner = functools.reduce(getattr, path, module)
                function = inspect.unwrap(getattr(owner, name))
                if isinstance(function := getattr(function, "__func__", function), FunctionType):
                    function.__code__ = _counting_code(function)
                elif inspect.isbuiltin(getattr(owner, name)):
                    setattr(owner, name, _marked(getattr(owner, name)))
                else:
                    raise MemleakError(f"step names {target.spot}, which is no function")

    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    loader.get_code = lambda self, name: changed(self.path, name) or get_code(self, name)
    # multiprocessing runs the main script again through runpy.
    vars(runpy)["compile"] = lambda *given, **named: (
        changed(given[1], "__main__") or compile(*given, **named)
    )
    if sys.argv and os.path.isfile(sys.argv[0]) and target.is_in(sys.argv[0], "__main__"):
        _replace_main(changed)
    elif not target.home.endswith(".py") and target.home != "__main__":
        after_import(target.home, wrap_if_defined_elsewhere)


def _counting_code(function: FunctionType) -> CodeType:
    old, name = function.__code__, function.__qualname__.replace(".<locals>", "")
    codes = [counting(read_bytes(old.co_filename), old.co_filename, name)]
    for code in codes:
        codes += (part for part in code.co_consts if isinstance(part, CodeType))
    place = operator.attrgetter("co_name", "co_firstlineno")
    return next(code for code in codes if place(code) == place(old))


def _marked(function: Any) -> Any:
    @functools.wraps(function)
    def marked(*arguments: Any, **keywords: Any) -> Any:
        vars(builtins)[marks.CALL]()
        return function(*arguments, **keywords)

    return marked


def _replace_main(changed: Callable[[str, str], CodeType | None]) -> None:
    """Python compiles its script in C. So as that begins to run, ours runs in its place."""

    def begins(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_globals is vars(sys.modules["__main__"]):
            sys.setprofile(None)
            if code := changed(frame.f_code.co_filename, "__main__"):
                sys.call_tracing(exec, (code, frame.f_globals))
                raise SystemExit

    sys.setprofile(begins)


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    """Without importing it."""

    class Finder:
        def find_spec(self, wanted: str, path: object, target: object = None) -> Any:
            later = itertools.dropwhile(lambda other: other is not self, sys.meta_path)
            others = (f for f in later if f is not self and hasattr(f, "find_spec"))
            specs: Any = (f.find_spec(wanted, path, target) for f in others)  # type: ignore[arg-type]
            spec = next(filter(None, specs), None) if wanted == name else None
            if spec and spec.loader:
                spec.loader = Loader(spec.loader)
            return spec

    class Loader:
        def __init__(self, real: Any) -> None:
            self._real = real

        def __getattr__(self, attribute: str) -> Any:
            return getattr(self._real, attribute)

        def exec_module(self, module: Any) -> None:
            module.__loader__ = module.__spec__.loader = self._real
            self._real.exec_module(module)
            if finder in sys.meta_path:
                sys.meta_path.remove(finder)
                module.__spec__._initializing = False  # as importlib is about to say
                then(module)

    finder: Any = Finder()
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)


def script_name(command: Sequence[str]) -> str:
    """What a command runs, without any of that program's arguments, which may be secrets."""
    program, *words = command
    program = os.path.basename(program)
    options = [*itertools.takewhile(lambda word: word.startswith("-"), words)]
    first, *rest = words[len(options) :] or [""]
    if options[-1:] != ["-m"] or not first.startswith("torch."):
        if re.fullmatch(r"python[\d.]*(\.exe)?|(ba|z)?sh", program):
            named = options[-1:] == ["-m"] or os.path.isfile(first)
            return os.path.basename(first) if named else program
        if program not in _LAUNCHERS:
            return program
    scripts = (word for word in (first, *rest) if word.endswith((".py", ".sh")))
    return os.path.basename(next(filter(os.path.isfile, scripts), program))
