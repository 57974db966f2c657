"""Describes and weighs tensors, and the autograd graphs behind them."""

import mmap
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compat import frames
from ..compat.torch_private import BACKWARD_CALL, local_part, node_number, saved_for_backward
from ..support import debug
from .causes import Specimen
from .objects import is_tensor, round_up

# Measured on torch 2.13: what a tensor and a graph node cost beyond their data.
_TENSOR_BYTES = 400
_NODE_BYTES = 520
_CUDA_BLOCK_BYTES = 512  # to which CUDA tensors are rounded up
_MMAP_THRESHOLD = 128 * 1024  # From this size on, malloc may give a block a mapping of its own.
_MAX_HEADER_BYTES = 64  # before the data in such a mapping, with torch's alignment
_PINS_FROM = 2  # A view pins its storage if that is over so many times its own size.


@dataclass(eq=False)
class GraphWeight:
    """The weight of an autograd graph, with the tensors that it has saved."""

    bytes: int = 0
    nodes: int = 0


# A node is known by its number and its name, since a reference to it would keep its graph alive.
# It maps to the weight of the whole graph in which it was first met.
KnownNodes = dict[tuple[int, str], GraphWeight]


def storage_of(tensor: Any) -> Any:
    """Returns a tensor's storage, or None if it has no data, as on the meta device."""
    with debug.suppressed(RuntimeError):
        storage = local_part(tensor).untyped_storage()
        return storage if storage.data_ptr() else None
    return None


def specimen(value: Any) -> Specimen:
    """Describes any object. Only a tensor or an array has more to it than its type."""
    if issubclass(type(value), np.ndarray):
        return Specimen("numpy array", str(list(value.shape)), str(value.dtype))
    if not is_tensor(value):
        return Specimen(type(value).__name__)
    storage = None if value.is_sparse else storage_of(value)
    whole = 0 if storage is None else int(storage.nbytes())
    return Specimen(
        "tensor",
        shape="nested" if value.is_nested else str(list(value.shape)),
        dtype=str(value.dtype).removeprefix("torch."),
        device=str(value.device),
        is_sparse=value.is_sparse,
        pinned_bytes=whole if whole > _PINS_FROM * value.numel() * value.element_size() else 0,
        is_shared=storage is not None and value.is_cpu and value.is_shared(),
        has_graph=value.grad_fn is not None,
    )


class Weigher:
    """Weighs tensors on one device at one moment, each storage and each node only once.

    `earlier` has the nodes that earlier weighers have met. A walk over a graph stops at such a node
    and adds the weight that is known for it, so a chain of a million nodes is walked only once.
    """

    def __init__(self, device: str, max_nodes: int, earlier: KnownNodes | None = None) -> None:
        self.nodes: KnownNodes = {}  # those that this one has met first
        self._device, self._max_nodes, self._earlier = device, max_nodes, earlier or {}
        self._on_host = device == "cpu"
        self._storages: set[int] = set()  # by address
        self._earlier_graphs: set[GraphWeight] = set()  # those that have been added
        self._in_backward = _another_thread_is_in_backward()

    def on_host(self, size: float) -> float:
        """Returns what so many bytes of host memory weigh, which on a GPU is nothing."""
        return size if self._on_host else 0

    def tensor(self, tensor: Any) -> float:
        """Returns a tensor's bytes, without its graph."""
        return self.on_host(_TENSOR_BYTES) + self._data(tensor)

    def graph(self, tensor: Any) -> GraphWeight:
        """Returns the weight of the graph behind a tensor, from at most `max_nodes` new nodes."""
        weight, visited = GraphWeight(), 0
        pending: list[Any] = [tensor.grad_fn]
        while pending and visited < self._max_nodes:
            node = pending.pop()
            if node is None or type(node).__name__ == "AccumulateGrad":
                continue
            key = node_number(node), type(node).__name__
            if key in self.nodes:
                continue
            if known := self._earlier.get(key):
                if known not in self._earlier_graphs:
                    self._earlier_graphs.add(known)
                    weight.bytes += known.bytes
                    weight.nodes += known.nodes
                continue
            self.nodes[key] = weight
            visited += 1
            weight.bytes += int(self.on_host(_NODE_BYTES)) + sum(map(self._data, self._saved(node)))
            weight.nodes += 1
            pending += (following for following, _ in node.next_functions)
        return weight

    def _saved(self, node: Any) -> Iterator[Any]:
        # A backward pass frees what a node has saved, and does so without the interpreter lock.
        saved = () if self._in_backward else saved_for_backward(node)
        return filter(is_tensor, [*getattr(node, "__dict__", {}).values(), *saved])

    def _data(self, tensor: Any) -> int:
        storage = storage_of(tensor)
        if storage is None or str(storage.device) != self._device:
            return 0
        address, size = storage.data_ptr(), int(storage.nbytes())
        if address in self._storages:
            return 0
        self._storages.add(address)
        return size_in_malloc(address, size) if self._on_host else round_up(size, _CUDA_BLOCK_BYTES)


class WeigherWithGradients(Weigher):
    """Charges a parameter with its gradient, as is right for a model that is kept as a whole."""

    def tensor(self, tensor: Any) -> float:
        gradient = tensor.grad if tensor.is_leaf else None
        return super().tensor(tensor) + (0 if gradient is None else super().tensor(gradient))


def size_in_malloc(address: int, size: int) -> int:
    """Returns a block's size, in whole pages if its address shows that it is mapped by itself."""
    is_mapped = size >= _MMAP_THRESHOLD and 0 < address % mmap.PAGESIZE <= _MAX_HEADER_BYTES
    return round_up(size + _MAX_HEADER_BYTES, mmap.PAGESIZE) if is_mapped else size


def _another_thread_is_in_backward() -> bool:
    if not frames.other_threads_are_readable():
        return threading.active_count() > 1
    others = (
        top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    )
    return any(f.f_code.co_name == BACKWARD_CALL for top in others for f in frames.stack(top))
