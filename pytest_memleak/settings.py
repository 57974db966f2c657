"""Validates and merges the settings of one measurement."""

import ast
import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

from .support.debug import suppressed
from .support.errors import MemleakError
from .support.gpu_models import GpuChoice
from .support.keywords import KEYWORDS

MB = 10**6
MAX_LOCAL_RANKS = 256
MOST_STEPS = 10**8
_MOST_TOTAL_STEPS = 10**15
FEWEST_STEPS = 4
DEFAULT_MIN_STEPS = 256
DEFAULT_MAX_STEPS = 10_000
PERIODS_COVERED = 3
_NEED_FRESH_PROCESSES = ("ranks", "simulate")

CHECKS = (
    "allow-unused",
    "baseline-differs",
    "copy-on-write",
    "device-not-measured",
    "epoch-not-covered",
    "event-not-covered",
    "foreign-gpu",
    "group-unused",
    "grows-within-epoch",
    "made-up-values",
    "marker-unused",
    "rank-imbalance",
    "same-batches",
    "shared-gpu",
)


def _suggest(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def _text(value: object) -> str:
    return str(value).strip().strip("'\"")


def _number(value: object, *, zero: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise MemleakError("must be a number")
    try:
        number = float(_text(value).removeprefix("math.") if isinstance(value, str) else value)
    except (ValueError, OverflowError):
        raise MemleakError("must be a number") from None
    if math.isnan(number):
        raise MemleakError("must be a number, not NaN")
    if number < 0 or (number == 0 and not zero):
        raise MemleakError("must not be negative" if zero else "must be more than 0")
    return number


def _share(value: object) -> float:
    if isinstance(value, str) and _text(value).endswith("%"):
        return _number(_text(value)[:-1]) / 100
    return _number(value)


def _count(value: object, *, least: int, most: int = MOST_STEPS) -> int:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", _text(value)):
        digits = re.sub(r"\D", "", value)
        raise MemleakError(
            f"is ambiguous, as the mark may be a decimal one; if you mean {digits}, write that"
        )
    number = _number(value)
    if number > most:
        raise MemleakError(f"must be at most {most:,}")
    if number != int(number):
        raise MemleakError("must be a whole number")
    if number < least:
        too_few = ": that is too few steps to fit a trend" if least == FEWEST_STEPS else ""
        raise MemleakError(f"must be at least {least}{too_few}")
    return int(number)


def _flag(value: object) -> bool:
    text = _text(value).lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise MemleakError("must be true or false")
    return text in ("true", "yes", "on", "1")


def _words(value: object) -> tuple[str, ...]:
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(map(_text, value))
    return tuple(re.findall(r"[^\s,\[\]'\"]+", str(value)))


def _device(value: object) -> str | tuple[str, ...]:
    names = _words(value)
    single = len(names) == 1 and not isinstance(value, list | tuple)
    pattern = r"auto|cpu|cuda|cuda:\d+" if single else r"cpu|cuda:\d+"
    if not names or not all(re.fullmatch(pattern, name) for name in names):
        raise MemleakError("must be 'auto', 'cpu', 'cuda', or a list such as ['cuda:0', 'cuda:1']")
    return names[0] if single else names


def _backend(value: object) -> str:
    if _text(value) not in ("gloo", "nccl"):
        raise MemleakError("must be 'gloo' or 'nccl'")
    return _text(value)


def _gpu(value: object) -> str:
    return str(GpuChoice.parse(_text(value)))


def _checks(value: object) -> tuple[str, ...]:
    names = [name.replace("_", "-") for name in _words(value)]
    for name in names:
        if name not in CHECKS:
            raise MemleakError(f"names no health check; {_suggest(name, CHECKS)}")
    return tuple(sorted(names))


def _checks_or_all(value: object) -> tuple[str, ...]:
    return ("all",) if _words(value) == ("all",) else _checks(value)


def _patterns(value: object) -> tuple[str, ...]:
    """Takes one pattern, a list, or a list as text. A pattern may have any character in it."""
    if isinstance(value, str):
        text = value.strip()
        with suppressed(ValueError, SyntaxError):
            value = ast.literal_eval(text) if text.startswith(("[", "'", '"')) else value
    given = value.split("\n") if isinstance(value, str) else value
    if not isinstance(given, list | tuple | set | frozenset) or not all(
        isinstance(pattern, str) for pattern in given
    ):
        raise MemleakError("must be a pattern such as 'vendor.cache*', or a list of them")
    return tuple(sorted({pattern.strip() for pattern in given} - {""}))


@dataclass(frozen=True)
class Settings:
    """Validated settings. `None` stands for "adaptive" or "no limit". Each has its parser."""

    max_mb_per_1k: Annotated[float, _number] = 5.0
    max_host_mb_per_1k: Annotated[float | None, _number] = None
    max_cuda_mb_per_1k: Annotated[float | None, _number] = None
    max_peak_host_mb: Annotated[float | None, _number] = None
    max_peak_cuda_mb: Annotated[float | None, _number] = None
    steps: Annotated[int | None, partial(_count, least=FEWEST_STEPS)] = None
    warmup: Annotated[int | None, partial(_count, least=0)] = None
    min_steps: Annotated[int | None, partial(_count, least=FEWEST_STEPS)] = None
    max_steps: Annotated[int | None, partial(_count, least=FEWEST_STEPS)] = None
    period: Annotated[int | None, partial(_count, least=1)] = None
    max_seconds: Annotated[float, _number] = 60.0
    isolate: Annotated[bool, _flag] = True
    ranks: Annotated[int | None, partial(_count, least=1)] = None
    device: Annotated[str | tuple[str, ...], _device] = "auto"
    backend: Annotated[str | None, _backend] = None
    timeout: Annotated[float, partial(_number, zero=False)] = 300.0
    diagnose_seconds: Annotated[float, _number] = 30.0
    ignore: Annotated[tuple[str, ...], _checks] = ()
    look_ahead: Annotated[bool, _flag] = True
    max_bounded_mb: Annotated[float, _number] = 1000.0
    allow: Annotated[tuple[str, ...], _patterns] = ()
    fail_on: Annotated[tuple[str, ...], _checks_or_all] = ()
    compare: Annotated[bool, _flag] = True
    rate_tolerance: Annotated[float, _share] = 0.1
    peak_tolerance: Annotated[float, _share] = 0.1
    rate_floor_mb_per_1k: Annotated[float, _number] = 1.0
    peak_floor_mb: Annotated[float, _number] = 10.0
    host_limit_mb: Annotated[float | None, partial(_number, zero=False)] = None
    total_steps: Annotated[int | None, partial(_count, least=1, most=_MOST_TOTAL_STEPS)] = None
    simulate: Annotated[str | None, _gpu] = None

    def fails_on(self, check: str) -> bool:
        return check not in self.ignore and not {check, "all"}.isdisjoint(self.fail_on)

    @property
    def host_budget(self) -> float:
        return self.max_mb_per_1k if self.max_host_mb_per_1k is None else self.max_host_mb_per_1k

    @property
    def cuda_budget(self) -> float:
        return self.max_mb_per_1k if self.max_cuda_mb_per_1k is None else self.max_cuda_mb_per_1k

    def budget_on(self, side: str) -> float:
        """Returns the budget of "host" or "cuda" in bytes a step."""
        return (self.host_budget if side == "host" else self.cuda_budget) * MB / 1000

    @property
    def simulated_model(self) -> str | None:
        return self.simulate and GpuChoice.parse(self.simulate).model.model

    @property
    def has_a_peak_budget(self) -> bool:
        return (self.max_peak_host_mb, self.max_peak_cuda_mb) != (None, None)

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device,) if isinstance(self.device, str) else self.device

    @property
    def cuda_limit(self) -> str | None:
        """The keyword, if any, that cannot be honoured unless CUDA memory is measured."""
        for name in ("max_cuda_mb_per_1k", "max_peak_cuda_mb"):
            if getattr(self, name) not in (None, math.inf):
                return name
        return None

    def to_json(self) -> dict[str, Any]:
        """Returns plain JSON values. JSON has no infinity, so that becomes the text "inf"."""
        return {
            name: "inf" if value == math.inf else list(value) if type(value) is tuple else value
            for name, value in asdict(self).items()
        }


def parse(keywords: Mapping[str, object]) -> dict[str, Any]:
    """Validates what one marker, file or command line says. Text is read as a value."""
    layer = {}
    for name, value in keywords.items():
        if name not in KEYWORDS:
            raise MemleakError(f"unknown keyword {name!r}; {_suggest(name, KEYWORDS)}")
        unset = value is None or (isinstance(value, str) and value.strip().lower() == "none")
        (parser,) = Settings.__annotations__[name].__metadata__
        try:
            layer[name] = getattr(Settings, name) if unset else parser(value)
        except MemleakError as error:
            raise MemleakError(f"{name}={value!r} {error}") from None
    # Across layers the nearer of these wins. Within one layer they contradict each other.
    for bound in ("min_steps", "max_steps"):
        if layer.get("steps") and layer.get(bound):
            raise MemleakError(f"steps fixes the length, so {bound} cannot be set with it")
    for name in filter(layer.get, _NEED_FRESH_PROCESSES) if layer.get("isolate") is False else ():
        raise MemleakError(f"{name} starts fresh processes, so isolate=False cannot be set with it")
    return layer


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Combines parsed layers, of which a later one wins."""
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.get("steps"):
            values.update(min_steps=None, max_steps=None)
        elif layer.get("min_steps") or layer.get("max_steps"):
            values.update(steps=None)
        values.update(layer)
    if any(map(values.get, _NEED_FRESH_PROCESSES)):
        values["isolate"] = True
    settings = Settings(**values)
    for problem in _contradictions(settings):
        raise MemleakError(problem)
    return settings


def _contradictions(s: Settings) -> Iterable[str]:
    if s.min_steps and s.max_steps and s.min_steps > s.max_steps:
        yield f"min_steps={s.min_steps} is more than max_steps={s.max_steps}"
    length = s.steps or s.max_steps
    if s.period and length and length < PERIODS_COVERED * s.period:
        yield (
            f"period={s.period} needs at least {PERIODS_COVERED * s.period} steps, "
            f"but {'steps' if s.steps else 'max_steps'}={length}"
        )
    if (s.warmup or 0) + (length or PERIODS_COVERED * (s.period or 0)) > MOST_STEPS:
        yield f"warmup, steps and period together ask for more than {MOST_STEPS:,} steps"
    if s.max_peak_host_mb not in (None, math.inf) and not s.isolate:
        yield "max_peak_host_mb needs a fresh process, so isolate=False cannot be set with it"
    if not isinstance(s.device, str) and len(s.device) != (s.ranks or 1):
        yield f"device lists {len(s.device)} devices for ranks={s.ranks or 1}; give one per rank"
    for name in set(s.fail_on) & set(s.ignore):
        yield f"{name} is in both fail_on and ignore"
    if s.cuda_limit and set(s.devices) == {"cpu"}:
        yield f"{s.cuda_limit} cannot be measured with device='cpu'"
    if s.backend == "nccl" and "cpu" in s.devices:
        yield "backend='nccl' cannot run with device='cpu'"
    named = [d for d in s.devices if ":" in d]
    if s.backend == "nccl" and named and len(set(named)) < (s.ranks or 1):
        yield "backend='nccl' needs a different device for each rank; gloo can share one"
