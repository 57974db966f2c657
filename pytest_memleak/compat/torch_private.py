"""Every private name of torch that we use, and every patch of it. Each has a contract test.

Importing this does not import torch, so that code which never uses torch can be measured without.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

from ..support.debug import log_suppressed, suppressed
from ..support.errors import MemleakError

T = TypeVar("T")

OLDEST_SUPPORTED = (2, 4)

COMPILER = "torch._dynamo"
LAZY_BACKEND = "torch._lazy.ts_backend"
MODULE_CALL = "_call_impl"  # the function that every call of a module passes through
BACKWARD_CALL = "_engine_run_backward"  # and the one that every backward pass does
COMPILE_POOL = os.path.join("torch", "_inductor", "compile_worker", "__main__.py")
PEAK_RESETS = (
    "_cuda_resetPeakMemoryStats",
    "_accelerator_resetPeakStats",
    "_xpu_resetPeakMemoryStats",
)
MODULE_TABLES = ("_modules", "_parameters", "_buffers")

storage_address = attrgetter("_cdata")
backward_hooks = attrgetter("_backward_hooks")
owners_in_cpp = methodcaller("_use_count")
node_number = methodcaller("_sequence_nr")
loader_dataset = attrgetter("_dataset")
loader_batch_sampler = attrgetter("_index_sampler")
loader_position = attrgetter("_num_yielded")

_RECORDER_DUMPS = {  # By backend: the function, and its keywords.
    "gloo": ("_dump_fr_trace", {}),
    "nccl": ("_dump_nccl_trace", {}),
    "nccl2": ("_dump_fr_trace", {"backend": "nccl2"}),
}
_saved_names: dict[str, list[str]] = {}  # by the name of a node's class, which we must not keep


def loaded() -> Any:
    """Returns torch if it is ready for use, and otherwise None. It never imports it.

    torch is not ready if nothing has imported it, or another thread is still importing it, or it
    is too old to have the private names in this module.
    """
    torch = sys.modules.get("torch")
    if torch is None or getattr(getattr(torch, "__spec__", None), "_initializing", False):
        return None
    return None if _is_too_old(_version(torch)) else torch


def is_installed() -> bool:
    """Returns True if a torch of any version can be found. It does not import it."""
    if sys.modules.get("torch") is not None:
        return True
    spec = importlib.util.find_spec("torch")
    return spec is not None and spec.origin is not None  # A mere folder of that name has no origin.


def load_if_usable() -> Any:
    """Imports and returns torch, or returns None if it is missing or too old."""
    if is_installed():
        importlib.import_module("torch")
    return loaded()


def require(feature: str) -> Any:
    """Imports and returns torch, or raises MemleakError to say why `feature` cannot be used."""
    if not is_installed():
        raise MemleakError(
            f"{feature} needs torch, which is not installed; install it, or pytest-memleak[torch]"
        )
    torch = importlib.import_module("torch")
    if _is_too_old(_version(torch)):
        oldest = ".".join(map(str, OLDEST_SUPPORTED))
        raise MemleakError(
            f"{feature} needs torch {oldest} or newer, but torch {_version(torch)} is installed"
        )
    return torch


def _version(torch: object) -> str:
    return str(getattr(torch, "__version__", ""))


@functools.cache
def _is_too_old(version: str) -> bool:
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return numbers is not None and (int(numbers[1]), int(numbers[2])) < OLDEST_SUPPORTED


def is_torch(kind: type, name: str) -> bool:
    """Returns True if `kind` derives from a class such as "Tensor" or "nn.Module"."""
    return bool(loaded()) and issubclass(kind, attrgetter(name)(loaded()))


def is_loader_iterator(value: object) -> bool:
    return is_torch(type(value), "utils.data.dataloader._BaseDataLoaderIter")


def local_part(tensor: Any) -> Any:
    """Returns the dense tensor that holds this process's data of a sparse or a sharded one."""
    return tensor._values() if tensor.is_sparse else getattr(tensor, "_local_tensor", tensor)


def owners_of_storage(tensor: Any) -> int:
    """Returns how many tensors share a tensor's storage."""
    storage = local_part(tensor).untyped_storage()  # Its Python object is an owner too.
    return int(loaded()._C._storage_Use_Count(storage_address(storage))) - 1


