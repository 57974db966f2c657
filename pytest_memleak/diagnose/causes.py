"""What the searches find, as plain values that refer to none of the user's objects.

Each kind of cause is a subclass of `Cause`, and stands beside the search that finds it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..recording import Exemption
from ..support import codec, text
from ..support.unpatched import json
from ..tracing import source
from ..tracing.ownership import Place

_classes: dict[str, type[Cause]] = {}  # by name, to read causes back from JSON


@dataclass(frozen=True)
class LongLived:
    """A library's object that a leaking line uses at every step, and that may own the memory."""

    variable: str
    type_name: str
    frees: float | None = None  # the bytes that deleting it freed in a copy, if it is the owner


@dataclass(frozen=True)
class Call:
    """The call of foreign code that keeps the memory, out of those on one line."""

    name: str | None  # None if it is one of several calls of the same package
    package: str | None = None  # None for an extension that was not installed
    version: str | None = None
    function: str = ""  # the compiled one
    times: float | None = None  # a step
    closer: str = ""  # a method such as "Writer.close", of what it is given or returns
    long_lived: LongLived | None = None


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One cause of growth. A subclass gives its `kind`, its `description` and its `advice`."""

    kind: ClassVar[str]  # as a report has it

    place: Place | None = None
    rate: float | None = None  # the bytes a step that it accounts for, if they are known
    holder: str | None = None  # the name of what keeps the memory, as `allow` takes it
    explains_all: bool = False  # it accounts for the whole leak, though its bytes are unknown
    worker: int | None = None  # the DataLoader worker in which it was found
    made_at: Place | None = None  # where what it keeps was made
    call: Call | None = None

    def __init_subclass__(cls) -> None:
        _classes[cls.__name__] = cls

    def description(self) -> str:
        """Returns what is kept and how much, as a sentence without its full stop."""
        raise NotImplementedError

    def advice(self) -> str:
        """Returns what the user can do about it."""
        raise NotImplementedError

    def kept_by_a_library(self) -> str:
        """Returns what its call keeps, if that may be the library's fault and not the user's."""
        return ""

    def first_remedy(self) -> str:
        """Returns what to try before the library is blamed."""
        call = self.call or Call(None)
        if call.closer:
            return f"Call `{call.closer}()` when you are done with each one, or make only one."
        if owner := call.long_lived:
            return (
                f"`{owner.variable}` may own it, so see whether a new {owner.type_name} frees it."
            )
        return ""

    def exemption(self, leak_rate: float) -> Exemption:
        """Returns what would be subtracted from the samples if this cause were accepted."""
        return Exemption(self.name, self.rate or (leak_rate if self.explains_all else 0))

    @property
    def source_line(self) -> str:
        return source.line(*self.place) if self.place else ""

    @property
    def name(self) -> str:
        """The text that the patterns of `allow` are matched against."""
        return self.holder or self.source_line

    @property
    def per_step(self) -> str:
        return f"{text.size(self.rate or 0)} a step"


@dataclass(frozen=True)
class Bound:
    """Where a holder's growth would end."""

    size: float  # bytes
    step: int  # counted from the start of the diagnosis
    limit: str  # as in "`maxlen=100`"
    frees_memory: bool | None = None  # once it is full; None if that has not been shown either way
    shown_in_a_copy: bool = False  # running on to the limit would be better evidence


@dataclass(frozen=True, kw_only=True)
class HeldGrowth(Cause):
    """Growth that an object is seen to keep. Its rate is None if Python cannot weigh it."""

    bound: Bound | None = None
    belongs_to_a_test_tool: bool = False


@dataclass(frozen=True)
class Specimen:
    """Plain facts about one object, which still stand when it has died."""

    type: str
    shape: str = ""  # this and the rest are for tensors and arrays
    dtype: str = ""
    device: str = ""
    is_sparse: bool = False
    pinned_bytes: int = 0  # of the much larger storage of which it is a view
    is_shared: bool = False
    has_graph: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.type == "tensor"

    @property
    def is_a_number(self) -> bool:
        return self.is_tensor and self.shape == "[]"

    def details(self) -> str:
        details = [detail for detail in (self.shape, self.dtype, self.device) if detail]
        if self.is_sparse:
            details.append("sparse")
        if self.pinned_bytes:
            details.append(f"a view that pins {text.size(self.pinned_bytes)}")
        if self.is_shared:
            details.append("in shared memory")
        if self.has_graph:
            details.append("with its autograd graph")
        return ", ".join(details)

    def noun(self) -> str:
        details = self.details()
        return f"{self.type} ({details})" if details else f"{self.type} object"

    def one(self) -> str:
        """Returns the noun with its article."""
        noun = self.noun()
        return f"{'an' if noun[0].lower() in 'aeio' or noun.startswith('nd') else 'a'} {noun}"


def to_json(causes: Iterable[Cause]) -> bytes:
    return json.dumps([(type(cause).__name__, codec.encode(cause)) for cause in causes]).encode()


def from_json(data: bytes) -> list[Cause]:
    entries = codec.decode(list[tuple[str, Any]], json.loads(data))
    return [codec.decode(_classes[name], fields) for name, fields in entries]
