"""Watches an unmodified command: `pytest-memleak run` and `memleak.run`.

Two sides talk through a temporary folder.

- Outside the job is the `watcher`. It starts the job's `processes`, keeps the `folder`, and notices
  `deaths` and `leftovers`. `assemble` makes one result of the journals, and `cli` prints it.
- Inside each Python process of the job, `hook` finds the steps. From the first one on the process
  is a `rank`, whose `Measurement` writes a `journal`. Errors of ours go to `faults`.
"""
