"""Predicts from a few steps what the running code will do later.

A run of 300 steps cannot see a leak in an evaluation that comes every 2,000. But the code says
when it comes, in a line such as `if step % self.every == 0:`. A prediction is made like this:

1. `predictor` chooses a few steps to trace, which together are called a *look*. The first look
   is steps 3 to 6. Its `EventPredictor` is all that the rest of the package uses.
2. `recorder` subscribes to the line tracer for each of these steps.
3. `conditions` parses each function that runs, and finds where it could take another way. Here
   that is `step % self.every == 0`. The parts of such a *condition* that are not arithmetic or
   logic are its *leaves*: `step`, `self.every` and `0`.
4. Each time that the code passes a condition is a *visit*. At each, `values` reads the leaves
   from the frame, without running any of the job's code. Here `step` reads 2, 3, 4 and 5.
5. `linear` lays a line through each leaf's readings, and works out at which coming visits the
   condition's truth will change. Here it changes at 2,000, 2,001, 4,000, 4,001 and so on.
6. `timing` turns those changes into a first step and a period, and `predictor` makes an `Event`
   of them. It then plans a look at that event, for the conditions that only the event leads to.

`syntax` has the questions about syntax trees that these share. `verdict.coverage` decides how long
a run must be to cover the events, and the manual lists the code that is understood.

To understand another spelling of a trigger, restate it as a comparison in `conditions`. To read
another kind of value, add a case to `values`.
"""
