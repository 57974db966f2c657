"""Health checks: each says what was seen, what follows from it, and the fix."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .. import signals
from ..recording import Totals
from ..result import Check, Finding, RankResult
from ..settings import MB, PERIODS_COVERED
from ..support import text
from . import coverage
from .decide import Shapes
from .messages import subject

_IMBALANCE_MB = 100


@dataclass(frozen=True)
class RankReport:
    """What one rank hands in."""

    result: RankResult
    findings: tuple[Finding, ...] = ()
    checks: tuple[Check, ...] = ()
    totals: Totals = field(default_factory=Totals)
    diagnosis: tuple[str, ...] = ()  # what was ruled out or went wrong
    fault: int | None = None  # if it raised of its own accord: its place among those that did


def of_rank(shapes: Shapes) -> Iterator[Check]:
    recording = shapes.recording
    if (epoch := recording.setup.epoch or 0) > 1 and not shapes.schedule.period:
        yield Check(
            "epoch-not-covered",
            f"An epoch is {epoch:,} steps and the run took {recording.steps:,}, so a leak that "
            f"comes once per epoch would be missed. Use less data, or allow "
            f"{PERIODS_COVERED * epoch:,} steps with `max_steps` or `steps`.",
        )
    if (
        not epoch > 1 or shapes.schedule.period
    ):  # that one says the same of a loader that we were given
        yield from (Check("event-not-covered", said) for said in coverage.advice(shapes))
    yield from (Check("device-not-measured", said) for said in [*_unmeasured(shapes)][:1])
    if recording.unused:
        yield Check(
            "allow-unused",
            text.printable(
                f"No holder matched {' or '.join(map(repr, recording.unused))} in `allow`. Copy "
                "the pattern from the failure, or remove it if that leak is gone."
            ),
        )
    if copying := recording.totals.copying:
        yield Check(
            "copy-on-write",
            f"Copy-on-write in {text.plural(copying.workers, 'worker')} takes "
            f"{text.rate(copying.bytes_per_step)}: reading a "
            "Python object writes its reference count, which copies its page. It is bounded by "
            f"what the workers share with their parent, at most {text.size(copying.bound)}, so it "
            "fails no test, yet with a large dataset it fills the machine. Keep the dataset in "
            "numpy arrays, tensors or Arrow, not in lists or dicts.",
        )


def _unmeasured(shapes: Shapes) -> Iterator[str]:
    """Where the whole device's memory stood still, nothing leaked, whoever else is on it."""
    for gpu in (gpu for gpu in shapes.recording.totals.gpus if gpu.unread_because):
        name, rest = f"{gpu.family}:{gpu.number}", shapes.get(signals.UNCLAIMED.on(gpu.number))
        if gpu.peak is None:
            yield f"The memory of {name} was not measured: {gpu.unread_because}."
        elif rest and len(set(rest.y[rest.x >= rest.start])) > 1:
            yield (
                f"Memory outside torch's allocator was not measured on {name}: {gpu.unread_because}. The "
                f"rest of the device's memory moved by {text.rate(rest.drift.rate)}, which may be "
                "a leak or another process. Use a GPU of its own, with NVML, or run the container "
                "with --pid=host."
            )


def within_epoch(shapes: Shapes, step_is: str, findings: Sequence[Finding]) -> Iterator[Check]:
    """For a run that passed. `findings` are those of a search for what its teeth hold."""
    for spec, sawtooth in [
        (spec, sawtooth) for spec in shapes.lives if (sawtooth := shapes.sawtooth(spec))
    ][:1]:
        free = shapes.room(spec).free / (
            shapes.recording.setup.local_ranks if spec == signals.LIVE else 1
        )
        cause = "What holds it is not known: look for what each step adds to a list or a cache."
        for found in findings[:1]:
            place = f"{found.file}:{found.line} ({found.source}): " * bool(found.file)
            cause = f"{place}{found.holds}. Keep a running figure instead, or bound it."
        message = (
            f"{subject(shapes, spec)} climbs {text.rate(sawtooth.rate)}, and is freed about every "
            f"{sawtooth.cycle:,.0f} steps, so it fails no test. If that is the end of an epoch, a "
            f"real dataset takes more: the longest epoch that fits into the {text.size(free)} free "
            f"is about {text.about(free / sawtooth.rate)} steps. {text.step_sentence(step_is)} {cause}"
        )
        yield Check("grows-within-epoch", text.printable(message))


def of_group(reports: Sequence[RankReport]) -> Iterator[Check]:
    if len(reports) < 2 or any(report.result.verdict == "error" for report in reports):
        return
    if not any(report.totals.used_group for report in reports):
        yield Check(
            "group-unused",
            f"No rank used the process group, so the {len(reports):,} ranks trained alone and "
            "nothing distributed was tested. Wrap the model in DistributedDataParallel, or give "
            "your trainer its DDP strategy and the number of devices.",
        )
    if len(batches := {report.totals.batches for report in reports}) == 1 and any(batches):
        yield Check(
            "same-batches",
            "Every rank reads the same batches from its loader, so more ranks add no new data. "
            "Give the DataLoader a DistributedSampler, or shard the dataset by rank.",
        )
    yield from _imbalance(reports)
    yield from _placement(reports)


def _imbalance(reports: Sequence[RankReport]) -> Iterator[Check]:
    for side, peak_of in (("host", "peak_host_mb"), ("CUDA", "peak_cuda_mb")):
        *rest, (most, rank) = sorted(
            (getattr(r.result, peak_of) or 0, r.result.rank) for r in reports
        )
        usual = statistics.median(peak for peak, _ in rest)
        if most - usual > max(_IMBALANCE_MB, usual / 2):
            yield Check(
                "rank-imbalance",
                f"Rank {rank} peaks at {text.size(most * MB)} of {side} memory and the others at "
                f"about {text.size(usual * MB)}, so it runs out first and limits the whole job. "
                "Spread or stream what it alone gathers, loads or logs.",
            )


def _placement(reports: Sequence[RankReport]) -> Iterator[Check]:
    homes: dict[tuple[str, str], list[RankReport]] = defaultdict(list)
    for report in reports:
        if any(gpu.peak for gpu in report.totals.gpus):  # torch makes a context for CPU steps too
            homes[report.totals.host, report.totals.gpus[0].uuid].append(report)
    for (host, _), local_ranks in homes.items():
        totals = local_ranks[0].totals
        idle = len(local_ranks) > 1 and totals.visible_gpus - sum(
            other == host for other, _ in homes
        )
        if idle > 0:
            ranks = text.rank_list([report.result.rank for report in local_ranks]).capitalize()
            yield Check(
                "shared-gpu",
                f"{ranks} share cuda:{totals.gpus[0].number} while "
                f"{text.plural(idle, 'other GPU')} stood idle, so that one fills up first. Put the "
                "model and the batches of each rank on its own: cuda:LOCAL_RANK.",
            )
            break
    for report in reports:
        totals = report.totals
        for gpu in totals.gpus[1:] if any(gpu.peak for gpu in totals.gpus) else ():
            if owners := homes.get((totals.host, gpu.uuid)):
                yield Check(
                    "foreign-gpu",
                    f"Rank {report.result.rank} holds memory on cuda:{gpu.number}, the GPU of "
                    f"rank {owners[0].result.rank}, which has that much less for itself. Call "
                    "torch.cuda.set_device first, and pass map_location to torch.load.",
                )
                return