def saved_for_backward(node: Any) -> Iterator[Any]:
    """Yields the tensors that a node of the autograd graph has saved.

    They are read in their raw form, since unpacking runs the user's hooks and recomputes
    checkpoints.
    """
    if (kind := type(node).__name__) not in _saved_names:
        _saved_names[kind] = [name for name in dir(node) if name.startswith("_raw_saved_")]
    for name in _saved_names[kind]:
        with suppressed(RuntimeError):  # The backward pass has freed it.
            raw = getattr(node, name)
            if isinstance(raw, tuple | list):
                yield from (getattr(item, "data", None) for item in raw)
            else:  # An older torch gives no access to the raw tensor.
                yield raw.data if hasattr(raw, "data") else getattr(node, name.removeprefix("_raw"))


def keep_operators_at_exit() -> None:
    """Keeps torch from unregistering, at exit, the operators that it has defined in Python.

    That would take a third of the time of a test that passes.
    """
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        if (held := finalizer.peek()) and getattr(held[1], "__module__", "") == "torch.library":
            finalizer.atexit = False


def graph_nodes_made() -> int:
    """Returns how many nodes autograd has made in this thread, which is the next one's number."""
    return int(loaded().autograd._get_sequence_nr())


@contextlib.contextmanager
def without_overrides() -> Iterator[None]:
    """Keeps the user's tensor subclasses and modes from running when the block reads a tensor."""
    if not (torch := loaded()):
        yield
        return
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def never_compile(function: Any) -> None:
    """Keeps torch.compile from taking a call of `function` for a frame of the user's.

    Compiled code that calls it may still trace through it. This does not import the compiler.
    """
    if torch := loaded():
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "skip_code"):  # older torch
            frames.skip_code(function.__code__)
        else:
            strategy = frames._FrameExecStrategy(
                frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            )
            frames.set_code_exec_strategy(function.__code__, strategy)


def without_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """Returns `function` such that torch.compile sees neither it nor anything that it calls."""
    if not loaded():
        return function
    set_callback = loaded()._C._dynamo.eval_frame.set_eval_frame

    def call(*arguments: Any, **keywords: Any) -> T:
        __tracebackhide__ = True
        callback = set_callback(None)
        try:
            return function(*arguments, **keywords)
        finally:
            set_callback(callback)

    never_compile(call)
    return call


def jit_is_tracing() -> bool:
    return bool(loaded() and loaded()._C._is_tracing())


def profiler_records() -> bool:
    return bool(loaded() and loaded()._C._autograd._profiler_enabled())


def pack_hooks() -> tuple[object, ...] | None:
    """Returns the hook that autograd hands saved tensors to, in a tuple that is empty without one.

    Returns None if this version of torch cannot say.
    """
    top_hooks = getattr(loaded()._C._autograd, "_top_saved_tensors_default_hooks", None)
    if top_hooks is None:
        return None
    pack_and_unpack = top_hooks(True)
    return (pack_and_unpack[0],) if pack_and_unpack else ()


def is_compiled_wrapper(candidate: Any, module: object) -> bool:
    """Returns True if `candidate` is what torch.compile made of `module`."""
    wrapper = getattr(sys.modules.get(COMPILER), "OptimizedModule", None)
    return type(candidate) is wrapper and candidate._orig_mod is module


def cuda_has_context(index: int) -> bool:
    return bool(loaded()._C._cuda_hasPrimaryContext(index))


def cuda_counts_bytes() -> bool:
    """Returns False if torch's counters stay at zero: with no caching, or a user's allocator."""
    enabled = getattr(loaded()._C, "_cuda_cudaCachingAllocator_is_enabled", None)
    caches = enabled() if enabled else "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
    return bool(caches) and loaded().cuda.get_allocator_backend() != "pluggable"


def nvml_index(index: int) -> int:
    """Returns the driver's number for a device, which CUDA_VISIBLE_DEVICES does not change."""
    return int(loaded().cuda._get_nvml_device_index(index))


