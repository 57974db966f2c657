"""`pytest-memleak fit`: finds the largest whole number with which a command fits.

`search` chooses the numbers, `trial` runs the command with one, and `cli` reports on them.
"""
