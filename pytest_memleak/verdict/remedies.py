"""Says what a peak is made of, by how much it is too high, and which changes save that much."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..recording import ModelSizes
from ..support import gpu_models, text

_MOST_GPUS = 1024  # over which sharding is advised
_NAMED_SHARE = 0.005  # of the peak. A smaller difference is not mentioned.
_BUCKET_VIEWS = "Give DDP gradient_as_bucket_view=True, which saves {}."
_LESS_STATE = "Use an optimizer with less state, such as Adafactor, which saves up to {}."
_FREEZING = "Freeze layers or use LoRA, which saves up to {}."


class Peak(NamedTuple):
    """Memory at its highest, or as a request failed, with that request. Sizes are in bytes."""

    size: float
    model: ModelSizes
    gradients: float  # those that existed then
    is_in_the_optimizer: bool = False  # Then the rest does not depend on the batch.
    start: float = 0  # Python and the libraries, on the host
    is_on_a_gpu: bool = True
    cached: float = 0  # in pieces that could not be used
    is_complete: bool = True  # If not, the step was cut short and may need more.

    @property
    def rest(self) -> float:
        model = self.model
        known = model.parameters + self.gradients + model.optimizer_state + model.buckets
        return max(self.size - known - self.start, 0)

    @property
    def need(self) -> float:
        """What a whole step takes at least."""
        to_come = self.model.state_to_come
        return max(self.size + to_come, self.model.total + self.start)


def parts(peak: Peak) -> str:
    model, least = peak.model, _NAMED_SHARE * peak.size
    rest = "the optimizer's temporaries" if peak.is_in_the_optimizer else "activations"
    named = [f"parameters {text.size(model.parameters)}"]
    if model.gradients:
        whole = (
            f" of {text.size(model.gradients)}" if peak.gradients < model.gradients - least else ""
        )
        named.append(f"gradients {text.size(peak.gradients)}{whole}")
    others = {
        "optimizer state": model.optimizer_state,
        "DDP buckets": model.buckets,
        "Python and libraries": peak.start,
        f"{rest} and the rest": peak.rest,
    }
    return ", ".join([*named, *_listed(others)])


def advice(peak: Peak, limit: float, ranks: int) -> Iterator[str]:
    """Yields the lines that follow a peak's parts. `limit` is what the peak may be."""
    model, at_least = peak.model, "" if peak.is_complete else "at least "
    needs = (
        f"It can have {text.size(limit)}, so it is {at_least}{text.size(peak.need - limit)} short"
    )
    if peak.start > limit:
        yield "Python and the libraries alone take more than that."
        return
    if model.parameters and model.total > limit - peak.start:
        yield f"No batch size helps: {_state_of(model)}."
    elif model.state_to_come:
        yield f"The optimizer's first step adds {text.size(model.state_to_come)} of state."
    if not model.parameters:
        yield f"{needs}."
    elif found := [sentence for is_enough, sentence in _remedies(peak, limit, ranks) if is_enough]:
        yield f"{needs}. Each of these could save that much:"
        yield from (f"- {sentence}" for sentence in found)
    else:
        yield f"{needs}, and no single change that we know of saves that much."
    if peak.is_on_a_gpu:
        yield _gpus_that_hold(peak)


def _state_of(model: ModelSizes) -> str:
    sizes = {
        "parameters": model.parameters,
        "gradients": model.gradients,
        "optimizer state": model.optimizer_state + model.state_to_come,
        "DDP buckets": model.buckets,
    }
    return f"the model's own state comes to {text.size(model.total)} ({', '.join(_listed(sizes))})"


def _listed(sizes: Mapping[str, float]) -> list[str]:
    return [f"{name} {text.size(size)}" for name, size in sizes.items() if size]


def _remedies(peak: Peak, limit: float, ranks: int) -> Iterator[tuple[bool, str]]:
    """Yields each remedy, and whether it is enough.

    A step has two heights to keep under the limit: its peak, and its whole state at its end.
    """
    model = peak.model
    state = model.optimizer_state + model.state_to_come
    at_the_peak, at_the_end = (
        peak.size + model.state_to_come - limit,
        model.total + peak.start - limit,
    )

    def saving(of_the_peak: float, of_the_state: float, sentence: str) -> tuple[bool, str]:
        is_enough = of_the_peak >= at_the_peak and of_the_state >= at_the_end
        return is_enough, sentence.format(text.size(max(of_the_peak, of_the_state)))

    if peak.is_in_the_optimizer:
        yield saving(peak.rest, 0, "Give the optimizer fused=True, which saves up to {}.")
    elif peak.rest:
        share = math.floor(100 * (1 - at_the_peak / peak.rest))
        batch = f"Use a batch of about {share}% of this one."
        if not peak.is_complete:
            batch = f"Use a batch of under {share + 1}% of this one, and perhaps far under."
        yield (
            share > 0 and at_the_end <= 0,
            f"{batch} `pytest-memleak fit` finds the largest that fits.",
        )
        if model.gradients:
            yield saving(peak.rest, 0, "Checkpoint the activations, which saves up to {}.")
    buckets = model.buckets
    # Gradients that are views of the buckets are always there, so only those that exist are saved.
    yield saving(min(buckets, peak.gradients), buckets, _BUCKET_VIEWS)
    yield saving(state + peak.rest * peak.is_in_the_optimizer, state, _LESS_STATE)
    if model.gradients:
        trained = state + buckets + peak.rest * peak.is_in_the_optimizer
        yield saving(peak.gradients + trained, model.gradients + state + buckets, _FREEZING)
        if peak.is_on_a_gpu:
            yield _sharding(peak, limit, ranks)
    else:
        half = model.in_float32 / 2
        yield saving(half, half, "Keep the parameters in 16 bits, which saves {}.")


def _sharding(peak: Peak, limit: float, ranks: int) -> tuple[bool, str]:
    """Finds the fewest GPUs over which the state fits beside the rest, beginning with the job's."""
    model = peak.model
    shared = model.total - model.buckets
    rest = 0 if peak.is_in_the_optimizer else peak.rest
    parts = ranks if ranks > 1 and not model.is_sharded else 2
    while parts <= _MOST_GPUS and rest + shared / parts > limit:
        parts *= 2
    gpus = parts * ranks if model.is_sharded else parts
    return gpus <= _MOST_GPUS, (
        f"Shard the model's state over {gpus} GPUs, as FSDP does, which leaves "
        f"{text.size(shared / parts)} of it on each."
    )


def _gpus_that_hold(peak: Peak) -> str:
    known, size = gpu_models.known(), peak.need + peak.cached
    need = text.size(size)
    if not (names := [name for name, model in known.items() if model.usable >= size]):
        return f"None of the known GPUs holds {need}."
    said = f"These GPUs have room for {need}: {', '.join(names)}."
    if len(names) == len(known):
        said = f"Every known GPU has room for {need}."
    return said if peak.is_complete else f"{said} The rest of the step may need more."
