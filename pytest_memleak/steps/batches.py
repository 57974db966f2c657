"""Makes a digest of the first batches that a rank reads, which shows if all read the same."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

from ..compat import torch_private
from ..distributed.link import Link
from ..probes.model_state import tensors_in
from ..support.debug import suppressed

_BATCHES = 4
_VALUES = 256  # of each tensor, evenly spread


@contextlib.contextmanager
def digested(link: Link) -> Iterator[None]:
    """Keeps `link.batches` up to date for the first few batches."""
    digest, turns = hashlib.sha256(), iter(range(_BATCHES))

    @torch_private.without_compiler
    def add(loader: Any, batch: Any) -> None:
        for values in _values(loader, batch) if torch_private.process_groups() else ():
            digest.update(repr(values).encode())
            link.batches = digest.hexdigest()

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def next_batch(self: Any) -> Any:
            __tracebackhide__ = True
            batch = original(self)
            if next(turns, None) is not None:
                add(self, batch)
            return batch

        torch_private.never_compile(next_batch)
        return next_batch

    with torch_private.patched_loader("batch", wrap):
        yield


def _values(loader: Any, batch: Any) -> Iterator[list[float]]:
    # Ranks shuffle differently, so there the data itself is compared, if reading it is safe.
    sampler = getattr(torch_private.loader_batch_sampler(loader), "sampler", None)
    dataset = torch_private.loader_dataset(loader)
    torch = torch_private.loaded()
    is_plain = type(dataset) in (torch.utils.data.TensorDataset, list, torch.Tensor)
    if type(sampler) is torch.utils.data.RandomSampler and is_plain:
        batch = dataset[:_BATCHES]
    for tensor in tensors_in(batch):
        with suppressed(RuntimeError):  # It is sparse, nested, quantized or without data.
            values = tensor.detach().flatten()
            yield values[:: len(values) // _VALUES + 1].tolist()