@contextlib.contextmanager
def before_peak_resets(notice: Callable[[], object]) -> Iterator[None]:
    """Calls `notice` before each reset of an allocator's peak, by whichever public function."""

    def wrapped(reset: Any) -> Any:
        def notice_and_reset(*arguments: Any) -> Any:
            notice()
            return reset(*arguments)

        return notice_and_reset

    with contextlib.ExitStack() as patches:
        for name in PEAK_RESETS:
            if original := getattr(loaded()._C, name, None):
                patches.callback(setattr, loaded()._C, name, original)
                setattr(loaded()._C, name, wrapped(original))
        yield


def abort_nccl(group: Any) -> None:
    """Makes a group's pending NCCL collectives raise."""
    with suppressed(RuntimeError):  # The group has no backend for GPUs.
        backend = group._get_backend(loaded().device("cuda"))
        if type(backend).__name__.startswith("ProcessGroupNCCL"):  # Newer ones end in a number.
            # A simulated NCCL waits inside its call, during which torch 2.16 cannot abort.
            if end_waits := getattr(ctypes.CDLL(None), "simulator_end_waits", None):
                end_waits()
            (getattr(backend, "abort", None) or backend._shutdown)()


def cuda_history_is_on() -> bool:
    is_enabled = getattr(loaded()._C, "_cuda_isHistoryEnabled", None)
    return is_enabled is not None and bool(is_enabled())


def record_cuda_history(**options: object) -> None:
    loaded().cuda.memory._record_memory_history(**options)


def when_cuda_starts(call: Callable[[], None]) -> None:
    loaded().cuda._lazy_call(call)


def cuda_snapshot() -> Any:
    return loaded().cuda.memory._snapshot()


def process_groups() -> list[Any]:
    available = loaded() and loaded().distributed.is_available()
    return list(loaded().distributed.distributed_c10d._world.pg_map) if available else []


def collectives_started(group: Any) -> int:
    """Returns how many collectives this process has started in a group."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError) as error:  # The backend keeps no count.
        log_suppressed(error)
        return 0


def recording_backends(group: Any) -> dict[str, Any]:
    """Returns a group's backends that have a flight recorder, by a name such as "gloo"."""
    backends = (group._get_backend(device) for device in group._device_types)
    named = {type(one).__name__.removeprefix("ProcessGroup").lower(): one for one in backends}
    return {name: backend for name, backend in named.items() if name in _RECORDER_DUMPS}


def records_unregistered_groups() -> bool:
    """Returns True if the flight recorder also sees gloo groups that torch has not registered.

    A newer torch records only those that it has attached a hook to.
    """
    hook = getattr(loaded().distributed.distributed_c10d, "FlightRecorderHook", None)
    return not hasattr(hook, "attach")  # torchcomms has a class of that name without it.


def recorded_stack_depths(backend: str, with_stacks: bool) -> list[int]:
    """Returns the number of frames in each entry of a flight recorder, or 0 for each."""
    function, keywords = _RECORDER_DUMPS[backend]
    dump = getattr(loaded()._C._distributed_c10d, function, None)
    record = pickle.loads(dump(includeStackTraces=with_stacks, **keywords)) if dump else {}
    return [len(entry.get("frames", ())) for entry in record.get("entries", ())]


def has_a_private_backend() -> bool:
    """Returns True if a vendor's package has added a kind of device to torch."""
    return bool(loaded()._C._get_privateuse1_backend_name() != "privateuseone")


def loader_parts() -> dict[str, list[tuple[Any, str]]]:
    """Returns the places where a DataLoader can be hooked, as owners and their functions' names."""
    data = loaded().utils.data
    fetch = data._utils.fetch
    return {
        "worker": [(data._utils.worker, "_worker_loop")],
        "fetch": [(fetch._MapDatasetFetcher, "fetch"), (fetch._IterableDatasetFetcher, "fetch")],
        "batch": [(data.dataloader._BaseDataLoaderIter, "__next__")],
    }


@contextlib.contextmanager
def patched_loader(part: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces the functions of one of `loader_parts` with what `wrap` makes of each."""
    with contextlib.ExitStack() as patches:
        for owner, name in loader_parts()[part]:
            original = getattr(owner, name)
            patches.callback(setattr, owner, name, original)
            setattr(owner, name, wrap(original))
        yield
