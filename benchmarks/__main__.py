"""python -m benchmarks NAME...: each prints its figures, and exits with 1 if it misses a target."""

import argparse
import importlib
import sys

from . import common

NAMES = (
    "overhead",
    "command",
    "whole_job",
    "accuracy",
    "releases",
    "margins",
    "clean",
    "baseline",
    "peaks",
    "history",
    "waits",
    "faults",
    "scale",
    "models",
    "simulated",
    "simulated_speed",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="+", choices=NAMES)
for name in parser.parse_args().names:
    importlib.import_module(f"benchmarks.{name}").main()
sys.exit(bool(common.missed))
