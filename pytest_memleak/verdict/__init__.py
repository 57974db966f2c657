"""Turns a recording and the settings into a verdict and a result.

Nothing here reads a process, so the journal of a killed job is judged as a live run is. Each module
builds on those before it:

- `schedule` says how long a run is, and when it samples.
- `fit` and `shape` describe one signal: its rate, its jumps and its cycles.
- `rules` judge one signal against a budget.
- `decide` combines the signals of one rank. `excuses` are rises that are shown to be no leak.
- `ongoing` says when a run that is not over is judged, and what deserves a diagnosis.
- `conclude` makes a rank's report. Its figures come from `summary`, its sentences from `messages`,
  `coverage` and `out_of_memory`, and its health checks from `health`.
  `forecast` says when the limit comes, and `host_limit` fails a bound above it. `phase_rules` find
  the leaks of a watched job that the trend does not show, and `phase_report` words them.
- `by_the_clock`, `attached` and `post_mortem` work from what was read from outside.
- `merge` combines the ranks, and `baseline` compares the outcome with an earlier run.
"""
