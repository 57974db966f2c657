"""Finds the object that keeps the growth, by comparing snapshots of the heap.

`search` takes three `snapshot`s, some steps apart. `comparison` describes each `holder` that grew
in both intervals. `blame` then traces the line that changes it, and `bounds` looks for its limit.
"""
