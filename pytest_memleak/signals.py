"""Names the signals: the kinds of memory and handles that are read, and those derived from them.

docs/how-it-works/growth.md and cuda.md say where each comes from.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

Values = TypeVar("Values", float, NDArray[Any])


class SignalSpec(NamedTuple):
    """Identifies one signal: a kind of memory or handle, on the host or on one device."""

    kind: str
    unit: str = "bytes"  # or "count"
    exact: bool = True  # it reads what is kept, and does not creep in a process that keeps nothing
    device: int | None = None  # of CUDA; without one it is the host's

    @property
    def name(self) -> str:
        return self.kind if self.device is None else f"cuda:{self.device} {self.kind}"

    @property
    def side(self) -> str:
        return "host" if self.device is None else "cuda"

    @property
    def is_host_memory(self) -> bool:
        return self.device is None and self.unit == "bytes"

    def on(self, device: int | None) -> "SignalSpec":
        """Returns the same kind of signal on this device, or with None on the host."""
        return SignalSpec(self.kind, self.unit, self.exact, device)


# The value of each signal at one step.
Sample = dict[SignalSpec, float]

# What is allocated and not freed. On the host it is the sum of `LIVE_PARTS`.
LIVE = SignalSpec("live")
REMAINDER = SignalSpec("remainder")  # live bytes, less what is bounded or allowed

HEAP = SignalSpec("heap")  # in use in malloc
TENSORS = SignalSpec("tensors")  # held by Python, where no allocator's statistics see them
OBJECTS = SignalSpec("objects")  # in use in Python's own allocator
SHARED = SignalSpec("shared")  # mapped shared memory
RAM_FILES = SignalSpec("ram_files")  # shared memory that is not mapped
PINNED = SignalSpec("pinned")
CHILDREN = SignalSpec("children")  # what child processes have gained
LIVE_PARTS = (HEAP, TENSORS, OBJECTS, SHARED, RAM_FILES, PINNED, CHILDREN)
STACKS = SignalSpec("stacks")  # of threads. It is only worked out for a report of leaking ones.

RESIDENT = SignalSpec("resident", exact=False)
CHILDREN_RESIDENT = SignalSpec("children_resident", exact=False)
ADDRESS = SignalSpec("address", exact=False)  # private, writable address space
MAPPED = SignalSpec("mapped", exact=False)  # the part of that outside the allocators
FREE_HEAP = SignalSpec("free_heap", exact=False)  # what malloc keeps for later

DESCRIPTORS = SignalSpec("descriptors", "count")
THREADS = SignalSpec("threads", "count")
PROCESSES = SignalSpec("processes", "count")
HANDLES = (DESCRIPTORS, THREADS, PROCESSES)

# These are read on a device.
ALLOCATED = SignalSpec("allocated")  # in use in torch's allocator
RESERVED = SignalSpec("reserved", exact=False)  # held by torch's allocator, in use or not
PEAK = SignalSpec("peak", exact=False)  # the most that was allocated so far
DRIVER = SignalSpec("driver")  # all that the driver charges to this process
OUTSIDE = SignalSpec("outside")  # the part of that outside torch's allocator
UNCLAIMED = SignalSpec("unclaimed", exact=False)  # in use on the device, by nobody that we know
CEILINGS = (RESERVED, PEAK)  # they rise with the largest request so far, and seldom fall


def devices(specs: Iterable[SignalSpec]) -> list[int]:
    return sorted({spec.device for spec in specs if spec.device is not None})


def with_derived(read: Mapping[SignalSpec, Values]) -> dict[SignalSpec, Values]:
    """Adds the live bytes of the host and of each device, to one sample or to whole series."""
    first, *others = (read[part] for part in LIVE_PARTS if part in read)
    every: dict[SignalSpec, Any] = {LIVE: sum(others, first), **read}
    for device in devices(read):
        allocated, driver = read.get(ALLOCATED.on(device)), read.get(DRIVER.on(device))
        if allocated is not None and driver is not None:
            outside = every[OUTSIDE.on(device)] = driver - read[RESERVED.on(device)]
            every[LIVE.on(device)] = allocated + outside
        elif allocated is not None or driver is not None:
            every[LIVE.on(device)] = driver if allocated is None else allocated
    return every
