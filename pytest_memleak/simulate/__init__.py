"""A simulated GPU, over which a real CUDA build of torch runs on a machine that has none.

In the process that starts a job, `toolkit` finds torch, `build` compiles the library in `native/`,
and a `session.Simulation` gives the job's environment. `writes` keeps a command off the real disk.

In each process of the job, `activation` hooks torch. `operators` then computes small tensors and
keeps them in the `store`, `guesses` stands in for the rest, and `reads` notes where that matters.

The job's processes post `events`, from which `review` amends the result.
"""
