"""Health checks, which warn of what weakens a verdict or endangers the real job.

Each check's message says what was seen, what follows from it, and the fix. To add one, write a
function that yields it, call that from `of_rank` or `of_group`, and name it in `settings.CHECKS`.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .. import signals
from ..recording import Recording
from ..result import Check, Finding
from ..settings import MB, PERIODS_COVERED
from ..support import text
from . import coverage
from .decide import Shapes
from .messages import subject
from .rank_report import RankReport

# A rank is out of balance if its peak lies above the others' by this much, and by this share.
_IMBALANCE_MB = 100
_IMBALANCE_SHARE = 0.5


# The ranks whose steps work on each GPU, by the GPU's host and UUID.
_RanksByGpu = dict[tuple[str, str], list[RankReport]]


def of_rank(shapes: Shapes) -> Iterator[Check]:
    """Yields the checks that fire on one rank, whatever its verdict."""
    yield from _not_covered(shapes)
    yield from itertools.islice(_device_not_measured(shapes), 1)
    yield from _allow_unused(shapes.recording)
    yield from _copy_on_write(shapes.recording)


def within_epoch(shapes: Shapes, step_is: str, findings: Sequence[Finding]) -> Iterator[Check]:
    """Warns of a sawtooth in a run that passed. `findings` say what its teeth hold."""
    for spec in shapes.live_signals:
        if sawtooth := shapes.sawtooth(spec):
            sharing = shapes.recording.setup.local_ranks if spec == signals.LIVE else 1
            free = shapes.room(spec).free / sharing
            message = (
                f"{subject(shapes, spec)} climbs {text.rate(sawtooth.rate)}, and is freed about "
                f"every {sawtooth.cycle:,.0f} steps, so it fails no test. If that is the end of an "
                "epoch, a real dataset takes more: the longest epoch that fits into the "
                f"{text.size(free)} free is about {text.about(free / sawtooth.rate)} steps. "
                f"{text.step_sentence(step_is)} {_what_teeth_hold(findings)}"
            )
            yield Check("grows-within-epoch", text.printable(message))
            return


def of_group(reports: Sequence[RankReport]) -> Iterator[Check]:
    """Yields the checks that compare the ranks of one job."""
    if len(reports) <= 1 or any(report.result.verdict == "error" for report in reports):
        return
    yield from _group_unused(reports)
    yield from _same_batches(reports)
    yield from _rank_imbalance("host", [report.result.peak_host_mb for report in reports], reports)
    yield from _rank_imbalance("CUDA", [report.result.peak_cuda_mb for report in reports], reports)
    ranks_by_gpu: _RanksByGpu = defaultdict(list)
    for report in filter(_uses_a_gpu, reports):
        ranks_by_gpu[report.totals.host, report.totals.gpus[0].uuid].append(report)
    yield from itertools.islice(_shared_gpu(ranks_by_gpu), 1)
    yield from itertools.islice(_foreign_gpu(reports, ranks_by_gpu), 1)


def _not_covered(shapes: Shapes) -> Iterator[Check]:
    """Warns of an epoch that is too long or, only if there is none, of other events."""
    recording, epoch = shapes.recording, shapes.recording.setup.epoch or 0
    if epoch > 1 and not shapes.schedule.period:
        yield Check(
            "epoch-not-covered",
            f"An epoch is {epoch:,} steps and the run took {recording.steps:,}, so a leak that "
            f"comes once per epoch would be missed. Use less data, or allow "
            f"{PERIODS_COVERED * epoch:,} steps with `max_steps` or `steps`.",
        )
    else:
        yield from (Check("event-not-covered", message) for message in coverage.advice(shapes))


def _device_not_measured(shapes: Shapes) -> Iterator[Check]:
    for gpu in (gpu for gpu in shapes.recording.totals.gpus if gpu.unread_because):
        name, rest = f"{gpu.family}:{gpu.number}", shapes.get(signals.UNCLAIMED.on(gpu.number))
        if gpu.peak is None:
            message = f"The memory of {name} was not measured: {gpu.unread_because}."
            yield Check("device-not-measured", message)
        # Where the whole device's memory stood still, nothing leaked, whoever else is on it.
        elif rest and len(set(rest.y[rest.x >= rest.start])) > 1:
            yield Check(
                "device-not-measured",
                f"Memory outside torch's allocator was not measured on {name}: "
                f"{gpu.unread_because}. The rest of the device's memory moved by "
                f"{text.rate(rest.drift.rate)}, which may be a leak or another process. Use a GPU "
                "of its own, with NVML, or run the container with --pid=host.",
            )


def _allow_unused(recording: Recording) -> Iterator[Check]:
    if recording.unused:
        message = (
            f"No holder matched {' or '.join(map(repr, recording.unused))} in `allow`. Copy "
            "the pattern from the failure, or remove it if that leak is gone."
        )
        yield Check("allow-unused", text.printable(message))


def _copy_on_write(recording: Recording) -> Iterator[Check]:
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


def _what_teeth_hold(findings: Sequence[Finding]) -> str:
    if not findings:
        return "What holds it is not known: look for what each step adds to a list or a cache."
    found = findings[0]
    place = f"{found.file}:{found.line} ({found.source}): " if found.file else ""
    return f"{place}{found.holds}. Keep a running figure instead, or bound it."


def _group_unused(reports: Sequence[RankReport]) -> Iterator[Check]:
    if not any(report.totals.used_group for report in reports):
        yield Check(
            "group-unused",
            f"No rank used the process group, so the {len(reports):,} ranks trained alone and "
            "nothing distributed was tested. Wrap the model in DistributedDataParallel, or give "
            "your trainer its DDP strategy and the number of devices.",
        )


def _same_batches(reports: Sequence[RankReport]) -> Iterator[Check]:
    digests = {report.totals.batches for report in reports}
    if len(digests) == 1 and any(digests):
        yield Check(
            "same-batches",
            "Every rank reads the same batches from its loader, so more ranks add no new data. "
            "Give the DataLoader a DistributedSampler, or shard the dataset by rank.",
        )


def _rank_imbalance(
    side: str, peaks_mb: Sequence[float | None], reports: Sequence[RankReport]
) -> Iterator[Check]:
    *others, (highest, rank) = sorted(
        (peak or 0, report.result.rank) for peak, report in zip(peaks_mb, reports, strict=True)
    )
    usual = statistics.median(peak for peak, _ in others)
    if highest - usual > max(_IMBALANCE_MB, _IMBALANCE_SHARE * usual):
        yield Check(
            "rank-imbalance",
            f"Rank {rank} peaks at {text.size(highest * MB)} of {side} memory and the others at "
            f"about {text.size(usual * MB)}, so it runs out first and limits the whole job. "
            "Spread or stream what it alone gathers, loads or logs.",
        )


def _uses_a_gpu(report: RankReport) -> bool:
    """Whether it has allocated on one. torch makes a context for steps on the CPU too."""
    return any(gpu.peak for gpu in report.totals.gpus)


def _shared_gpu(ranks_by_gpu: _RanksByGpu) -> Iterator[Check]:
    for (host, _), sharing in ranks_by_gpu.items():
        totals = sharing[0].totals
        idle = totals.visible_gpus - sum(other == host for other, _ in ranks_by_gpu)
        if len(sharing) > 1 and idle > 0:
            ranks = text.rank_list([report.result.rank for report in sharing]).capitalize()
            yield Check(
                "shared-gpu",
                f"{ranks} share cuda:{totals.gpus[0].number} while "
                f"{text.plural(idle, 'other GPU')} stood idle, so that one fills up first. Put the "
                "model and the batches of each rank on its own: cuda:LOCAL_RANK.",
            )


def _foreign_gpu(reports: Sequence[RankReport], ranks_by_gpu: _RanksByGpu) -> Iterator[Check]:
    for report in filter(_uses_a_gpu, reports):
        for gpu in report.totals.gpus[1:]:
            if owners := ranks_by_gpu.get((report.totals.host, gpu.uuid)):
                yield Check(
                    "foreign-gpu",
                    f"Rank {report.result.rank} holds memory on cuda:{gpu.number}, the GPU of "
                    f"rank {owners[0].result.rank}, which has that much less for itself. Call "
                    "torch.cuda.set_device first, and pass map_location to torch.load.",
                )
