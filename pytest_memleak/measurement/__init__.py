"""The state machine that takes a measurement from its first step to its recording.

`measurement` has the machine, and `inputs` has what it is told. At each tick the machine calls the
`sampler`, which reads the probes until it can judge them, or else the `explainer`, which takes
further steps to find the cause. `finish` makes a test's result of what was recorded.
"""
