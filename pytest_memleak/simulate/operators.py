"""Gives values to CUDA tensors, by wrapping each of torch's CUDA kernels.

The real kernel always runs, for what it allocates. If its inputs are small and known, the operator
then also runs on the CPU, and the store keeps the result. Otherwise its outputs become blank.
"""

import functools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..compat import kernels_private, torch_private
from ..compat.kernels_private import Unobserved
from ..support.debug import suppressed
from . import guesses, store
from .reads import Reads
from .store import State

# These leave every value as it is.
_WRITES_NOTHING = re.compile(r"set_|record_stream|is_\w+|_?pin_memory|_assert_async")
# What these return is uninitialized, or follows from weights. Making that up for models of every
# size keeps a small model's verdict like a large one's, and the CPU's caches out of it.
_NEVER_COMPUTED = re.compile(
    r"empty.*|\w*(mm|mv|dot|conv\w*|attention\w*|rnn\w*|_cell\w*|batch_norm\w*)_?"
)
# These write only to new memory, which is blank. They are half of a step's calls.
_NEED_NO_WRAPPER = re.compile(
    r"empty.*|(add|b|badd|addb)?mm|(silu|gelu|native_layer_norm|native_dropout)(_backward)?"
    r"|_(log_)?softmax_backward_data|(threshold|sigmoid|tanh)_backward|rsqrt"
)
_FILLS = ("fill_", "zero_")
_OVERWRITES = (
    *(*_FILLS, "normal_", "uniform_", "random_", "bernoulli_", "exponential_"),
    *("_cummax_helper", "_cummin_helper"),
)
# Gradients are taken to be finite, or a GradScaler would never let the optimizer step.
_LEFT_AS_IT_WAS = ("_amp_foreach_non_finite_check_and_unscale_", "found_inf")
_SCATTERS = ("scatter_", "index_copy_", "_index_put_impl_")
_OF_A_NUMBER = ("pow", "isin")
_SIZED_BY_A_READ = ("bincount", "repeat_interleave")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Values = tuple[Sequence[Tensor | None], int]  # for each output, and their `State`

_BLANK, _GUESSED, _KNOWN = State.BLANK.value, State.GUESSED.value, State.KNOWN.value
_library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.


def install(folder: str) -> None:
    reads = Reads(folder)
    register_optimizer_step_post_hook(reads.note_progress)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the first kernel that is replaced.
        for operator in kernels_private.cuda_operators():
            if _needs_a_wrapper(operator):
                kernel = torch_private.without_compiler(_wrapper(operator, reads).run)
                _library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)


def _needs_a_wrapper(operator: Any) -> bool:
    name = kernels_private.name(operator)
    if operator.is_view or _WRITES_NOTHING.fullmatch(name):
        return False
    writes_an_argument = any(one.is_written for one in kernels_private.parameters(operator))
    return writes_an_argument or not _NEED_NO_WRAPPER.fullmatch(name)


def _wrapper(operator: Any, reads: Reads) -> "_Kernel":
    name = kernels_private.name(operator)
    if name in _OF_A_NUMBER and not next(kernels_private.parameters(operator)).is_a_tensor:
        return _OfANumber(operator, reads)
    special = {"_local_scalar_dense": _Item, "copy_": _Copy, "resize_": _Resize, "equal": _Equal}
    kind = _SizedByValues if name in guesses.SIZED_BY_VALUES else special.get(name, _Kernel)
    return kind(operator, reads)


