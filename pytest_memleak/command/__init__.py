"""Watches an unmodified command: `pytest-memleak run` and `memleak.run`.

Two sides talk through a temporary folder.

- Outside the job is the `watcher`. It starts the job's `processes`, keeps the `folder`, and notices
  `deaths` and `leftovers`. From `outside` it reads each process by the `clock`, and its `stacks`.
  `assemble` makes one result of the journals, `whole_job` adds those readings, and `cli` prints it.
  `attach` uses the clock alone, and `unfinished` reads a report whose watcher has died.
- Inside each Python process of the job, `hook` finds the steps. From the first one on the process
  is a `rank`, whose `Measurement` writes a `journal`. One that takes no steps may be a `driver`.
  Errors of ours go to `faults`.
"""
