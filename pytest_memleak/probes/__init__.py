"""Reads a rank's memory. There is a module for each source of numbers.

`probe.Probe` is what they all implement, and says how to add one. `probe_set.ProbeSet` reads them
in order, and is all that a measurement uses.
"""
