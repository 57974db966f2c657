"""Finds the cause of a leak: the line, the object that keeps the memory, and the fix.

An `investigation` runs a diagnosis, exempts growth that is allowed or bounded, and runs another
diagnosis on what remains. A diagnosis goes through the table of searches in `plan` until the growth
is explained. Each search uses one of three techniques:

- `heap_diff` compares snapshots of the objects that the user's code can reach.
- `by_line` reads a counter, such as malloc's, after each line.
- `survivors` follows the objects that a step makes, to see which of them outlive it.

A search is a generator that yields when it wants one more step, so the same code serves a step that
we call, the user's own loop, a watched job and a DataLoader worker. It may refer to the user's
objects only between two steps. What it finds is a `causes.Cause`, which words itself.
"""
