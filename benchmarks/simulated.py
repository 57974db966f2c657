"""The simulated GPU's peaks against those of real GPUs. It needs a CUDA build of torch."""

import statistics

from .common import run, show

WORKLOADS = 15


def main():
    errors = []
    for name, published, simulated in run("gpu_figures", report=False).figures["peak"]:
        errors.append(100 * (simulated / published - 1))
        show(f"{name.removeprefix('test_')}: error, %", errors[-1], most=7, least=-7)
    show("workloads that ran", len(errors), least=WORKLOADS)
    show("share within 1%", statistics.mean(abs(error) <= 1 for error in errors), least=0.75)
