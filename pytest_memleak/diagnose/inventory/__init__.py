"""Finds the holders of memory that is gained seldom, as once in each validation.

A search of `heap_diff` keeps whole snapshots for a few steps. An inventory has only the heavy
objects, so it can be kept for hours. `entries` takes one, `changes` compares two, and `unreachable`
weighs the garbage that the collector has yet to free.
"""
