"""Moves the values of small CUDA tensors to and from the library's store.

Nothing here asks for a tensor's storage: its Python object would count as an owner, and autograd
would then no longer add gradients in place.
"""

import ctypes
import enum

import torch
from torch import Tensor

# Masks, indices and lengths are whole numbers. Few floats steer memory, and most depend on weights.
MOST_ITEMS, _MOST_FLOATS = 2**20, 2**16
# A pickled object travels between ranks as a row of bytes. A view's gaps count towards this too.
_MOST_BYTES = 2**24
_MADE_UP_FLOAT = 0.5  # It is finite, not zero, and valid as a probability.


class State(enum.IntEnum):
    """How far a tensor's values can be trusted. native/simulator.h has the same."""

    BLANK = 0  # It has none.
    GUESSED = 1
    KNOWN = 2
    FILLED = 3  # This is only written, and reads as KNOWN until a foreign kernel has run.


_library = ctypes.PyDLL(None)  # The calls are too short to give up the GIL for.
_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_state, _read = _library.simulator_state, _library.simulator_read
_write, _forget = _library.simulator_write, _library.simulator_forget
_state.argtypes = _forget.argtypes = (_ADDRESS, _SIZE)
_read.argtypes = (_ADDRESS, _SIZE, _ADDRESS)
_write.argtypes = (_ADDRESS, _SIZE, _ADDRESS, ctypes.c_int, _ADDRESS, _SIZE)


class ExpectedRead:
    """In this block a kernel may read from the GPU, since its caller then puts the values right."""

    def __enter__(self) -> None:
        _library.simulator_expect_reads(1)

    def __exit__(self, *error: object) -> None:
        _library.simulator_expect_reads(-1)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_whole(tensor: Tensor) -> bool:
    """Returns True for a tensor of integers or booleans."""
    kind = tensor.dtype
    return not (kind.is_floating_point or kind.is_complex)


def is_small(tensor: Tensor) -> bool:
    """Returns True if a tensor's values are kept."""
    count = tensor.numel()
    if count > _MOST_FLOATS:
        is_a_message = tensor.dtype is torch.uint8 and tensor.dim() == 1
        if not is_whole(tensor) or count > (_MOST_BYTES if is_a_message else MOST_ITEMS):
            return False
    return tensor.is_contiguous() or _span(tensor) <= _MOST_BYTES


def state(tensor: Tensor) -> int:
    return _state(tensor.data_ptr(), _span(tensor)) if is_small(tensor) else State.BLANK


def made_up_value(tensor: Tensor) -> float:
    """Returns what a blank tensor reads as. Zero is valid as an index and as a status."""
    return 0 if is_whole(tensor) else _MADE_UP_FLOAT


def load(tensor: Tensor) -> Tensor:
    """Returns a small tensor's values on the CPU, made up if it has none."""
    if state(tensor) == State.BLANK:
        return torch.full(tensor.shape, made_up_value(tensor), dtype=tensor.dtype, device="cpu")
    whole = _buffer(tensor, tensor.dtype)
    _read(tensor.data_ptr(), whole.nbytes, whole.data_ptr())
    values = whole.as_strided(tensor.shape, tensor.stride())
    values = values.conj() if tensor.is_conj() else values
    return values.neg() if tensor.is_neg() else values


def save(tensor: Tensor, values: Tensor, trust: int) -> None:
    """Gives a small tensor these values, which are broadcast and converted to fit it."""
    whole, chosen = _buffer(tensor, tensor.dtype), None
    whole.as_strided(tensor.shape, tensor.stride()).copy_(values)
    if whole.numel() != tensor.numel():  # The values in its gaps must stay as they are.
        chosen = _buffer(tensor, torch.bool).zero_()
        chosen.as_strided(tensor.shape, tensor.stride()).fill_(True)
    marks = None if chosen is None else chosen.data_ptr()
    _write(tensor.data_ptr(), whole.nbytes, whole.data_ptr(), trust, marks, tensor.itemsize)


def forget(tensor: Tensor) -> None:
    _forget(tensor.data_ptr(), _span(tensor))


def _buffer(tensor: Tensor, kind: torch.dtype) -> Tensor:
    """Returns a CPU tensor with an item for each that `tensor` spans."""
    return torch.empty(_span(tensor) // tensor.itemsize, dtype=kind, device="cpu")


def _span(tensor: Tensor) -> int:
    """Returns the bytes from a tensor's first item to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = 0
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return (last + 1) * tensor.itemsize
