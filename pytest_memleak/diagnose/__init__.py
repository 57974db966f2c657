"""After a failing verdict, find the line, the holder and the module.

Each search is a generator that yields when it wants one more step, so the same code serves a
step that we call, the user's own loop, a watched loop and a DataLoader worker.
"""
