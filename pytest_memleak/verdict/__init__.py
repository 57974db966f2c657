"""Turns a recording and the settings into a verdict and a result.

Nothing here reads a process, so the journal of a killed job is judged as a live run is. Each module
builds on those before it:

- `schedule` says how long a run is, and when it samples.
- `fit` and `shape` describe one signal: its rate, its jumps and its cycles.
- `rules` judge one signal against a budget.
- `decide` combines the signals of one rank.
- `ongoing` says when a run that is not over is judged, and what deserves a diagnosis.
- `conclude` makes a rank's report. Its figures come from `summary`, its sentences from `messages`,
  `coverage` and `out_of_memory`, and its health checks from `health`.
- `merge` combines the ranks, and `baseline` compares the outcome with an earlier run.
"""
