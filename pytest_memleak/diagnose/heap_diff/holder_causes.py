"""The kinds of growth that an object is seen to keep, and what a report says of each."""

import enum
from dataclasses import dataclass

from ...support import text
from ..causes import HeldGrowth, Specimen


class Feeding(enum.Enum):
    """What is known of the way in which a container is fed."""

    PLAIN = enum.auto()
    ITEMS_GET_LARGER = enum.auto()
    BY_ANOTHER_THREAD = enum.auto()
    THROUGH_A_LIBRARY = enum.auto()


_ADVICE_BY_FEEDING = {
    Feeding.ITEMS_GET_LARGER: "Its length stays the same, and its items get larger: see what goes "
    "into them.",
    Feeding.BY_ANOTHER_THREAD: "It grew only while other threads ran. If one of them fills it "
    "faster than it is read, make that thread wait, as a bounded queue or a semaphore does.",
    Feeding.THROUGH_A_LIBRARY: "This line feeds it: do it once, outside the step, or release what "
    "it returns.",
}


@dataclass(frozen=True, kw_only=True)
class Container(HeldGrowth):
    """A container or any other object that keeps more and more."""

    kind = "container"

    type_name: str
    items: int | None  # None if it is no list, dict, set or the like
    is_dict: bool = False
    example: Specimen | None = None  # the heaviest of its new objects
    example_is_nested: bool = False  # The example is no item, but a part of one.
    feeding: Feeding = Feeding.PLAIN
    library_class: str | None = None  # that has it as a private part

    def description(self) -> str:
        return f"`{self.holder}` {self.contents()}, and gains {self.per_step}"

    def contents(self) -> str:
        if self.items is None:
            contents, joint = f"is a {self.type_name}", " that holds"
        else:
            contents = f"holds {text.plural(self.items, 'item')}"
            joint = ", with such things as" if self.example_is_nested else ", such as"
        if self.example:
            contents += f"{joint} {self.example.one()}"
        return contents

    def advice(self) -> str:
        if self.example and (advice := _advice_on_a_tensor(self.example)):
            return advice
        if self.feeding is not Feeding.PLAIN:
            return _ADVICE_BY_FEEDING[self.feeding]
        if self.library_class:
            return (
                f"The {self.library_class} object keeps these by itself: use it in a way that does "
                "not, or make a new one now and then."
            )
        if self.is_dict or "cache" in f"{self.holder}{self.source_line}".lower():
            return (
                "Bound the cache, as with functools.lru_cache(maxsize=...), or evict old entries."
            )
        return "Clear it each epoch, bound it with deque(maxlen=...), or keep a running figure."

    def kept_by_a_library(self) -> str:
        """What torch's calls keep is the user's own model, and what a tensor keeps comes first."""
        is_plain = self.feeding in (Feeding.PLAIN, Feeding.THROUGH_A_LIBRARY)
        has_advice = self.example and _advice_on_a_tensor(self.example)
        if not is_plain or has_advice or (self.call and self.call.package == "torch"):
            return ""
        is_the_librarys = self.feeding is Feeding.THROUGH_A_LIBRARY
        return f"items in {self.holder if is_the_librarys else f'a {self.type_name}'}"

    def first_remedy(self) -> str:
        if self.feeding is Feeding.THROUGH_A_LIBRARY:
            return "Make this call once, outside the step, or release what it returns."
        return "Reset or empty the object that has it now and then, or make a new one."


def _advice_on_a_tensor(tensor: Specimen) -> str | None:
    """Returns advice if a kept tensor keeps more than its own numbers."""
    if tensor.has_graph:
        return "Store `.item()` or `.detach()`, or run under torch.no_grad(); and clear it."
    if tensor.pinned_bytes:
        return "Store a `.clone()`, which lets go of the storage behind the view."
    if tensor.is_shared:
        return "A worker's batch holds shared memory and a descriptor: keep less, as a `.clone()`."
    return None


@dataclass(frozen=True, kw_only=True)
class OpaqueItems(HeldGrowth):
    """A container that gains objects of a compiled type, whose weight is unknown."""

    kind = "container"

    example: Specimen

    def description(self) -> str:
        return (
            f"`{self.holder}` keeps gaining {self.example.noun()}s, whose native memory Python "
            "cannot weigh"
        )

    def advice(self) -> str:
        return "Let each go once it has been used."


@dataclass(frozen=True, kw_only=True)
class LibraryCache(HeldGrowth):
    """An `lru_cache` on a library's function."""

    kind = "cache"

    items: int
    maxsize: int | None

    def description(self) -> str:
        gain = f"gains {self.per_step}" if self.rate else "Python cannot weigh their native memory"
        return (
            f"`{self.holder}` holds {text.plural(self.items, 'item')} in a cache with "
            f"maxsize={self.maxsize}, and {gain}"
        )

    def advice(self) -> str:
        return (
            f"Call `{self.holder}.cache_clear()` now and then, or reuse the objects that the "
            "function is given, so that it finds them in its cache."
        )


