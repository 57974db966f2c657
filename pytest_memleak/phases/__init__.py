"""Measures each loop of a job that we do not run: its training, validation, folds and prediction.

The step sources tell the `tracker` of each step and each outermost call of a module. `finder` says
which phase that belongs to. The tracker reads memory as phases begin, run and end, and has the
`auditor` find out who holds any gain. All of it goes into a `PhaseLog`, which `verdict.phases`
judges.
"""
