"""Starts the fresh processes that a test runs in, and waits for them.

Each such process is called a rank, even if it is the test's only one. pytest's own process, which
starts them, is their launcher.

- `server` is a process that imports the heavy libraries once, and forks each rank.
- `launcher` starts that server and sends it requests.
- `folder` defines the files through which a rank and its launcher talk.
- `supervisor` waits for the ranks, and explains a death or a hang.

What pytest does at either end is in `plugin.isolated` and `plugin.rank`.
"""
