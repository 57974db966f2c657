"""The kinds of memory and handles that are read, and those that follow from them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

Values = TypeVar("Values", float, NDArray[Any])


class SignalSpec(NamedTuple):
    kind: str
    unit: str = "bytes"  # or "count"
    exact: bool = True  # it reads what is kept, and does not creep in a process that keeps nothing
    device: int | None = None  # of CUDA; without one it is the host's

    @property
    def name(self) -> str:
        return self.kind if self.device is None else f"cuda:{self.device} {self.kind}"

    def on(self, device: int | None) -> "SignalSpec":
        return SignalSpec(self.kind, self.unit, self.exact, device)


Sample = dict[SignalSpec, float]

# docs/method.md says what each of these sees.
LIVE = SignalSpec("live")
LIVE_PARTS = HEAP, TENSORS, OBJECTS, SHARED, RAM_FILES, PINNED, CHILDREN = [
    SignalSpec(kind)
    for kind in ("heap", "tensors", "objects", "shared", "ram_files", "pinned", "children")
]
RESIDENT, CHILDREN_RESIDENT, ADDRESS, MAPPED, FREE_HEAP = (
    SignalSpec(kind, exact=False)
    for kind in ("resident", "children_resident", "address", "mapped", "free_heap")
)
REMAINDER = SignalSpec("remainder")  # live bytes, less what is bounded or allowed
HANDLES = DESCRIPTORS, THREADS, PROCESSES = [
    SignalSpec(kind, "count") for kind in ("descriptors", "threads", "processes")
]
ALLOCATED, DRIVER, OUTSIDE = map(SignalSpec, ("allocated", "driver", "outside"))
RESERVED, PEAK, UNCLAIMED = (
    SignalSpec(kind, exact=False) for kind in ("reserved", "peak", "unclaimed")
)
CEILINGS = RESERVED, PEAK  # they rise with the largest request so far, and seldom fall


def devices(specs: Iterable[SignalSpec]) -> list[int]:
    return sorted({spec.device for spec in specs if spec.device is not None})


def with_derived(read: Mapping[SignalSpec, Values]) -> dict[SignalSpec, Values]:
    """One sample or whole series, with the live bytes of the host and of each device added."""
    first, *others = (read[part] for part in LIVE_PARTS if part in read)
    every: dict[SignalSpec, Any] = {LIVE: sum(others, first), **read}
    for device in devices(read):
        allocated, driver = read.get(ALLOCATED.on(device)), read.get(DRIVER.on(device))
        if allocated is not None and driver is not None:
            outside = every[OUTSIDE.on(device)] = driver - read[RESERVED.on(device)]
            every[LIVE.on(device)] = allocated + outside
        elif (only := driver if allocated is None else allocated) is not None:
            every[LIVE.on(device)] = only
    return every
