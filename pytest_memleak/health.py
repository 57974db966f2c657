"""Health checks: each says what was seen, what follows from it, and the fix."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import text
from .result import Check, Finding
from .settings import MB, PERIODS_COVERED

if TYPE_CHECKING:
    from .meter.meter import Meter
    from .probes.cuda import CudaProbe
    from .ranks.merge import RankReport

_IMBALANCE_MB = 100


def of_rank(meter: Meter, epoch: int | None) -> Iterator[Check]:
    if epoch and epoch > 1 and not meter.plan.period:
        yield Check(
            "epoch-not-covered",
            f"An epoch is {epoch:,} steps and the run took {meter.steps:,}, so a leak that comes "
            f"once per epoch would be missed. Use less data, or allow "
            f"{PERIODS_COVERED * epoch:,} steps with `max_steps` or `steps`.",
        )
    if copying := meter.host.children.copying(meter.steps):
        yield Check(
            "copy-on-write",
            f"Copy-on-write in {text.plural(copying.workers, 'worker')} takes "
            f"{text.number(copying.bytes_per_step * 1000 / MB)} MB per 1,000 steps: reading a "
            "Python object writes its reference count, which copies its page. It is bounded by "
            f"what the workers share with their parent, at most {text.size(copying.bound)}, so it "
            "fails no test, yet with a large dataset it fills the machine. Keep the dataset in "
            "numpy arrays, tensors or Arrow, not in lists or dicts.",
        )


def within_epoch(seen: str, step_is: str, findings: Sequence[Finding]) -> Check:
    cause = "What holds it is not known: look for what each step adds to a list or a cache."
    for found in findings[:1]:
        place = f"{found.file}:{found.line} ({found.source}): " * bool(found.file)
        cause = f"{place}{found.holds}. Keep a running figure instead, or bound it."
    message = f"{seen} {text.step_sentence(step_is)} {cause}"
    return Check("grows-within-epoch", text.printable(message))


def gpu_facts(cuda: CudaProbe) -> dict[str, Any]:
    """The GPUs that a rank holds memory on, the one with most first, and how many it can see."""
    if not cuda.devices:
        return {}
    import torch

    peaks = cuda.peaks()
    used = sorted(cuda.devices.values(), key=lambda device: -peaks.get(device.name, 0))
    return {
        "gpus": tuple(device.uuid or device.name for device in used),
        "gpu_names": tuple(device.name for device in used),
        "visible_gpus": torch.cuda.device_count(),
    }


def of_group(reports: Sequence[RankReport]) -> Iterator[Check]:
    if len(reports) < 2 or any(report.result.verdict == "error" for report in reports):
        return
    if not any(report.facts.used_group for report in reports):
        yield Check(
            "group-unused",
            f"No rank used the process group, so the {len(reports):,} ranks trained alone and "
            "nothing distributed was tested. Wrap the model in DistributedDataParallel, or give "
            "your trainer its DDP strategy and the number of devices.",
        )
    if len(batches := {report.facts.batches for report in reports}) == 1 and any(batches):
        yield Check(
            "same-batches",
            "Every rank reads the same batches from its loader, so more ranks add no new data. "
            "Give the DataLoader a DistributedSampler, or shard the dataset by rank.",
        )
    yield from _imbalance(reports)
    yield from _placement(reports)


def _imbalance(reports: Sequence[RankReport]) -> Iterator[Check]:
    for side, field in (("host", "peak_host_mb"), ("CUDA", "peak_cuda_mb")):
        *rest, (most, rank) = sorted(
            (getattr(r.result, field) or 0, r.result.rank) for r in reports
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
        if report.facts.gpus:
            homes[report.facts.host, report.facts.gpus[0]].append(report)
    for (host, _), sharers in homes.items():
        facts = sharers[0].facts
        idle = len(sharers) > 1 and facts.visible_gpus - sum(other == host for other, _ in homes)
        if idle > 0:
            ranks = text.rank_list([report.result.rank for report in sharers]).capitalize()
            yield Check(
                "shared-gpu",
                f"{ranks} share {facts.gpu_names[0]} while {text.plural(idle, 'other GPU')} "
                "stood idle, so that one fills up first. Put the model and the batches on "
                "`memleak.device`; under torchrun, on cuda:LOCAL_RANK.",
            )
            break
    for report in reports:
        facts = report.facts
        for gpu, name in zip(facts.gpus[1:], facts.gpu_names[1:], strict=True):
            if owners := homes.get((facts.host, gpu)):
                yield Check(
                    "foreign-gpu",
                    f"Rank {report.result.rank} holds memory on {name}, the GPU of rank "
                    f"{owners[0].result.rank}, which has that much less for itself. Call "
                    "torch.cuda.set_device first, and pass map_location to torch.load.",
                )
                return
