"""The sources of steps. Each calls `Measurement.tick` once a step has finished.

| Source | Module |
|---|---|
| a function, or the user's own loop | `loops` |
| a model and its data | `workloads` |
| a trainer's loop, in a test | `watch`, through `torch_hooks` |
| a watched command | `torch_hooks`, or with `--step` `instrument` and `marks` |

Only `workloads` needs torch in order to be imported.
"""
