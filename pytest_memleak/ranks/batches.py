"""A digest of the first batches that a rank reads from a DataLoader, to compare across ranks."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..workloads import tensors_in
from .link import Link

_BATCHES = 4
_VALUES = 256


@contextlib.contextmanager
def digested(link: Link) -> Iterator[None]:
    """Keep `link.batches` up to date for the first few batches, then get out of the way."""
    loader_iterator: Any = _BaseDataLoaderIter
    original = loader_iterator.__next__
    digest = hashlib.sha256()
    seen = 0

    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        __tracebackhide__ = True
        nonlocal seen
        batch = original(self)
        seen += 1
        if seen == _BATCHES:
            loader_iterator.__next__ = original
        # Ranks shuffle differently, so there the data itself is compared, if reading it is safe.
        shuffled = type(getattr(self._index_sampler, "sampler", None)) is RandomSampler
        plain = type(self._dataset) in (TensorDataset, list, torch.Tensor)
        for tensor in tensors_in(self._dataset[:_BATCHES] if shuffled and plain else batch):
            if tensor.layout is torch.strided and not tensor.is_nested:
                values = tensor.detach().flatten()
                digest.update(repr(values[:: len(values) // _VALUES + 1].tolist()).encode())
                link.batches = digest.hexdigest()
        return batch

    loader_iterator.__next__ = next_batch
    try:
        yield
    finally:
        loader_iterator.__next__ = original