class _Kernel:
    """Runs one operator's CUDA kernel, and gives its outputs their values."""

    def __init__(self, operator: Any, reads: Reads) -> None:
        self._operator, self._reads = operator, reads
        self._real = torch.library.get_kernel(operator, "CUDA").call_boxed
        self._name = name = kernels_private.name(operator)
        parameters = list(kernels_private.parameters(operator))
        self._names = [one.name for one in parameters]
        self._tensor_places = [place for place, one in enumerate(parameters) if one.is_a_tensor]
        self._defaults = {one.name: one.default for one in parameters}
        self._written = [
            one.name for one in parameters if one.is_written and (name, one.name) != _LEFT_AS_IT_WAS
        ]
        self._unread = {one.name for one in parameters if one.is_out}
        self._unread |= set(self._written) if name in _OVERWRITES else set()
        self._updates_in_place = not self._unread.issuperset(self._written)
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags
        takes_our_seed = not self._is_random or "generator" in self._names
        self._is_computed = takes_our_seed and not _NEVER_COMPUTED.fullmatch(name)

    def run(self, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        with kernels_private.without_python_overrides():
            for place in self._tensor_places:
                if place < len(arguments) and type(arguments[place]) in _NUMBERS:
                    arguments = self._with_a_tensor_at(place, arguments)
            return self._run(keys, arguments, keywords)

    def _with_a_tensor_at(self, place: int, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Python gets the 2 of `x * 2` as a number, but a kernel takes it only as a tensor.

        With the type of the result, a tensor is promoted as the number would be.
        """
        number = arguments[place]
        others = [
            arguments[at] for at in self._tensor_places if at != place and at < len(arguments)
        ]
        others = [one for one in others if one is not None]
        # The first tensor of `where` is its condition.
        other = others[-1 if self._name == "where" else 0] if others else number
        tensor = _as_a_tensor(number, torch.result_type(other, number))
        return (*arguments[:place], tensor, *arguments[place + 1 :])

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if self._written:
            return self._run_in_place(keys, arguments, keywords)
        result = self._real(keys, *arguments, **keywords)
        if type(result) is Tensor and result.numel() > store.MOST_ITEMS:
            return result  # This is the usual case, and such a tensor never has values.
        outputs = _on_the_gpu(result if type(result) is tuple else (result,))
        # A kernel may have begun its output as zeros, so even a new one is made blank.
        _give(outputs, self._values(self._named(arguments, keywords), outputs))
        return result

    def _run_in_place(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        given = self._named(arguments, keywords)
        outputs = _on_the_gpu(map(given.get, self._written))
        # The real kernel may call other operators, which would change what this one reads.
        values = self._values(given, outputs) if self._updates_in_place else None
        result = self._real(keys, *arguments, **keywords)
        _give(outputs, values if self._updates_in_place else self._values(given, outputs))
        return result

    def _named(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, arguments, strict=False), **keywords)

    def _values(self, given: dict[str, Any], outputs: list[Tensor]) -> Values | None:
        """Returns None if the outputs are to be blank."""
        if not (self._is_computed and outputs and all(map(store.is_small, outputs))):
            return None
        only_floats = not any(map(store.is_whole, outputs))
        inputs, trust, blank = self._inputs(given), _KNOWN, []
        for tensor in inputs:
            trust = min(trust, state := store.state(tensor))
            if state == _BLANK:
                if only_floats:
                    return None
                blank.append(tensor)
        if trust == _KNOWN:
            return self._computed(given, outputs, State.FILLED if self._name in _FILLS else _KNOWN)
        if self._name in _SIZED_BY_A_READ:
            self._reads.note_a_read(decides=True)
        if guess := self._guess(given, inputs[0], bool(blank)):
            named = self._defaults | given
            return [guess(named, one) if store.is_whole(one) else None for one in outputs], _GUESSED
        # A comparison with a made-up float is worth having, as in `loss < limit`.
        if all(store.is_small(tensor) and not store.is_whole(tensor) for tensor in blank):
            return self._computed(given, outputs, _GUESSED, only_whole_numbers=bool(blank))
        return None

    def _inputs(self, given: dict[str, Any]) -> list[Tensor]:
        inputs = _on_the_gpu(value for name, value in given.items() if name not in self._unread)
        # Such a scatter fills a new tensor, as when a permutation is inverted.
        may_fill = self._name in _SCATTERS and inputs[-1].shape == inputs[0].shape
        return inputs[1:] if may_fill and store.state(inputs[0]) == _BLANK else inputs

    def _guess(self, given: dict[str, Any], first: Tensor, is_blank: bool) -> guesses.Guess | None:
        if first.dtype is torch.bool and self._name in guesses.FOR_A_MASK:
            return guesses.FOR_A_MASK[self._name]
        is_a_value = self._name in ("max", "min", "median") and "dim" not in given
        return guesses.FOR_BLANK.get(self._name) if is_blank and not is_a_value else None

    def _computed(
        self,
        given: dict[str, Any],
        outputs: list[Tensor],
        trust: int,
        only_whole_numbers: bool = False,
    ) -> Values | None:
        if (results := self._on_the_cpu(given)) is None or len(results) != len(outputs):
            return None
        pairs = zip(results, outputs, strict=True)
        return [
            None if only_whole_numbers and not store.is_whole(output) else result
            for result, output in pairs
        ], trust

    def _on_the_cpu(self, given: dict[str, Any]) -> list[Tensor] | None:
        """Returns the outputs, or None if the CPU lacks this operator or refuses its inputs."""
        with (
            suppressed(RuntimeError, IndexError, TypeError, ValueError),
            Unobserved(),
        ):
            moved = {
                name: _moved(value, _like if name in self._unread else store.load)
                for name, value in given.items()
            }
            if self._is_random:
                moved["generator"] = _seeded_like(given.get("generator"))
            result = self._operator(**moved)
            written = [moved.get(name) for name in self._written]
            return _tensors(written or (result if type(result) is tuple else [result]))
        return None


class _Item(_Kernel):
    """Reads one value, for `item()` and for `if tensor:`."""

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        with store.ExpectedRead():
            self._real(keys, *arguments, **keywords)
        (tensor,) = arguments
        if store.state(tensor) != _KNOWN:
            self._reads.note_a_read(decides=tensor.dtype is torch.bool)
        with Unobserved():
            return store.load(tensor).item()


class _Copy(_Kernel):
    """Also carries values to the host."""

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        target, source = arguments[:2]
        if target.is_cuda:
            result = self._real(keys, *arguments, **keywords)
            trust = store.state(source) if source.is_cuda else _KNOWN
            if trust == _BLANK or not store.is_small(target):
                store.forget(target)
            else:
                with Unobserved():
                    store.save(target, store.load(source) if source.is_cuda else source, trust)
            return result
        with store.ExpectedRead():
            result = self._real(keys, *arguments, **keywords)
        if (trust := store.state(source)) != _KNOWN:
            self._reads.note_a_read(decides=False)
        with Unobserved():
            if trust == _BLANK:
                target.fill_(store.made_up_value(source))
            else:
                target.copy_(store.load(source))
        return result


class _OfANumber(_Kernel):
    """Runs `2 ** x`. Its own kernel would put the 2 on the GPU in a form that Python rejects."""

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        number, tensor = arguments[:2]
        kind = torch.result_type(tensor, number)
        first = torch.full((), number, dtype=kind, device=tensor.device)
        return getattr(torch, self._name)(first, tensor, **keywords)


class _Equal(_Kernel):
    """Does what the real kernel does, which calls `eq` in a way that we would not see."""

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        first, second = arguments
        return first.shape == second.shape and bool(first.eq(second).all())


class _Resize(_Kernel):
    """Takes a tensor's values along if it moves. Any value is right for its new items."""

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        tensor = arguments[0]
        address, trust = tensor.data_ptr(), store.state(tensor) if tensor.numel() else _BLANK
        with Unobserved():
            old = None if trust == _BLANK else store.load(tensor).flatten()
        result = self._real(keys, *arguments, **keywords)
        if tensor.numel() and tensor.data_ptr() != address:
            values = None
            if old is not None and store.is_small(tensor):
                with Unobserved():
                    padding = old.new_zeros(tensor.numel() - len(old))
                    values = [torch.cat([old, padding]).view(tensor.shape)], trust
            _give([tensor], values)
        return result


class _SizedByValues(_Kernel):
    """Sizes the outputs of `nonzero` or `unique`, which the real kernel leaves empty."""

    def _run(self, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        given = self._named(arguments, keywords)
        with store.ExpectedRead():
            result = self._real(keys, *arguments, **keywords)
        outputs, source = _tensors(result if type(result) is tuple else [result]), given["self"]
        if (trust := store.state(source)) != _KNOWN:
            self._reads.note_a_shape()
        values = None
        if trust != _KNOWN and self._name == "nonzero":
            if store.is_small(source):
                values = [torch.ones(source.shape, dtype=torch.bool, device="cpu").nonzero()]
        elif trust != _BLANK:  # Guessed choices are as varied as they can be.
            values = self._on_the_cpu(given)
        shapes = (
            [one.shape for one in values] if values else guesses.largest_shapes(self._name, given)
        )
        for output, shape in zip(outputs, shapes, strict=False):
            if shape is not None:
                output.resize_(shape)
        _give(outputs, (values, max(trust, _GUESSED)) if values else None)
        return result


def _give(outputs: list[Tensor], values: Values | None) -> None:
    if values is None:
        for output in outputs:
            store.forget(output)
        return
    with Unobserved():
        for output, value in zip(outputs, values[0], strict=True):
            fits = value is not None and value.shape in (output.shape, ())
            if value is not None and fits and store.is_small(output):
                store.save(output, value, values[1])
            else:
                store.forget(output)


@functools.lru_cache(maxsize=32, typed=True)
def _as_a_tensor(number: complex, kind: torch.dtype) -> Tensor:
    with Unobserved():
        return torch.tensor(number, dtype=_NUMBERS[type(number)], device="cpu").to(kind)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is list:
            found += [one for one in value if isinstance(one, Tensor)]
    return found


def _on_the_gpu(values: Iterable[Any]) -> list[Tensor]:
    return [tensor for tensor in _tensors(values) if tensor.is_cuda and store.is_dense(tensor)]


def _moved(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return move(value) if value.is_cuda else value
    if type(value) is list:
        return [_moved(one, move) for one in value]
    return torch.device("cpu") if isinstance(value, torch.device) else value


_like = functools.partial(torch.empty_like, device="cpu")


def _seeded_like(generator: torch.Generator | None) -> torch.Generator:
    """Returns a CPU generator whose numbers repeat whenever those of the GPU's one would."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    seed = hash((generator.initial_seed(), generator.get_offset()))
    return torch.Generator("cpu").manual_seed(seed)