@dataclass(frozen=True, kw_only=True)
class Tee(HeldGrowth):
    """The items that `itertools.tee` keeps for a branch that has not read them."""

    kind = "tee"

    def description(self) -> str:
        return (
            "itertools.tee keeps each item until every branch has read it, and one branch does "
            f"not keep up: {self.per_step}"
        )

    def advice(self) -> str:
        return "Delete the branch that you do not read, or read all branches at the same pace."


@dataclass(frozen=True, kw_only=True)
class Chain(HeldGrowth):
    """Objects of which each refers to the one before."""

    kind = "chain"

    link_type: str

    def description(self) -> str:
        return (
            f"`{self.holder}` leads to a chain in which each {self.link_type} keeps the one "
            f"before, and gains {self.per_step}"
        )

    def advice(self) -> str:
        return "Cut the link to objects that you are done with."


@dataclass(frozen=True, kw_only=True)
class OptimizerState(HeldGrowth):
    """An optimizer that keeps the state of parameters which have been replaced."""

    kind = "optimizer"

    parameters: int

    def description(self) -> str:
        return (
            f"`{self.holder}` has state for {self.parameters:,} parameters, as this line brings "
            f"ever new ones, and gains {self.per_step}"
        )

    def advice(self) -> str:
        return "Update the parameter in place, or delete the old one from the optimizer's `state`."


@dataclass(frozen=True, kw_only=True)
class Graph(HeldGrowth):
    """A tensor whose autograd graph reaches back through all steps."""

    kind = "graph"

    nodes: float  # a step
    hangs_from_grad: bool = False
    added_name: str | None = None  # the variable that the line adds to a sum

    def description(self) -> str:
        return (
            f"`{self.holder}` holds an autograd graph that gains {text.number(self.nodes)} nodes "
            "a step"
        )

    def advice(self) -> str:
        if self.hangs_from_grad:
            return "It hangs from `.grad`: set that to None each step, or use torch.autograd.grad."
        if self.added_name:
            return f"Add `{self.added_name}.item()` or `{self.added_name}.detach()` instead."
        return "Keep its `.detach()` or `.item()`, or use torch.no_grad() if nothing is trained."


@dataclass(frozen=True, kw_only=True)
class GrowingTensor(HeldGrowth):
    """One tensor or array that is replaced by ever longer ones."""

    kind = "growing-tensor"

    tensor: Specimen

    def description(self) -> str:
        return (
            f"`{self.holder}` is one {self.tensor.noun()} that gets longer and gains "
            f"{self.per_step}"
        )

    def advice(self) -> str:
        return "Keep a running total or a window of fixed length, or reset it each epoch."


@dataclass(frozen=True, kw_only=True)
class Buffer(HeldGrowth):
    """A bytearray, a BytesIO or the like that is only ever written to."""

    kind = "buffer"

    type_name: str

    def description(self) -> str:
        return f"`{self.holder}` is a {self.type_name} that gains {self.per_step}"

    def advice(self) -> str:
        return "Empty it before you write again, or write to a file."


@dataclass(frozen=True, kw_only=True)
class Tasks(HeldGrowth):
    """A container that gains asyncio tasks."""

    kind = "tasks"

    def description(self) -> str:
        return (
            f"`{self.holder}` keeps gaining asyncio tasks, with all that they refer to: "
            f"{self.per_step}"
        )

    def advice(self) -> str:
        return (
            "Await each task, as with gather or a TaskGroup, or cancel it, and keep none that is "
            "done."
        )


@dataclass(frozen=True, kw_only=True)
class Traceback(HeldGrowth):
    """One exception that is raised again and again."""

    kind = "traceback"

    def description(self) -> str:
        return (
            f"`{self.holder}` is an exception whose traceback keeps gaining frames, with their "
            f"variables: {self.per_step}"
        )

    def advice(self) -> str:
        return "Raise a new exception each time, or raise `error.with_traceback(None)`."


@dataclass(frozen=True, kw_only=True)
class Hooks(HeldGrowth):
    """A table of hooks that are registered and never removed."""

    kind = "hooks"

    hooks: int

    def description(self) -> str:
        return (
            f"`{self.holder}` holds {self.hooks:,} hooks, with all that they refer to, and gains "
            f"{self.per_step}"
        )

    def advice(self) -> str:
        return "Register the hook once, or call `.remove()` on the handle that you get."
