"""Weigh tensors and the autograd graphs behind them."""

import mmap
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..compat import frames
from ..compat.torch_private import BACKWARD_CALL, local_part, node_number, saved_for_backward
from .objects import is_tensor

# Measured on torch 2.13: what a tensor and a graph node cost beyond their data.
TENSOR_BYTES = 400
NODE_BYTES = 520
_BLOCK = 512  # to which CUDA tensors are rounded up
_MAPPED_FROM = 128 * 1024


def storage_of(tensor: Any) -> Any:
    """None for tensors that have none, such as those on the meta device."""
    try:
        storage = local_part(tensor).untyped_storage()
        return storage if storage.data_ptr() else None
    except RuntimeError:
        return None


def specimen(tensor: Any) -> dict[str, Any]:
    storage = None if tensor.is_sparse else storage_of(tensor)
    whole = 0 if storage is None else int(storage.nbytes())
    return {
        "type": "tensor",
        "shape": "nested" if tensor.is_nested else list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": str(tensor.device),
        "sparse": tensor.is_sparse,
        "pins": whole * (whole > 2 * tensor.numel() * tensor.element_size()),  # as a view of it
        "shared": storage is not None and tensor.is_cpu and tensor.is_shared(),
        "graph": tensor.grad_fn is not None,
    }


class Weigher:
    """Weighs for one snapshot, each storage and node once.

    `earlier` maps the nodes that earlier snapshots met to the weight of the walk that met them.
    A walk stops there and adds that weight, so a chain of a million nodes is never walked again.
    A node is known by its number and name, since a reference to it would keep its graph alive.
    """

    def __init__(self, device: str, earlier: dict[Any, list[int]], most_nodes: int) -> None:
        self._device, self._earlier, self._most_nodes = device, earlier, most_nodes
        self._on_host = device == "cpu"
        self._storages: set[int] = set()
        self._walks: set[int] = set()
        self._nodes: dict[Any, list[int]] = {}
        self._in_backward = _another_thread_is_in_backward()

    def close(self) -> None:
        self._earlier.update(self._nodes)

    def tensor(self, tensor: Any) -> int:
        return TENSOR_BYTES * self._on_host + self._data(tensor)

    def graph(self, tensor: Any) -> tuple[int, int]:
        """Bytes and nodes."""
        walk, visited = [0, 0], 0
        pending: list[Any] = [tensor.grad_fn]
        while pending and visited < self._most_nodes:
            node = pending.pop()
            if node is None or type(node).__name__ == "AccumulateGrad":
                continue
            if (key := (node_number(node), type(node).__name__)) in self._nodes:
                continue
            if (before := self._earlier.get(key)) is not None:
                if id(before) not in self._walks:
                    self._walks.add(id(before))
                    walk[:] = walk[0] + before[0], walk[1] + before[1]
                continue
            self._nodes[key] = walk
            visited += 1
            saved = _saved(node, self._in_backward)
            walk[0] += NODE_BYTES * self._on_host + sum(map(self._data, saved))
            walk[1] += 1
            pending += (following for following, _ in node.next_functions)
        return walk[0], walk[1]

    def _data(self, tensor: Any) -> int:
        storage = storage_of(tensor)
        if storage is None or str(storage.device) != self._device:
            return 0
        if storage.data_ptr() in self._storages:
            return 0
        self._storages.add(storage.data_ptr())
        size = int(storage.nbytes())
        return in_malloc(storage.data_ptr(), size) if self._on_host else -(-size // _BLOCK) * _BLOCK


def in_malloc(address: int, size: int) -> int:
    """A large block that begins just after a page does is mapped by itself, in whole pages."""
    mapped = size >= _MAPPED_FROM and 0 < address % mmap.PAGESIZE <= 64
    return -(-(size + 64) // mmap.PAGESIZE) * mmap.PAGESIZE if mapped else size


def _saved(node: Any, in_backward: bool) -> Iterator[Any]:
    """A backward pass frees what a node has saved, and does so without the interpreter lock."""
    saved = () if in_backward else saved_for_backward(node)
    return filter(is_tensor, [*getattr(node, "__dict__", {}).values(), *saved])


def _another_thread_is_in_backward() -> bool:
    if not frames.other_threads_are_readable():
        return threading.active_count() > 1
    others = (
        top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    )
    return any(f.f_code.co_name == BACKWARD_CALL for top in others for f in frames.stack(top))
