"""Finds out which call on a line keeps the memory, and which installed package that call is of.

`operations` traces the calls within a line, `callees` names what each one runs, and `packages`
finds its distribution. Once a diagnosis has its causes, `attribution` gives each its call, and
`advice` says what a user can do about a library's leak.
"""
